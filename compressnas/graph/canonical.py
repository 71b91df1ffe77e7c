"""Bring any exporter's graph into the one form that the rest of the package expects.

The result computes the same function, with the same interface and opset, on every input that its guard admits.
"""

from collections.abc import Collection
from itertools import chain
from math import prod

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from compressnas.graph import nodes
from compressnas.graph.flow.branches import Feeds, inline_branches
from compressnas.graph.flow.loops import replace_loops
from compressnas.graph.flow.unrolling import unroll_loops
from compressnas.graph.folding import fold_constants, is_vector
from compressnas.graph.linear import linear, producing_layer
from compressnas.graph.nodes import REARRANGING, RECURRENT, attribute, constant, operand, operator, sole_user
from compressnas.graph.runtime import Feed, Trace, trace
from compressnas.graph.shortcuts.positions import narrow_to_read_positions
from compressnas.graph.shortcuts.streaming import replace_cells
from compressnas.graph.shortcuts.unit_axes import drop_unit_axes


def canonicalise(
    original: ir.Model, feed: Feed, samples: Feeds = tuple, states: Collection[str] = (), as_deployed: bool = False
) -> ir.Model:
    """`samples` are read only to learn which way an If goes. `as_deployed` keeps the work that nothing reads."""
    model = nodes.copy(original)
    model.ir_version = max(model.ir_version, 4)  # Before 4, every weight had to be an input too.
    ir.passes.Sequential(
        passes.InlinePass(),
        passes.RemoveInitializersFromInputsPass(),
        passes.TopologicalSortPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.NameFixPass(),
    )(model)
    for node in model.graph:
        node.name = node.name or nodes.fresh_name(model.graph, node.op_type)
        nodes.forget_shapes(node)
    inline_branches(model, lambda: chain([feed], samples()), states)
    _simplify(model)
    if replace_loops(model, feed):
        _simplify(model)
    if unroll_loops(model):
        _simplify(model)
    replace_cells(model, feed, states)
    seen = trace(model, feed)
    if drop_unit_axes(model, feed, seen):
        tidy(model)
        seen = trace(model, feed)
    for node in list(model.graph):
        if node.graph is not None:
            _fold_affine(node, seen)
            _name_global_pool(node, seen)
    for node in list(model.graph):
        if node.graph is not None:
            _square_before_slicing(node, seen)
    for node in list(model.graph):
        _sink_into_join(node)
    if not as_deployed:
        narrow_to_read_positions(model, seen)
    nodes.remove_unused(model.graph)
    return model


def _simplify(model: ir.Model) -> None:
    for node in model.graph:
        _drop_zero_states(node)
    _unshare_vectors(model.graph)
    tidy(model)
    _unshare_vectors(model.graph)


def tidy(model: ir.Model) -> None:
    """Fold constants and remove the nodes that do nothing."""
    for node in list(model.graph):
        if operator(node) == "Relu" and operator(node.inputs[0].producer()) == "Relu":
            nodes.become(node, "Identity", node.inputs)
        if operator(node) == "Identity" and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(node.inputs[0])
    nodes.remove_unused(model.graph)
    fold_constants(model)


def _unshare_vectors(graph: ir.Graph) -> None:
    """Exporters merge equal biases and sizes. Only matrices are shared on purpose."""
    for value in list(graph.initializers.values()):
        if is_vector(constant(value)):
            for node, index in [use for use in value.uses() if use.node.graph is graph][1:]:
                nodes.set_operand(node, index, constant(value))


def _is_zero(value: ir.Value) -> bool:
    node = value.producer()
    if node is None:
        return constant(value) is not None and not constant(value).any()
    if operator(node) == "ConstantOfShape":
        return "value" not in node.attributes or not attribute(node, "value").numpy().any()
    return operator(node) in (*REARRANGING, "Slice", "Split", "Gather", "Expand", "Tile") and _is_zero(node.inputs[0])


def _drop_zero_states(node: ir.Node) -> None:
    """Zero is the default, and one zero tensor for a stack would tie its layers' widths."""
    if operator(node) in RECURRENT:
        for index in (5, 6):
            if (state := operand(node, index)) is not None and _is_zero(state):
                node.replace_input_with(index, None)


