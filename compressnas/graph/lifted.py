"""Read a model in a low precision as the float model that it came from, to list its layers. Only shapes are kept."""

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.nodes import attribute, constant, operator, sole_user, weight


def _bypass(node: ir.Node) -> None:
    nodes.become(node, "Identity", node.inputs[:1])
    node.domain = ""


def _zeros(node: ir.Node, shape: tuple[int, ...]) -> ir.Value:
    return nodes.add_constant(node.graph, np.zeros(shape, np.float32), f"{node.name}.float")


def _lift_int8(model: ir.Model) -> set[str]:
    low = set()
    for node in list(model.graph.all_nodes()):
        kind = operator(node)
        if kind == "DequantizeLinear" and (stored := constant(node.inputs[0])) is not None:
            low |= {user.name for user in node.outputs[0].consumers()}
            node.outputs[0].replace_all_uses_with(_zeros(node, stored.shape))
        elif kind in ("QuantizeLinear", "DequantizeLinear") or (kind == "Sum" and len(node.inputs) == 1):
            _bypass(node)
        elif kind == "MatMulInteger" and operator(cast := sole_user(node.outputs[0])) == "Cast":
            scaling = sole_user(cast.outputs[0])
            source = node.inputs[0].producer()
            if operator(source) == "DynamicQuantizeLinear" and scaling and constant(node.inputs[1]) is not None:
                nodes.become(scaling, "MatMul", [source.inputs[0], _zeros(node, constant(node.inputs[1]).shape)])
                low.add(scaling.name)
        elif kind == "com.microsoft.DynamicQuantizeLSTM":
            for index in (1, 2):
                node.replace_input_with(index, _zeros(node, constant(node.inputs[index]).swapaxes(1, 2).shape))
            node.resize_inputs(8)
            node.op_type = "LSTM"
            node.domain = ""
            low.add(node.name)
    return low


def _lift_fp16(model: ir.Model) -> set[str]:
    half = ir.DataType.FLOAT16
    members = list(model.graph.all_nodes())
    low = {node.name for node in members if (stored := weight(node)) is not None and stored.dtype == half}
    if not low or any(value.dtype == half for value in (*model.graph.inputs, *model.graph.outputs)):
        return set()
    for node in members:
        if operator(node) == "Cast" and attribute(node, "to") in (half, ir.DataType.FLOAT):
            nodes.set_attribute(node, "to", int(ir.DataType.FLOAT))
            if node.inputs[0].dtype in (half, ir.DataType.FLOAT):
                _bypass(node)
    for value in [value for graph in model.graphs() for value in graph.initializers.values()]:
        if value.dtype == half:
            array = constant(value)
            value.const_value = None
            nodes.set_constant(value, array.astype(np.float32))
    return low


def lifted(original: ir.Model) -> tuple[ir.Model, str, set[str]] | None:
    """The float model, the low precision, and the layers that were in it. None for a float model."""
    model = nodes.copy(original)
    for node in model.graph:
        node.name = node.name or nodes.fresh_name(model.graph, node.op_type)
    for precision, lift in (("int8", _lift_int8), ("fp16", _lift_fp16)):
        if low := lift(model):
            nodes.remove_unused(model.graph)
            return model, precision, low
    return None
