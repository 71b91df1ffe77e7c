"""Larger patterns in a graph: residual branches, and where the learned part ends."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from compressnas.graph.nodes import REARRANGING, ancestors, descendants, operator, reads, subgraphs, weight
from compressnas.graph.runtime import Trace

# Their outputs are discrete, or change shape with the data: nothing after them can be matched or differentiated.
_DECIDING = ("NonMaxSuppression", "NonZero", "TopK", "ArgMax", "ArgMin", "Unique", "Compress", "ai.onnx.ml.ZipMap")
MAX_BRANCH_NODES = 500  # In a running sum each term holds all the earlier ones, and listing them would be quadratic.


@dataclass(frozen=True)
class Branch:
    """A branch is the nodes that exist only to make one term of a sum."""

    join: str
    term: int
    output: str
    nodes: frozenset[str]


def _exclusive(value: ir.Value, uses: Counter[ir.Value]) -> set[ir.Node] | None:
    """The nodes that would die with one use of a value; None if too many, or if an input would go unused."""
    lost: Counter[ir.Value] = Counter()
    dead: set[ir.Node] = set()

    def unused(v: ir.Value) -> bool:
        return lost[v] >= uses[v] and not v.is_graph_output()

    pending = [value]
    while pending:
        value = pending.pop()
        lost[value] += 1
        node = value.producer()
        if node is None and value.is_graph_input() and unused(value):
            return None
        if node is not None and node not in dead and all(map(unused, node.outputs)):
            dead.add(node)
            if len(dead) > MAX_BRANCH_NODES:
                return None
            pending += [source for source in node.inputs if source is not None]
    return dead


def residual_branches(model: ir.Model, seen: Trace) -> list[Branch]:
    uses = Counter(value for node in model.graph.all_nodes() for value in node.inputs)
    branches = []
    for node in model.graph:
        if operator(node) != "Add" or any(value.const_value is not None for value in node.inputs):
            continue
        if any(seen.shape(value) != seen.shape(node.outputs[0]) for value in node.inputs):
            continue
        sides = [_exclusive(value, uses) for value in node.inputs]
        layers = [sum(weight(member) is not None for member in side or ()) for side in sides]
        term = int(layers[1] >= layers[0])
        if layers[term] and None not in sides:
            names = frozenset(member.name for member in sides[term] or ())
            branches.append(Branch(node.name, term, node.inputs[term].name, names))
    return branches


def _layer_outputs(model: ir.Model) -> list[ir.Value]:
    return [value for node in model.graph if weight(node) is not None for value in node.outputs]


def _decides(node: ir.Node) -> bool:
    return operator(node) in _DECIDING or any(_decides(inner) for graph in subgraphs(node) for inner in graph)


def _decisions(model: ir.Model, learned: set[ir.Node]) -> list[ir.Value]:
    """The outputs of the discrete decisions that no layer follows."""
    return [value for node in model.graph if node not in learned and _decides(node) for value in node.outputs]


def post_processing(model: ir.Model) -> set[ir.Node]:
    """The nodes after the last layers that lead to, or follow, a discrete decision such as suppression."""
    learned = ancestors(_layer_outputs(model))
    discrete = [
        value for value in model.graph.outputs if value.dtype is not None and not value.dtype.is_floating_point()
    ]
    after = ancestors([*discrete, *_decisions(model, learned)]) - learned
    for node in model.graph:
        if node not in learned and any(value.producer() in after for value in reads(node)):
            after.add(node)
    return after


def _before_rearranging(value: ir.Value) -> ir.Value:
    while operator(value.producer()) in REARRANGING:
        value = value.producer().inputs[0]
    return value


def learned_outputs(model: ir.Model, seen: Trace) -> list[str]:
    """What recovery matches: the real-valued outputs, then the scores and boxes behind the other outputs.

    Those are the last real values before a label, a ZipMap or a suppression. None follows from shapes alone.
    """
    graph = model.graph
    layers = _layer_outputs(model)
    decided = descendants(graph, _decisions(model, ancestors(layers)))
    real = {value for value in descendants(graph, graph.inputs) - decided if value.name in seen.floats}
    outputs = [value for value in graph.outputs if value in real and value.producer() is not None]

    controlled = [value for node in graph if subgraphs(node) for value in node.outputs]  # They may hold layers.
    from_layers = descendants(graph, layers + controlled)
    sought = set(graph.outputs) - real
    for node in reversed(graph):
        if any(value in sought and value in from_layers and value not in real for value in node.outputs):
            sought.update(reads(node))
    matched = {_before_rearranging(value) for value in outputs}
    for value in (value for node in graph for value in node.outputs):
        if value in sought and value in real and value in from_layers and _before_rearranging(value) not in matched:
            matched.add(_before_rearranging(value))
            outputs.append(value)
    return list(dict.fromkeys(value.name for value in outputs))
