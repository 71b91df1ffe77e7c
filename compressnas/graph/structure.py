"""Larger patterns in a graph: residual branches, and where the learned part ends."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from compressnas.graph.nodes import ancestors, operator, reads, weight
from compressnas.graph.runtime import Trace

# Their outputs are discrete, or change shape with the data: nothing after them can be matched or differentiated.
_DECIDING = ("NonMaxSuppression", "NonZero", "TopK", "ArgMax", "ArgMin", "Unique", "Compress")


@dataclass(frozen=True)
class Branch:
    """The nodes that exist only to make one term of a sum."""

    join: str
    term: int
    output: str
    nodes: frozenset[str]


def _exclusive(value: ir.Value) -> set[ir.Node] | None:
    """The nodes that would die with one use of a value; None if an input of the model would go unused."""
    lost: Counter[ir.Value] = Counter()
    dead: set[ir.Node] = set()

    def unused(v: ir.Value) -> bool:
        return lost[v] >= len(v.uses()) and not v.is_graph_output()

    pending = [value]
    while pending:
        value = pending.pop()
        lost[value] += 1
        node = value.producer()
        if node is None and value.is_graph_input() and unused(value):
            return None
        if node is not None and node not in dead and all(map(unused, node.outputs)):
            dead.add(node)
            pending += [source for source in node.inputs if source is not None]
    return dead


def residual_branches(model: ir.Model, seen: Trace) -> list[Branch]:
    branches = []
    for node in model.graph:
        if operator(node) != "Add" or any(value.const_value is not None for value in node.inputs):
            continue
        if any(seen.shape(value) != seen.shape(node.outputs[0]) for value in node.inputs):
            continue
        sides = [_exclusive(value) for value in node.inputs]
        layers = [sum(weight(member) is not None for member in side or ()) for side in sides]
        term = int(layers[1] >= layers[0])
        if layers[term] and None not in sides:
            names = frozenset(member.name for member in sides[term] or ())
            branches.append(Branch(node.name, term, node.inputs[term].name, names))
    return branches


def post_processing(model: ir.Model) -> set[ir.Node]:
    """The nodes after the last layers that lead to, or follow, a discrete decision such as suppression."""
    learned = ancestors(value for node in model.graph if weight(node) is not None for value in node.outputs)
    deciding = [node for node in model.graph if operator(node) in _DECIDING and node not in learned]
    discrete = [
        value for value in model.graph.outputs if value.dtype is not None and not value.dtype.is_floating_point()
    ]
    after = ancestors([*discrete, *(value for node in deciding for value in node.outputs)]) - learned
    for node in model.graph:
        if node not in learned and any(value.producer() in after for value in reads(node)):
            after.add(node)
    return after


def learned_outputs(model: ir.Model, seen: Trace) -> list[str]:
    """What recovery matches: the model's outputs or, where post-processing follows, the values that enter it."""
    after = post_processing(model)
    entering = [value for node in model.graph if node in after for value in reads(node)]
    values = [v for v in (*model.graph.outputs, *entering) if v.producer() is not None and v.producer() not in after]
    return list(dict.fromkeys(value.name for value in values if value.name in seen.floats))
