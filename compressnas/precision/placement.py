"""Where a model's learned layers end, and which nodes run in int8."""

from collections.abc import Collection, Iterable
from math import inf

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.nodes import REARRANGING, operator

MAX_BINS = 64
SIGMOID_REACH = 9.0  # Beyond it, a sigmoid is within about 1e-4 of its limit.
# Convolutions get fixed ranges. These join them when they follow one, so that the data stays in int8.
_FOLLOWERS = {"Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "MaxPool", "AveragePool"}
_FOLLOWERS |= {"GlobalAveragePool", "Reshape", "Flatten", "Slice", "Split", "Pad"}


def _takes_an_expectation(node: ir.Node) -> bool:
    """Some detectors turn a distribution over distances into its mean with a layer of fixed weights."""
    source = node.inputs[0].producer()
    while operator(source) in REARRANGING:
        source = source.inputs[0].producer()
    return operator(source) == "Softmax" and np.size(nodes.constant(nodes.weight(node))) <= MAX_BINS


def learned_layers(model: ir.Model) -> list[ir.Node]:
    """The nodes with weights, less those that only decode."""
    return [node for node in model.graph if nodes.weight(node) is not None and not _takes_an_expectation(node)]


def static_nodes(model: ir.Model, floats: Collection[str]) -> list[ir.Node]:
    """Convolutions, Gemm, and what follows them on the way to another. Decoding and outputs are never rounded."""
    layers = [n for n in learned_layers(model) if n.op_type in ("Conv", "Gemm") and n.inputs[1].const_value is not None]
    feeding = nodes.ancestors(node.inputs[0] for node in layers)
    chosen = dict.fromkeys(node for node in layers if node.name not in floats)
    for node in model.graph:
        fed = any(value.producer() in chosen for value in nodes.reads(node))
        if operator(node) in _FOLLOWERS and fed and node in feeding and node.name not in floats:
            chosen[node] = None
    return list(chosen)


def activations(chosen: Iterable[ir.Node]) -> list[str]:
    values = (value for node in chosen for value in (*nodes.reads(node), *node.outputs))
    return list(dict.fromkeys(value.name for value in values if value.const_value is None))


def _final_readers(value: ir.Value) -> list[ir.Node | None]:
    """The nodes that compute with a value, wherever it is moved first. None stands for the model's caller."""
    readers: list[ir.Node | None] = [None] if value.is_graph_output() else []
    for node in value.consumers():
        if operator(node) in (*REARRANGING, "Concat", "Split", "Slice", "Pad"):
            readers += [reader for output in node.outputs for reader in _final_readers(output)]
        elif operator(node) != "Shape":
            readers.append(node)
    return readers


def _gate(value: ir.Value) -> ir.Node | None:
    """The node that gives g(x), where all that is made of x is x·g(x)."""
    users = {operator(node): node for node in value.consumers()}
    product = users.pop("Mul", None)
    if product is None or len(users) != 1 or len(value.uses()) != 2 or value.is_graph_output():
        return None
    (gate,) = users.values()
    return gate if nodes.sole_user(gate.outputs[0]) is product else None


def useful_ranges(model: ir.Model) -> dict[str, tuple[float, float]]:
    """For the layers' outputs that an activation flattens beyond some bound, the range that is worth int8's steps."""
    ranges = {}
    for value in (node.outputs[0] for node in learned_layers(model)):
        readers = {operator(node) for node in _final_readers(value)}
        gate = _gate(value)
        if readers == {"Sigmoid"}:
            ranges[value.name] = (-SIGMOID_REACH, SIGMOID_REACH)
        elif readers == {"HardSwish"}:
            ranges[value.name] = (-3.0, inf)
        elif operator(gate) == "Sigmoid":
            ranges[value.name] = (-SIGMOID_REACH, inf)
        elif gate is not None and operator(gate) == "HardSigmoid":
            ranges[value.name] = (-nodes.attribute(gate, "beta", 0.5) / nodes.attribute(gate, "alpha", 0.2), inf)
    return {name: (1.05 * low, high) for name, (low, high) in ranges.items()}  # The lowest step must be past the bend.
