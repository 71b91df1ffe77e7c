"""Small questions about nodes, and the edits that every transformation shares."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

RECURRENT = ("RNN", "GRU", "LSTM")
CONVOLUTIONS = ("Conv", "ConvTranspose")
REARRANGING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
SHAPE_READING = ("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike")  # They ignore the elements.


def operator(node: ir.Node | None) -> str:
    """The operator's name, qualified unless it is a standard one."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> Any:
    """The value's array, or None where it is computed."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def listed_axes(node: ir.Node) -> list[int]:
    """Those of a Squeeze, an Unsqueeze or a reduction; none where they are computed or left out."""
    axes = attribute(node, "axes", constant(operand(node, 1)))
    return [] if axes is None else np.ravel(axes).tolist()


def dims(value: ir.Value) -> tuple[int | None, ...]:
    """The sizes that a value declares. None is a dynamic one."""
    return tuple(size if isinstance(size, int) and size > 0 else None for size in value.shape or ())


def sole_user(value: ir.Value) -> Any:
    """The node, or None."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
        return None
    return uses[0].node


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attr.value for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]


def with_inner(members: Iterable[ir.Node]) -> list[ir.Node]:
    """The nodes, and those in their subgraphs."""
    return [*ir.traversal.RecursiveGraphIterator(list(members))]


def is_random(members: Iterable[ir.Node]) -> bool:
    return any(node.op_type in RANDOM for node in with_inner(members))


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its subgraphs read by name."""
    values = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        inner = [value for child in graph for value in reads(child)] + list(graph.outputs)
        values += [value for value in inner if value.graph is not graph]
    return list(dict.fromkeys(values))


def ancestors(values: Iterable[ir.Value]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            pending += reads(node)
    return found


def descendants(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """The values, and those that are computed from their elements rather than only from their shapes."""
    found = set(values)
    for node in graph:
        if operator(node) not in SHAPE_READING and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def weight(node: ir.Node) -> ir.Value | None:
    """The weight of a layer that mixes channels."""
    if operator(node) not in (*CONVOLUTIONS, *RECURRENT, "Gemm", "MatMul"):
        return None
    source = node.inputs[1]
    if operator(source.producer()) == "Transpose":  # A tied table, read transposed.
        source = source.producer().inputs[0]
    return source if source.const_value is not None and len(source.const_value.shape) >= 2 else None


def by_name(model: ir.Model) -> dict[str, ir.Node]:
    return {node.name: node for node in model.graph}


def opset(graph: ir.Graph) -> int:
    return graph.opset_imports[""]


def copy(model: ir.Model) -> ir.Model:
    """A model to edit. Arrays are shared, which is safe because edits replace them."""
    clone = model.clone()
    clone.graph.meta.pop("names", None)
    return clone


def rewrites(graph: ir.Graph) -> tuple[tuple[str, str, str], ...]:
    """For the report: where the canonical graph has other operators than the original, what was there, and what is."""
    return graph.meta.get("rewrites", ())


def note_rewrite(node: ir.Node, was: str, now: str) -> None:
    node.graph.meta["rewrites"] = (*rewrites(node.graph), (node.name, was, now))


def fresh_name(graph: ir.Graph, hint: str) -> str:
    """The hint, or the hint with a number, that no value or node has yet."""
    if "names" not in graph.meta:
        values = [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]
        graph.meta["names"] = dict.fromkeys([*graph.initializers, *(x.name for x in (*values, *graph.all_nodes()))], 0)
    last_numbers = graph.meta["names"]  # Counting on from the last keeps thousands of equal hints linear.
    name = hint
    while name in last_numbers:
        last_numbers[hint] += 1
        name = f"{hint}_{last_numbers[hint]}"
    last_numbers[name] = 0
    return name


def add_constant(graph: ir.Graph, array: Any, hint: str) -> ir.Value:
    value = ir.Value(name=fresh_name(graph, hint))
    set_constant(value, np.asarray(array))
    graph.register_initializer(value)
    return value


def set_constant(value: ir.Value, array: np.ndarray) -> None:
    """Change a constant for all its users, keeping its element type."""
    if array.dtype.kind in "OSU":
        encoded = [text.encode() if isinstance(text, str) else text for text in array.ravel().tolist()]
        value.const_value = ir.StringTensor(encoded, shape=ir.Shape(array.shape), name=value.name)
    else:
        dtype = array.dtype if value.const_value is None else value.const_value.dtype.numpy()
        value.const_value = ir.Tensor(np.asarray(array, dtype, order="C"), name=value.name)
    value.shape = ir.Shape(array.shape)
    value.dtype = value.const_value.dtype


def set_operand(node: ir.Node, index: int, array: Any) -> None:
    """Give one node a constant of its own."""
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, add_constant(node.graph, array, f"{node.name}.{index}"))


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    node.attributes[name] = ir.convenience.convert_attribute(name, value)


def insert(before: ir.Node, op_type: str, inputs: Sequence[Any], hint: str = "", **attributes: Any) -> ir.Value:
    """Add a node in front of another and return its output. Arrays among the inputs become constants."""
    graph = before.graph
    name = fresh_name(graph, hint or f"{before.name}.{op_type}")
    values = [add_constant(graph, x, f"{name}.{i}") if isinstance(x, np.ndarray) else x for i, x in enumerate(inputs)]
    output = ir.Value(name=fresh_name(graph, f"{name}.out"))
    graph.insert_before(before, ir.node(op_type, values, attributes, outputs=[output], name=name))
    return output


def with_axis(before: ir.Node, op_type: str, value: ir.Value, *axes: int) -> ir.Value:
    """Insert a Squeeze or an Unsqueeze in the form of the graph's opset."""
    if opset(before.graph) < 13:
        return insert(before, op_type, [value], axes=list(axes))
    return insert(before, op_type, [value, np.array(axes)])


def forget_shapes(node: ir.Node) -> None:
    for value in node.outputs:
        if not value.is_graph_output():
            value.shape = value.type = None


def become(node: ir.Node, op_type: str, inputs: Sequence[ir.Value], **attributes: Any) -> None:
    """Turn a node into another, keeping its name and its output."""
    node.op_type = op_type
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.attributes.clear()
    for name, value in attributes.items():
        set_attribute(node, name, value)


def supersede(old: ir.Value, new: ir.Value) -> None:
    """Make every user of a value read another. An output of the model keeps its name and type."""
    if old.is_graph_output():
        name = old.name
        old.name = fresh_name(old.graph, name)
        new.name = name
        new.type = old.type
        new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def remove_unused(graph: ir.Graph) -> None:
    needed = ancestors(graph.outputs)
    for node in reversed(list(graph)):
        if node not in needed:
            for inner in (inner for body in subgraphs(node) for inner in body.all_nodes()):
                inner.resize_inputs(0)  # Or they would still count as users of the outer values.
            graph.remove(node, safe=True)
    used = {value for node in graph for value in reads(node)} | set(graph.outputs)
    for name, value in list(graph.initializers.items()):
        if value not in used:
            del graph.initializers[name]
