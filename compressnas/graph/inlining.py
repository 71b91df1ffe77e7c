"""What it takes to put a subgraph's nodes in the place of the If, Loop or Scan that holds them."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, NameFixPass, ShapeInferencePass

from compressnas.graph import nodes
from compressnas.graph.runtime import evaluate

Sizes = Mapping[tuple[str, int], int]  # (input, axis) -> size.

_LAYER = re.compile("Conv|Gemm|MatMul|Einsum|Attention|RNN|GRU|LSTM")  # Their int8 forms too.
_KEPT = "kept because"


def with_inner(members: Iterable[ir.Node]) -> list[ir.Node]:
    return [*ir.traversal.RecursiveGraphIterator(list(members))]


def has_layers(members: Iterable[ir.Node]) -> bool:
    return any(_LAYER.search(node.op_type) for node in with_inner(members))


def is_random(members: Iterable[ir.Node]) -> bool:
    return any(node.op_type in nodes.RANDOM for node in with_inner(members))


def keep(node: ir.Node, reason: str) -> None:
    node.meta[_KEPT] = reason


def why_kept(node: ir.Node) -> str | None:
    return node.meta.get(_KEPT)


def hoisted(graph: ir.Graph, body: ir.Graph) -> dict[ir.Value, ir.Value]:
    """For each of the body's constants, an equal one in the graph."""
    return {value: nodes.add_constant(graph, nodes.constant(value), name) for name, value in body.initializers.items()}


def splice(before: ir.Node, body: ir.Graph, given: Mapping[ir.Value, ir.Value]) -> list[ir.Value]:
    """Copy a body's nodes in front of a node, and return its outputs. `given` has its inputs and its constants.

    The copies keep their names, so `fix_names` must follow.
    """
    copy = body.clone(allow_outer_scope_values=True)
    named = {inner.name: value for inner, value in given.items()}
    outer = {value: named[value.name] for value in (*copy.inputs, *copy.initializers.values())}
    outputs = [outer.get(value, value) for value in copy.outputs]
    copy.outputs.clear()
    for inner, value in outer.items():
        inner.replace_all_uses_with(value)
    members = list(copy)
    copy.remove(members)
    before.graph.insert_before(before, members)
    for node in members:
        nodes.forget_shapes(node)
    return outputs


def replace_outputs(node: ir.Node, values: Iterable[ir.Value]) -> None:
    for old, new in zip(node.outputs, values, strict=False):
        # An output of the model needs a value of its own, whose name it can take.
        nodes.supersede(old, nodes.insert(node, "Identity", [new]) if old.is_graph_output() else new)


def fix_names(model: ir.Model) -> None:
    NameFixPass()(model)
    model.graph.meta.pop("names", None)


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
    if reads_input or is_random(before):
        return None
    return evaluate(model, [node for node in model.graph if node in before], {}, [value.name])[value.name]


def _fold_known_sizes(model: ir.Model, reader: ir.Node) -> None:
    """What a Shape's users pick from it becomes a constant where it is none of the dynamic sizes."""
    sizes = np.array([size or -1 for size in nodes.dims(reader.inputs[0])], np.int64)
    sizes = sizes[nodes.attribute(reader, "start") : nodes.attribute(reader, "end")]
    for user in reader.outputs[0].consumers():
        picks = nodes.operator(user) in ("Gather", "Slice", "Size", "Shape") and user.graph is model.graph
        if picks and all(nodes.constant(value) is not None for value in user.inputs[1:] if value is not None):
            (picked,) = evaluate(model, [user], {reader.outputs[0].name: sizes}, [user.outputs[0].name]).values()
            if (picked >= 0).all():
                nodes.become(user, "Identity", [nodes.add_constant(model.graph, picked, "size")])


def proven(model: ir.Model, value: ir.Value, sizes: Sizes) -> np.ndarray | None:
    """A value's contents, if they follow from the sizes that the inputs declare and from `sizes`."""
    if (array := nodes.constant(value)) is not None:
        return array
    if value in nodes.descendants(model.graph, model.graph.inputs):
        return None
    from onnxscript.optimizer import fold_constants  # Slow to import, and few models need it.

    part = computing(model, value)
    for source in part.graph.inputs:
        dims = enumerate(nodes.dims(source))
        source.shape = ir.Shape([size or sizes.get((source.name, axis)) for axis, size in dims])
    for node in part.graph.all_nodes():
        for output in node.outputs:  # What an exporter wrote there may hold for its example alone.
            output.shape = None
    fold_constants(part, onnx_shape_inference=True)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(part)
    part = ShapeInferencePass(check_type=False, strict_mode=False)(part).model
    for node in part.graph:
        if nodes.operator(node) == "Shape" and node.inputs[0].shape is not None:
            _fold_known_sizes(part, node)
    return from_constants(part, part.graph.outputs[0])
