"""Read a model in a low precision as the float model that it came from, to list its layers. Only shapes are kept."""

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.activations import SPELLING
from compressnas.graph.nodes import attribute, constant, operator, sole_user, weight


def _bypass(node: ir.Node) -> None:
    nodes.become(node, "Identity", node.inputs[:1])
    node.domain = ""


def _zeros(node: ir.Node, shape: tuple[int, ...]) -> ir.Value:
    return nodes.add_constant(node.graph, np.zeros(shape, np.float32), f"{node.name}.float")


def _respell(last: ir.Node) -> None:
    """A gate that stands for an activation becomes a chain of the operators that spelled it."""
    value = last.inputs[0]
    *earlier, final = last.metadata_props[SPELLING].split()

    def operands(op_type: str) -> list[ir.Value]:
        one = [nodes.add_constant(last.graph, np.float32(1), last.name)]
        return [value, *one] if op_type in ("Add", "Sub", "Mul", "Div", "Pow") else [value]

    for op_type in earlier:
        value = nodes.insert(last, op_type, operands(op_type))
    nodes.become(last, final, operands(final))


def _lift_stem(node: ir.Node, blocks: ir.Node) -> None:
    outputs, inputs, *taps = node.inputs[1].shape
    doubled = {name: [2 * size for size in attribute(node, name)] for name in ("strides", "pads")}
    kernel = _zeros(node, (outputs, inputs // 4, *(2 * size for size in taps)))
    nodes.become(node, "Conv", [blocks.inputs[0], kernel, *node.inputs[2:]], **doubled)


def _source(node: ir.Node, *op_types: str) -> ir.Node | None:
    """The node that is reached through first inputs, if those on the way have these operators."""
    for op_type in op_types:
        node = node.inputs[0].producer()
        if operator(node) != op_type:
            return None
    return node


def _undo_rewriting(model: ir.Model) -> None:
    """What int8 spells in another way, once the rounding is out of the way."""
    for node in list(model.graph):
        kind = operator(node)
        if kind == "Identity" and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(node.inputs[0])
        elif SPELLING in node.metadata_props:
            _respell(node)
        elif kind == "Sum" and len(node.inputs) == 2:
            node.op_type = "Add"
        elif kind == "Conv" and (blocks := _source(node, "SpaceToDepth")) and blocks.name.startswith(node.name):
            _lift_stem(node, blocks)
        elif kind == "Mul" and (rows := _source(node, "Cast", "Gather")):
            table, picks = rows.inputs
            if np.ndim(constant(table)) == 2 and table.dtype == ir.DataType.INT8:
                nodes.become(node, "Gather", [_zeros(node, tuple(table.shape)), picks])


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
    _undo_rewriting(model)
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
