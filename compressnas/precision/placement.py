"""Where a model's learned layers end, and which nodes run in int8."""

from collections.abc import Collection
from math import inf

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.activations import POINTS, smooth_activations
from compressnas.graph.linear import Linear
from compressnas.graph.nodes import REARRANGING, attribute, constant, operand, operator

MAX_BINS = 64
SIGMOID_REACH = 9.0  # Beyond it, a sigmoid is within about 1e-4 of its limit.
NEGLIGIBLE = 0.012  # Of an activation's negative tail, where one step of its output is seldom finer.
# Convolutions get fixed ranges. These join them when they follow one, so that the data stays in int8.
MOVING = {"MaxPool", "Reshape", "Flatten", "Slice", "Split", "Resize"}  # They compute no new numbers.
_FOLLOWERS = {"Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "Concat", "Pad", "AveragePool"}
_FOLLOWERS |= {"GlobalAveragePool", *MOVING}


def _takes_an_expectation(node: ir.Node) -> bool:
    """Some detectors turn a distribution over distances into its mean with a layer of fixed weights."""
    source = node.inputs[0].producer()
    while operator(source) in REARRANGING:
        source = source.inputs[0].producer()
    return operator(source) == "Softmax" and np.size(nodes.constant(nodes.weight(node))) <= MAX_BINS


def learned_layers(model: ir.Model) -> list[ir.Node]:
    """The nodes with weights, less those that only decode."""
    return [node for node in model.graph if nodes.weight(node) is not None and not _takes_an_expectation(node)]


def _has_integer_form(node: ir.Node) -> bool:
    if node.op_type not in ("Conv", "Gemm") or node.inputs[1].const_value is None:
        return False
    plain = not attribute(node, "transA") and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    bias = operand(node, 2)
    return plain and (bias is None or np.shape(constant(bias))[-1:] == (np.size(constant(bias)),) == (_outputs(node),))


def _outputs(node: ir.Node) -> int:
    return node.inputs[1].const_value.shape[Linear(node, None).stored_output_axis]


def _may_follow(node: ir.Node) -> bool:
    if operator(node) == "Resize":
        return attribute(node, "mode", "nearest") == "nearest"
    return operator(node) in _FOLLOWERS and (len(node.outputs) == 1 or node.op_type == "Split")


def static_nodes(model: ir.Model, floats: Collection[str]) -> list[ir.Node]:
    """Convolutions, Gemm, and what follows them on the way to another. Decoding and outputs are never rounded."""
    layers = list(filter(_has_integer_form, learned_layers(model)))
    feeding = nodes.ancestors(node.inputs[0] for node in layers)
    chosen = {node for node in layers if node.name not in floats}
    for node in model.graph:
        follows = _may_follow(node) and node in feeding and node.name not in floats
        if follows and any(value.producer() in chosen for value in data_inputs(node)):
            chosen.add(node)
    return [node for node in model.graph if node in chosen]


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The operands that int8 rounds like activations: neither weights nor settings."""
    return list(node.inputs if node.op_type in ("Add", "Mul", "Concat") else node.inputs[:1])


def activations(model: ir.Model) -> list[str]:
    """The values that int8 may round, whichever layers stay in float."""
    layers = list(filter(_has_integer_form, learned_layers(model)))
    feeding = nodes.ancestors(node.inputs[0] for node in layers)
    smooth = smooth_activations(model)
    # These become x times a gate, whose range is known.
    gated = [found for found in smooth if found.name and found.source.producer().op_type == "Conv"]
    inner = {node for activation in gated for node in activation.members}
    able = [*layers, *(node for node in model.graph if node in feeding and _may_follow(node) and node not in inner)]
    values = [value for node in able for value in (*data_inputs(node), *node.outputs)]
    values += [value for activation in smooth for value in (activation.source, activation.result)]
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


def useful_ranges(model: ir.Model) -> dict[str, tuple[float, float]]:
    """For the layers' outputs that an activation flattens beyond some bound, the range that is worth int8's steps."""
    ranges = {}
    for value in (node.outputs[0] for node in learned_layers(model)):
        if {operator(node) for node in _final_readers(value)} == {"Sigmoid"}:
            ranges[value.name] = (-SIGMOID_REACH, SIGMOID_REACH)
    for activation in smooth_activations(model):
        source = activation.source
        bend = int(np.argmax(np.abs(activation.curve) > NEGLIGIBLE))
        if bend and set(source.consumers()) <= set(activation.members) and not source.is_graph_output():
            ranges[source.name] = (1.05 * POINTS[bend - 1], inf)  # The lowest step must be past the bend.
    return ranges
