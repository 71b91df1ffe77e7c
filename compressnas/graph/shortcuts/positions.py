"""Compute only the position that is read. An encoder that answers from one token needs its last layers for that one."""

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.activations import ELEMENTWISE
from compressnas.graph.nodes import attribute, constant, listed_axes, operator
from compressnas.graph.runtime import Trace

_BY_ELEMENT = (ELEMENTWISE | {"Relu", "Clip", "Identity"}) - {"BatchNormalization"}


def _keeps_positions_apart(node: ir.Node, rank: int) -> bool:
    """Whether it mixes nothing but the last axis."""
    last = ([-1], [rank - 1])
    if operator(node) == "MatMul":
        return np.ndim(constant(node.inputs[1])) == 2
    if operator(node) == "LayerNormalization":
        return [attribute(node, "axis", -1)] in last and len(node.outputs) == 1
    if operator(node) == "ReduceMean":
        return bool(attribute(node, "keepdims", 1)) and listed_axes(node) in last
    return operator(node) in _BY_ELEMENT


def _serving(reader: ir.Node, rank: int, seen: Trace) -> list[ir.Node]:
    """The nodes that work position by position for this reader alone, the last first."""
    found = {reader: None}
    for node in reversed(reader.graph):
        value = node.outputs[0]
        users = value.consumers()
        serves = users and found.keys() >= set(users) and not value.is_graph_output()
        if serves and len(seen.shape(value)) == rank and _keeps_positions_apart(node, rank):
            found[node] = None
    return list(found)[1:]


def narrow_to_read_positions(model: ir.Model, seen: Trace) -> None:
    for reader in [node for node in model.graph if operator(node) == "Gather"]:
        index, shape = constant(reader.inputs[1]), seen.shape(reader.inputs[0])
        if index is None or index.size != 1 or len(shape) < 3:
            continue
        axis = attribute(reader, "axis", 0) % len(shape) - len(shape)  # From the end, as operands broadcast.
        serving = _serving(reader, len(shape), seen) if axis < -1 and shape[axis] > 1 else []
        if all(nodes.weight(node) is None for node in serving):
            continue
        narrowed = {node.outputs[0]: node.outputs[0] for node in serving}
        for node in reversed(serving):
            for place, value in enumerate(node.inputs[:1] if node.op_type == "MatMul" else node.inputs):
                if (
                    value is not None
                    and seen.shape(value)[axis:][:1] == (shape[axis],)
                    and len(seen.shape(value)) >= -axis
                ):
                    if value not in narrowed:
                        narrowed[value] = nodes.insert(node, "Gather", [value, index.reshape(1)], axis=axis)
                    node.replace_input_with(place, narrowed[value])
        nodes.set_operand(reader, 1, np.zeros_like(index))