def _affine(node: ir.Node, source: ir.Value, rank: int, axis: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and shift that a node applies to each channel of `source`, if that is all it does."""
    others = [constant(value) for value in node.inputs if value is not source]
    if not others or any(array is None for array in others):
        return None
    others = [array.astype(np.float32) for array in others]
    if operator(node) == "BatchNormalization" and axis == 1 and len(node.outputs) == 1:
        gain, shift, mean, variance = others
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return scale, shift - mean * scale
    if operator(node) not in ("Add", "Mul") or others[0].ndim > rank:
        return None
    shape = (1,) * (rank - others[0].ndim) + others[0].shape
    if shape[axis] != others[0].size:
        return None
    vector = others[0].reshape(-1)
    return (vector, np.zeros(1)) if node.op_type == "Mul" else (np.ones(1), vector)


def _fold_affine(node: ir.Node, seen: Trace) -> None:
    layer = linear(node)
    while layer and layer.takes_bias and (user := sole_user(layer.output)) is not None:
        rank = len(seen.shape(layer.output))
        affine = _affine(user, layer.output, rank, layer.channel_axis % rank)
        if affine is None or user.outputs[0].is_graph_output() or len(layer.kernel) < len(affine[0] + affine[1]):
            return
        scale, shift = affine
        layer.write(layer.kernel * scale.reshape(-1, *[1] * (layer.kernel.ndim - 1)), layer.bias * scale + shift)
        user.outputs[0].replace_all_uses_with(layer.output)
        node.graph.remove(user, safe=True)


def _name_global_pool(node: ir.Node, seen: Trace) -> None:
    """Runtimes keep their fast layouts, and int8, through GlobalAveragePool but not through ReduceMean."""
    averages = operator(node) == "ReduceMean" and attribute(node, "keepdims", 1)
    if averages and len(seen.shape(node.inputs[0])) == 4 and {axis % 4 for axis in nodes.listed_axes(node)} == {2, 3}:
        nodes.become(node, "GlobalAveragePool", [node.inputs[0]])


def _square_before_slicing(node: ir.Node, seen: Trace) -> None:
    """A spectrum's real and imaginary halves are cast and squared alike. One node does it for both."""
    cuts = node.outputs[0].consumers()
    if len(cuts) < 2 or any(operator(cut) != "Slice" or cut.graph is not node.graph for cut in cuts):
        return
    taken = sum(prod(seen.shape(cut.outputs[0])) for cut in cuts)
    if node.outputs[0].name not in seen.floats or taken < prod(seen.shape(node.outputs[0])):
        return
    first = next(other for other in node.graph if other in cuts)
    while len(kinds := {_cast_or_power(sole_user(cut.outputs[0])) for cut in cuts}) == 1 and None not in kinds:
        users = [sole_user(cut.outputs[0]) for cut in cuts]
        attributes = {name: attr.value for name, attr in users[0].attributes.items()}
        whole = nodes.insert(first, users[0].op_type, [cuts[0].inputs[0], *users[0].inputs[1:]], **attributes)
        for cut, user in zip(cuts, users, strict=True):
            cut.replace_input_with(0, whole)
            user.outputs[0].replace_all_uses_with(cut.outputs[0])
        node.graph.remove(users, safe=True)


def _cast_or_power(node: ir.Node | None) -> tuple[str, float] | None:
    if node is None or operator(node) not in ("Cast", "Pow") or node.outputs[0].is_graph_output():
        return None
    number = attribute(node, "to", constant(operand(node, 1)))
    return None if number is None or np.ndim(number) else (node.op_type, float(number))


def _sink_into_join(node: ir.Node) -> None:
    """Put a sum's largest layer right before it, so that the other term is known when that layer is refitted."""
    if operator(node) != "Add":
        return
    layers = [layer for value in node.inputs if sole_user(value) is node and (layer := producing_layer(value))]
    if layers:
        last = max(layers, key=lambda layer: layer.kernel.size)
        moved = [last.node] if last.bias_add is None else [last.node, last.bias_add]
        node.graph.remove(moved)
        node.graph.insert_before(node, moved)
