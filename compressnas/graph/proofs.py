"""What holds for every input. A trace shows one run, and cannot tell a fixed size from a dynamic one."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from compressnas.graph import nodes
from compressnas.graph.folding import fold_constants
from compressnas.graph.runtime import evaluate

type Sizes = Mapping[tuple[str, int], int]  # (input, axis) -> size.


def computing(model: ir.Model, value: ir.Value) -> ir.Model:
    """The part of a model that computes one value."""
    part = nodes.copy(model)
    values = [*part.graph.inputs, *part.graph.initializers.values(), *(v for n in part.graph for v in n.outputs)]
    part.graph.outputs[:] = [next(other for other in values if other.name == value.name)]
    nodes.remove_unused(part.graph)
    return part


def from_constants(model: ir.Model, value: ir.Value) -> np.ndarray | None:
    """A value's contents, if they are the same for every input."""
    before = nodes.ancestors([value])
    if not before:
        return nodes.constant(value)
    reads_input = any(source.is_graph_input() for node in before for source in nodes.reads(node))
    if reads_input or nodes.is_random(before):
        return None
    return evaluate(model, [node for node in model.graph if node in before], {}, [value.name])[value.name]


def _fold_known_sizes(model: ir.Model, reader: ir.Node) -> bool:
    """Make constants of a Shape, or of what is picked from it, where no dynamic size is among them."""
    shape = reader.outputs[0]
    sizes = np.array([size or -1 for size in nodes.dims(reader.inputs[0])], np.int64)
    found = {reader: sizes[nodes.attribute(reader, "start") : nodes.attribute(reader, "end")]}
    for user in shape.consumers():
        picks = nodes.operator(user) in ("Gather", "Slice", "Size", "Shape") and user.graph is model.graph
        if picks and all(nodes.constant(value) is not None for value in user.inputs[1:] if value is not None):
            (found[user],) = evaluate(model, [user], {shape.name: found[reader]}, [user.outputs[0].name]).values()
    known = {node: array for node, array in found.items() if (array >= 0).all()}
    for node, array in known.items():
        nodes.become(node, "Identity", [nodes.add_constant(model.graph, array, "size")])
    return bool(known)


def _inferred(model: ir.Model, value: ir.Value, sizes: Sizes) -> ir.Model:
    """The part that computes a value, with the shapes that follow from those of the inputs and from `sizes`."""
    part = computing(model, value)
    for source in part.graph.inputs:
        dims = enumerate(nodes.dims(source))
        source.shape = ir.Shape([size or sizes.get((source.name, axis)) for axis, size in dims])
    for node in part.graph.all_nodes():
        for output in node.outputs:  # What an exporter wrote there may hold for its example alone.
            output.shape = None
    while True:
        fold_constants(part)
        ShapeInferencePass(check_type=False, strict_mode=False)(part)
        readers = [node for node in part.graph if nodes.operator(node) == "Shape" and node.inputs[0].shape is not None]
        if not sum(_fold_known_sizes(part, node) for node in readers if nodes.operator(node) == "Shape"):
            return part


def proven_sizes(model: ir.Model, value: ir.Value) -> tuple[int | None, ...]:
    """None for each size that may vary, and nothing at all if the rank may."""
    return nodes.dims(_inferred(model, value, {}).graph.outputs[0])


def proven(model: ir.Model, value: ir.Value, sizes: Sizes) -> np.ndarray | None:
    """A value's contents, if they follow from the sizes that the inputs declare and from `sizes`."""
    if (array := nodes.constant(value)) is not None:
        return array
    if value in nodes.descendants(model.graph, model.graph.inputs):
        return None
    part = _inferred(model, value, sizes)
    return from_constants(part, part.graph.outputs[0])
