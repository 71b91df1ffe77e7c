"""Rewrite a model in the operators and the opset that a version of TensorRT parses, or name what it cannot.

An old parser reads a newer opset without complaint and ignores what it does not know, such as a reduction's axes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from compressnas.errors import ModelRefused
from compressnas.graph import nodes
from compressnas.graph.nodes import attribute, constant, operand
from compressnas.graph.runtime import Feed, evaluate
from compressnas.graph.storage import to_bytes

type Version = tuple[int, ...]

_OPSETS = {(10, 15): 24, (10,): 20, (8, 5): 17, (): 13}  # The highest, from each version on.
_ARRIVALS = {"HardSwish": (8, 5), "Reciprocal": (8, 5), "LayerNormalization": (8, 6), "Gelu": (10,), "Mish": (11,)}
_ARRIVALS |= dict.fromkeys(("Mod", "NonZero", "OneHot", "RoiAlign", "IsInf", "GridSample"), (8, 5))
_NEVER = {"Compress", "Det", "Unique", "MaxUnpool", "MaxRoiPool", "Multinomial", "StringNormalizer", "TfIdfVectorizer"}
_NEVER |= {"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}
_NEVER |= {
    "SequenceAt",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceInsert",
    "ConcatFromSequence",
    "SplitToSequence",
}

_SEQUENCE_LENGTHS = 4  # The one input of a recurrent layer that holds integers.

type Add = Callable[..., ir.Value]


def _gelu(node: ir.Node, add: Add, x: ir.Value) -> ir.Value:
    if attribute(node, "approximate") == "tanh":
        inner = add("Add", x, add("Mul", add("Mul", x, add("Mul", x, x)), 0.044715))
        gate = add("Tanh", add("Mul", inner, (2 / np.pi) ** 0.5))
    else:
        gate = add("Erf", add("Mul", x, 0.5**0.5))
    return add("Mul", add("Mul", x, 0.5), add("Add", gate, 1.0))


def _layer_norm(node: ir.Node, add: Add, x: ir.Value) -> ir.Value:
    axes = list(range(attribute(node, "axis"), 0))
    centred = add("Sub", x, add("ReduceMean", x, axes=axes))
    variance = add("ReduceMean", add("Mul", centred, centred), axes=axes)
    spread = add("Sqrt", add("Add", variance, attribute(node, "epsilon", 1e-5)))
    scaled = add("Mul", add("Div", centred, spread), node.inputs[1])
    return scaled if operand(node, 2) is None else add("Add", scaled, node.inputs[2])


_EXPANSIONS: dict[str, Callable[[ir.Node, Add, ir.Value], ir.Value]] = {
    "HardSwish": lambda node, add, x: add("Mul", x, add("HardSigmoid", x, alpha=1 / 6, beta=0.5)),
    "Mish": lambda node, add, x: add("Mul", x, add("Tanh", add("Softplus", x))),
    "Reciprocal": lambda node, add, x: add("Div", 1.0, x),
    "Gelu": _gelu,
    "LayerNormalization": _layer_norm,
}


def _expand(node: ir.Node, example: np.ndarray, opset: int) -> None:
    """`example` is an output of the node."""

    def add(op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        operands = [np.full([1] * example.ndim, x, example.dtype) if isinstance(x, float) else x for x in inputs]
        if opset >= 18 and "axes" in attributes:
            operands.append(np.array(attributes.pop("axes")))
        return nodes.insert(node, op_type, operands, **attributes)

    if node.op_type == "LayerNormalization":
        nodes.set_attribute(node, "axis", attribute(node, "axis", -1) % example.ndim - example.ndim)
    nodes.become(node, "Identity", [_EXPANSIONS[node.op_type](node, add, node.inputs[0])])


def _to_opset(node: ir.Node, current: int, opset: int) -> bool:
    """False if the node has no equal in the older opset."""
    if not onnx.defs.has(node.op_type, opset):
        return False
    old, new = (onnx.defs.get_schema(node.op_type, version) for version in (opset, current))
    if node.op_type.startswith("Reduce") and old.max_input == 1 and (axes := constant(operand(node, 1))) is not None:
        nodes.set_attribute(node, "axes", axes.tolist())
        node.resize_inputs(1)
    if node.op_type == "Shape" and node.attributes and "start" not in old.attributes:
        bounds = [np.array([attribute(node, *bound)]) for bound in (("start", 0), ("end", 2**31 - 1))]
        whole = nodes.insert(node, "Shape", node.inputs)
        nodes.become(node, "Identity", [nodes.insert(node, "Slice", [whole, *bounds])])
        return True
    for name in set(node.attributes) - set(old.attributes):
        value = attribute(node, name)
        default = new.attributes[name].default_value
        # A zero in a shape, or an uneven split, makes the older operator fail outright.
        harmless = name in ("allowzero", "num_outputs") or (name == "dilations" and set(value) == {1})
        if not harmless and not (default.name and value == ir.from_proto(default).value):
            return False
        del node.attributes[name]
    return all(value is None for value in node.inputs[old.max_input :])


def _is_half(value: ir.Value | None) -> bool:
    return constant(value) is not None and constant(value).dtype == np.float16


def _widen_constants(node: ir.Node) -> None:
    for index, value in enumerate(node.inputs):
        if index and _is_half(value):
            nodes.set_operand(node, index, constant(value).astype(np.float32))


def _run_in_float(node: ir.Node) -> None:
    """Put casts around an fp16 recurrent layer."""
    _widen_constants(node)
    for index, value in enumerate(node.inputs):
        if value is not None and index != _SEQUENCE_LENGTHS and (index == 0 or constant(value) is None):
            node.replace_input_with(index, nodes.insert(node, "Cast", [value], to=onnx.TensorProto.FLOAT))
    attributes = {name: attribute(node, name) for name in node.attributes}
    wide = ir.node(node.op_type, node.inputs, attributes, num_outputs=len(node.outputs), name=node.name)
    graph = node.graph
    graph.insert_before(node, wide)
    for old, new in zip(node.outputs, wide.outputs, strict=True):
        new.name = nodes.fresh_name(graph, f"{node.name}.float")
        if old.uses() or old.is_graph_output():
            narrow = nodes.insert(node, "Cast", [new], to=onnx.TensorProto.FLOAT16)
            narrow.name, narrow.type, narrow.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(narrow, replace_graph_outputs=True)
    graph.remove(node, safe=True)


def _avoid_half_scalars(model: ir.Model) -> None:
    """Before 8.5 the parser reads Clip's bounds and Pad's value as float32, whatever their type.

    Whether it takes fp16 recurrent layers is not known, so they get float32.
    """
    for node in list(model.graph.all_nodes()):
        if node.op_type in ("Clip", "Pad"):
            _widen_constants(node)
        elif node.op_type in nodes.RECURRENT and _is_half(node.inputs[1]):
            _run_in_float(node)


def _quantise_weights_in_graph(node: ir.Node) -> None:
    """Give a DequantizeLinear of int8 weights the same weights in float, behind a QuantizeLinear."""
    weights, scale = constant(node.inputs[0]), constant(node.inputs[1])
    axis = attribute(node, "axis", 1) % max(weights.ndim, 1)
    restored = weights * scale.reshape([-1 if index == axis else 1 for index in range(weights.ndim)])
    if operand(node, 2) is None:  # Without one, QuantizeLinear would give uint8.
        nodes.set_operand(node, 2, np.zeros(scale.shape, np.int8))
    per_channel = {"axis": axis} if scale.ndim else {}
    node.replace_input_with(0, nodes.insert(node, "QuantizeLinear", [restored, *node.inputs[1:]], **per_channel))


def _unshare_pair(dequantise: ir.Node) -> None:
    """Give each further reader of a QuantizeLinear and DequantizeLinear pair a pair for itself."""
    quantise = dequantise.inputs[0].producer()
    for reader, index in list(dequantise.outputs[0].uses())[1:]:
        value = quantise.inputs[0]
        for node in (quantise, dequantise):
            attributes = {name: attribute(node, name) for name in node.attributes}
            value = nodes.insert(reader, node.op_type, [value, *node.inputs[1:]], hint=node.name, **attributes)
        reader.replace_input_with(index, value)


def _avoid_int8_constants(model: ir.Model) -> None:
    """8.2 and 8.4 refuse int8 weights, and may refuse shared pairs. Every version takes the form made here."""
    for node in [node for node in model.graph.all_nodes() if node.op_type == "DequantizeLinear"]:
        if (stored := constant(node.inputs[0])) is not None and stored.dtype == np.int8:
            _quantise_weights_in_graph(node)
        if nodes.operator(node.inputs[0].producer()) == "QuantizeLinear":
            _unshare_pair(node)


def for_tensorrt(original: ir.Model, feed: Feed, version: Version) -> bytes:
    model = nodes.copy(original)
    ir.passes.Sequential(
        passes.InlinePass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.NameFixPass(),
    )(model)
    opset = nodes.opset(model.graph)
    highest = next(parsed for since, parsed in _OPSETS.items() if version >= since)

    def lacking(node: ir.Node) -> bool:
        return version < _ARRIVALS.get(node.op_type, ()) or node.op_type in _NEVER

    expanded = [node for node in model.graph if node.op_type in _EXPANSIONS and lacking(node) and not node.domain]
    names = [node.outputs[0].name for node in expanded]
    examples = evaluate(model, list(model.graph), feed, names) if names else {}
    for node, name in zip(expanded, names, strict=True):
        node.name = node.name or nodes.fresh_name(model.graph, node.op_type)
        _expand(node, examples[name], opset)
    for node in list(model.graph.all_nodes()):
        if node.domain or lacking(node) or (opset > highest and not _to_opset(node, opset, highest)):
            raise ModelRefused(
                f"TensorRT {'.'.join(map(str, version))} lacks the operator {nodes.operator(node)} as the node "
                f"'{node.name}' uses it; export the model without it, or use another runtime or version."
            )
    if version < (8, 5):
        _avoid_half_scalars(model)
    if version < (10,):
        _avoid_int8_constants(model)
    for graph in model.graphs():  # The parser reads every constant, used or not.
        for name in [
            name for name, value in graph.initializers.items() if not (value.uses() or value.is_graph_output())
        ]:
            del graph.initializers[name]
    model.opset_imports[""] = min(opset, highest)
    return to_bytes(model)
