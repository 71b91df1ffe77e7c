"""Remove units from a model: one `take` per axis of a constant, and new sizes wherever sizes are written down."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from compressnas.channels.coupling import Coupling
from compressnas.graph import nodes
from compressnas.graph.nodes import RECURRENT, attribute, constant, insert, operand, operator
from compressnas.graph.runtime import Trace

type Kept = dict[str, dict[int, np.ndarray]]  # Value -> axis -> the positions that stay; only axes that change.


def cut(model: ir.Model, coupling: Coupling, removed: np.ndarray) -> Kept:
    """Remove the given units from `model`, in place."""
    gone = np.zeros(max((units.max() for units in coupling.units.values()), default=0) + 1, bool)
    gone[removed] = True
    kept: Kept = defaultdict(dict)
    for (name, axis), units in coupling.units.items():
        if gone[units].any():
            kept[name][axis] = np.flatnonzero(~gone[units])
    for name, value in model.graph.initializers.items():
        for axis, positions in kept.get(name, {}).items():
            nodes.set_constant(value, constant(value).take(positions, axis))
    for node in list(model.graph):
        if (rewrite := _SIZES.get(operator(node))) and any(v.name in kept for v in (*nodes.reads(node), *node.outputs)):
            rewrite(node, coupling.seen, kept)
    for state, output in coupling.states.items():
        if state in kept:
            _narrow_state(model.graph, state, output, coupling.seen, kept)
    return dict(kept)


def _set_list(node: ir.Node, name: str, index: int, values: list[int], attribute_until: int) -> None:
    if nodes.opset(node.graph) <= attribute_until:
        nodes.set_attribute(node, name, values)
    else:
        nodes.set_operand(node, index, np.array(values, np.int64))


def _scale_entries(node: ir.Node, index: int, seen: Trace, kept: Kept) -> None:
    """Update an input that lists the output's sizes. A computed list is scaled, since it may hold the batch too."""
    sizes = node.inputs[index]
    shape = seen.shape(node.outputs[0])
    listed = seen.small[sizes.name]
    axes = [axis % len(shape) for axis in attribute(node, "axes", range(len(shape) - len(listed), len(shape)))]
    new = np.ones_like(listed)
    old = np.ones_like(listed)
    for axis, positions in kept.get(node.outputs[0].name, {}).items():
        if axis in axes and listed[axes.index(axis)] > 1:
            new[axes.index(axis)] = len(positions)
            old[axes.index(axis)] = shape[axis]
    if (new == old).all():
        return
    if constant(sizes) is not None:
        nodes.set_operand(node, index, listed * new // old)
    else:
        node.replace_input_with(index, _edited_sizes(node, sizes, new, old, seen))


def _edited_sizes(node: ir.Node, sizes: ir.Value, new: np.ndarray, old: np.ndarray, seen: Trace) -> ir.Value:
    maker = sizes.producer()
    if operator(maker) == "Concat":  # The usual form, which runtimes recognise: keep it where the entries are constant.
        ends = np.cumsum([seen.shape(piece)[0] for piece in maker.inputs])
        pieces = []
        for piece, up, down in zip(maker.inputs, np.split(new, ends), np.split(old, ends), strict=False):
            if (up == down).all():
                pieces.append(piece)
            elif constant(piece) is not None:
                pieces.append(constant(piece) * up // down)
            else:
                pieces.append(_edited_sizes(node, piece, up, down, seen))
        return insert(node, "Concat", pieces, axis=0)
    return insert(node, "Div", [insert(node, "Mul", [sizes, new]), old])


def _shape(node: ir.Node, seen: Trace, kept: Kept) -> None:
    """Arithmetic on sizes, such as an attention scale, must see the sizes that the weights were trained with."""
    shape = seen.shape(node.inputs[0])
    start = attribute(node, "start", 0)
    end = attribute(node, "end", len(shape))
    lost = np.zeros(len(shape), np.int64)
    for axis, positions in kept[node.inputs[0].name].items():
        lost[axis] = shape[axis] - len(positions)
    lost = lost[start:end]

    def sees_change(user: ir.Node) -> bool:
        if operator(user) == "Gather" and constant(user.inputs[1]) is not None:
            return bool(lost[constant(user.inputs[1])].any())
        if operator(user) == "Slice" and all(constant(value) is not None for value in nodes.reads(user)[1:]):
            return bool(lost[seen.slices(user)[0][1]].any())
        return bool(lost.any())

    if any(map(sees_change, node.outputs[0].consumers())):
        actual = insert(node, "Shape", node.inputs, **{name: attr.value for name, attr in node.attributes.items()})
        original = np.array(shape[start:end])
        scaled = insert(node, "Mul", [actual, np.where(lost, original, 1)])
        nodes.become(node, "Div", [scaled, nodes.add_constant(node.graph, np.where(lost, original - lost, 1), "sizes")])


def _convolution(node: ir.Node, seen: Trace, kept: Kept) -> None:
    groups = attribute(node, "group", 1)
    channels = seen.shape(node.inputs[0])[1]
    if groups > 1 and (positions := kept.get(node.inputs[0].name, {}).get(1)) is not None:
        nodes.set_attribute(node, "group", len(np.unique(positions // (channels // groups))))


def _group_norm(node: ir.Node, seen: Trace, kept: Kept) -> None:
    if (positions := kept[node.inputs[0].name].get(1)) is not None:
        groups = attribute(node, "num_groups") * len(positions) // seen.shape(node.inputs[0])[1]
        nodes.set_attribute(node, "num_groups", groups)


def _recurrent(node: ir.Node, seen: Trace, kept: Kept) -> None:
    if (positions := kept.get(node.inputs[2].name, {}).get(2)) is not None:
        nodes.set_attribute(node, "hidden_size", len(positions))


def _split(node: ir.Node, seen: Trace, kept: Kept) -> None:
    along = attribute(node, "axis", 0) % len(seen.shape(node.inputs[0]))
    if (positions := kept[node.inputs[0].name].get(along)) is not None:
        ends = np.searchsorted(positions, np.cumsum([seen.shape(value)[along] for value in node.outputs]))
        node.attributes.pop("num_outputs", None)
        _set_list(node, "split", 1, np.diff(ends, prepend=0).tolist(), attribute_until=12)


def _slice(node: ir.Node, seen: Trace, kept: Kept) -> None:
    shape = seen.shape(node.inputs[0])
    changed = kept[node.inputs[0].name]
    slices = seen.slices(node)
    moved = np.array([along % len(shape) in changed for along, _ in slices])
    if not moved.any():
        return
    for side, name in enumerate(("starts", "ends")):
        values = seen.argument(node, name, side + 1)
        for entry in np.flatnonzero(moved):
            along, bounds = slices[entry]
            values[entry] = int(np.searchsorted(changed[along % len(shape)], bounds.indices(shape[along])[side]))
        given = operand(node, side + 1)
        if given is None:
            nodes.set_attribute(node, name, values)
        elif moved.all() or constant(given) is not None:
            nodes.set_operand(node, side + 1, np.array(values, seen.small[given.name].dtype))
        else:  # The other entries may follow a dynamic axis.
            fixed = np.array(values, seen.small[given.name].dtype)
            node.replace_input_with(side + 1, insert(node, "Where", [moved, fixed, given]))


def _pad(node: ir.Node, seen: Trace, kept: Kept) -> None:
    shape = seen.shape(node.outputs[0])
    changed = kept.get(node.outputs[0].name, {})
    pads = []
    for along, before, after in seen.pads(node):
        positions = changed.get(along % len(shape))
        if positions is not None:
            before = int((positions < before).sum())
            after = int((positions >= shape[along] - after).sum())
        pads.append((along, before, after))
    if pads != seen.pads(node):
        _set_list(node, "pads", 1, [pad[side] for side in (1, 2) for pad in pads], attribute_until=10)


def _resize(node: ir.Node, seen: Trace, kept: Kept) -> None:
    if operand(node, 3) is not None:
        _scale_entries(node, 3, seen, kept)


def _narrow_state(graph: ir.Graph, state: str, output: str, seen: Trace, kept: Kept) -> None:
    """The caller's state keeps its shape: pick the live units on the way in, and pad with zeros on the way out."""
    ((axis, positions),) = kept.pop(state).items()
    entering = next(value for value in graph.inputs if value.name == state)
    uses = list(entering.uses())
    narrow = insert(graph[0], "Gather", [entering, positions], f"{state}.live", axis=axis)
    for node, index in uses:
        node.replace_input_with(index, narrow)

    slot = next(index for index, value in enumerate(graph.outputs) if value.name == output)
    inner = graph.outputs[slot]
    inner.name = nodes.fresh_name(graph, f"{output}.live")
    leaving = ir.Value(name=output, type=inner.type, shape=inner.shape)
    inner.shape = inner.type = None
    del kept[output]
    order = np.full(seen.shapes[state][axis], len(positions))
    order[positions] = np.arange(len(positions))
    last = ir.node(
        "Gather", [inner, nodes.add_constant(graph, order, f"{output}.order")], {"axis": axis}, outputs=[leaving]
    )
    last.name = nodes.fresh_name(graph, f"{output}.spread")
    graph.append(last)
    pads = [0] * (2 * axis + 1) + [1]
    old_style = nodes.opset(graph) <= 10
    padded = insert(last, "Pad", [inner], pads=pads) if old_style else insert(last, "Pad", [inner, np.array(pads)])
    last.replace_input_with(0, padded)
    graph.outputs[slot] = leaving


_SIZES: dict[str, Callable[[ir.Node, Trace, Kept], None]] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "GroupNormalization": _group_norm,
    **dict.fromkeys(RECURRENT, _recurrent),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Resize": _resize,
    "Shape": _shape,
    "Reshape": lambda node, seen, kept: _scale_entries(node, 1, seen, kept),
    "Expand": lambda node, seen, kept: _scale_entries(node, 1, seen, kept),
    "ConstantOfShape": lambda node, seen, kept: _scale_entries(node, 0, seen, kept),
}
