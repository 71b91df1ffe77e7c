"""How each operator creates, rearranges, ties or freezes labels. A rule returns its first output's axes."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import onnx_ir as ir

from compressnas.channels.labels import Axis, Labels, Reader
from compressnas.graph.nodes import RECURRENT, attribute, constant, operand, reads

type Rule = Callable[[Labels, ir.Node], Sequence[Axis]]
RULES: dict[str, Rule] = {}

MIN_WHOLE_GROUPS = 4  # With fewer groups or heads than this, dropping one is too coarse a step.


class Unsupported(Exception):
    """This use of an operator has no rule."""


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def _broadcast(labels: Labels, operands: Sequence[tuple[Sequence[Axis], Sequence[int]]]) -> list[Axis]:
    rank = max(len(shape) for _, shape in operands)
    return [
        labels.tie(*(axes[back] for axes, shape in operands if len(shape) >= -back and shape[back] != 1))
        for back in range(-rank, 0)
    ]


@rule(
    "Abs", "Cast", "CastLike", "Ceil", "Celu", "Clip", "Cos", "Dropout", "Elu", "Erf", "Exp", "Floor", "Gelu",
    "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Log", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round",
    "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Swish", "Tanh", "ThresholdedRelu",
)  # fmt: skip
def _unary(labels: Labels, node: ir.Node) -> list[Axis]:
    return labels.of(node.inputs[0])


@rule(
    "Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mul",
    "Or", "Pow", "PRelu", "Sub", "Sum", "Where",
)  # fmt: skip
def _elementwise(labels: Labels, node: ir.Node) -> list[Axis]:
    return _broadcast(labels, [(labels.of(value), labels.seen.shape(value)) for value in node.inputs])


@rule(
    "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool", "MaxPool", "BatchNormalization",
    "InstanceNormalization",
)  # fmt: skip
def _per_channel(labels: Labels, node: ir.Node) -> list[Axis]:
    if any(value.uses() for value in node.outputs[1:]):
        raise Unsupported
    batch, channels, *space = labels.of(node.inputs[0])
    labels.freeze(*space)
    return [batch, labels.tie(channels, *(labels.of(value)[0] for value in node.inputs[1:])), *[None] * len(space)]


@rule("Conv", "ConvTranspose")
def _convolution(labels: Labels, node: ir.Node) -> list[Axis]:
    batch, channels, *space = labels.of(node.inputs[0])
    first, second, *taps = labels.of(node.inputs[1])
    labels.freeze(*space, *taps)
    groups = attribute(node, "group", 1)
    ins, outs = (labels.seen.shape(value)[1] // groups for value in (node.inputs[0], node.outputs[0]))
    if groups >= MIN_WHOLE_GROUPS or (groups > 1 and ins == 1):
        whole = labels.fresh(groups)
        inputs = np.repeat(whole, ins)
        outputs = np.repeat(whole, outs)
        labels.produced.append(outputs)
        labels.freeze(second)
    else:
        inner_in = labels.fresh(ins)
        inner_out = labels.fresh(outs)
        inputs = np.tile(inner_in, groups)
        outputs = np.tile(inner_out, groups)
        labels.produced.append(outputs)
        labels.tie(second, inner_in if node.op_type == "Conv" else inner_out)
        labels.read(node, 0, 1)
    labels.tie(channels, inputs)
    labels.tie(first, outputs if node.op_type == "Conv" else inputs)
    if (bias := operand(node, 2)) is not None:
        labels.tie(labels.of(bias)[0], outputs)
    return [batch, outputs, *[None] * len(space)]


@rule("MatMul", "Gemm")
def _product(labels: Labels, node: ir.Node) -> list[Axis]:
    (left, left_shape), (right, right_shape) = ((labels.of(v), labels.seen.shape(v)) for v in node.inputs[:2])
    if len(left) < 2 or len(right) < 2:
        raise Unsupported
    rows, inner = (-1, -2) if attribute(node, "transA") else (-2, -1)
    shared, columns = (-1, -2) if attribute(node, "transB") else (-2, -1)
    labels.tie(left[inner], right[shared])
    if constant(node.inputs[0]) is None:
        labels.read(node, 0, inner)
        made = right[columns] if constant(node.inputs[1]) is not None else None
    else:
        labels.read(node, 1, shared)
        made = left[rows]
    if made is not None:
        labels.produced.append(made)
    axes = [*_broadcast(labels, [(left[:-2], left_shape[:-2]), (right[:-2], right_shape[:-2])]), left[rows]]
    axes.append(right[columns])
    if (bias := operand(node, 2)) is None:
        return axes
    return _broadcast(labels, [(axes, labels.seen.shape(node.outputs[0])), (labels.of(bias), labels.seen.shape(bias))])


@rule(*RECURRENT)
def _recurrent(labels: Labels, node: ir.Node) -> list[Axis]:
    if attribute(node, "layout"):
        raise Unsupported
    _, stacked, size = labels.seen.shape(node.inputs[2])
    hidden = labels.produce(size)  # Both directions share one width, so they share labels.
    gates = np.tile(hidden, stacked // size)
    last_axes = {0: labels.of(node.inputs[1])[2], 2: hidden, 3: np.tile(gates, 2), 5: hidden, 6: hidden}
    last_axes[7] = np.tile(hidden, 3)
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        *leading, last = labels.of(value)
        if index in (1, 2):
            labels.tie(leading.pop(), gates)
        labels.freeze(*leading)
        if index in last_axes:
            labels.tie(last, last_axes[index])
    for state in node.outputs[1:]:
        labels.assign(state, [None, None, hidden])
    labels.read(node, 0, 2)
    labels.readers.append(Reader(node.name, None, node.inputs[2].name, 2))
    return [None, None, None, hidden]


@rule("Attention")
def _attention(labels: Labels, node: ir.Node) -> list[Axis]:
    shapes = [labels.seen.shape(value) for value in node.inputs[:3]]
    if len(given := [v for v in node.inputs if v is not None]) > 3 or len(node.outputs) > 1:
        raise Unsupported
    if any(len(shape) != 4 or shape[1] != shapes[0][1] for shape in shapes):
        raise Unsupported
    axes = [labels.of(value) for value in given]
    labels.freeze(*(tensor[axis] for tensor in axes for axis in (0, 2, 3)))
    return [None, labels.tie(*(tensor[1] for tensor in axes)), None, None]


@rule("Transpose")
def _transpose(labels: Labels, node: ir.Node) -> list[Axis]:
    axes = labels.of(node.inputs[0])
    return [axes[axis] for axis in attribute(node, "perm", range(len(axes))[::-1])]


def _strides(shape: Sequence[int]) -> list[int]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(labels: Labels, node: ir.Node) -> list[Axis]:
    """Each labelled axis moves to one output axis that overlaps it in the flat index.

    A merge repeats its labels. A split picks one factor, such as the heads, and ties along the others.
    """
    before = labels.seen.shape(node.inputs[0])
    after = labels.seen.shape(node.outputs[0])
    result: list[Axis] = [None] * len(after)
    for axis, size, stride in zip(labels.of(node.inputs[0]), before, _strides(before), strict=True):
        if axis is None:
            continue
        overlaps = []
        for position, (length, step) in enumerate(zip(after, _strides(after), strict=True)):
            low = max(stride, step)
            high = min(stride * size, step * length)
            aligned = low and not (low % stride or low % step or high % low or stride * size % high)
            if aligned and high > low and not step * length % high and result[position] is None:
                overlaps.append((position, step, low, high // low))
        if not overlaps:
            labels.freeze(axis)
            continue
        wide = [overlap for overlap in overlaps if overlap[3] >= MIN_WHOLE_GROUPS]
        position, step, low, count = (wide or overlaps)[0]
        carried = labels.fresh(count)
        labels.tie(axis, carried[np.arange(size) * stride // low % count])
        result[position] = carried[np.arange(after[position]) * step // low % count]
    return result


@rule("Concat")
def _concat(labels: Labels, node: ir.Node) -> list[Axis]:
    parts = [labels.of(value) for value in node.inputs]
    along = attribute(node, "axis") % len(parts[0])
    joined = []
    for value, axes in zip(node.inputs, parts, strict=True):
        piece = axes[along]
        if piece is None:
            labels.freeze(piece := labels.fresh(labels.seen.shape(value)[along]))
        joined.append(piece)
    fixed = all(axes[along] is None for axes in parts)
    return [
        labels.tie(*column) if axis != along else None if fixed else np.concatenate(joined)
        for axis, column in enumerate(zip(*parts, strict=True))
    ]


@rule("Split")
def _split(labels: Labels, node: ir.Node) -> list[Axis]:
    axes = labels.of(node.inputs[0])
    along = attribute(node, "axis", 0)
    start = 0
    whole = axes[along]
    for value in node.outputs:
        size = labels.seen.shape(value)[along]
        axes[along] = None if whole is None else whole[start : start + size]
        labels.assign(value, axes)
        start += size
    return labels.of(node.outputs[0])


@rule("Slice")
def _slice(labels: Labels, node: ir.Node) -> list[Axis]:
    axes = labels.of(node.inputs[0])
    for along, bounds in labels.seen.slices(node):
        whole = axes[along]
        if whole is None or bounds.step != 1:
            labels.freeze(whole)
            axes[along] = None
        else:
            axes[along] = whole[bounds]
    return axes


@rule("Pad")
def _pad(labels: Labels, node: ir.Node) -> list[Axis]:
    axes = labels.of(node.inputs[0])
    for along, before, after in labels.seen.pads(node):
        whole = axes[along]
        if whole is None or not (before or after):
            continue
        if min(before, after) < 0 or attribute(node, "mode", "constant") != "constant":
            labels.freeze(whole)
            axes[along] = None
        else:
            axes[along] = np.concatenate([labels.fresh(before), whole, labels.fresh(after)])
    return axes


@rule("Gather")
def _gather(labels: Labels, node: ir.Node) -> list[Axis]:
    axes = labels.of(node.inputs[0])
    picks = labels.of(node.inputs[1])
    along = attribute(node, "axis", 0) % len(axes)
    labels.freeze(axes[along], *picks)
    if constant(node.inputs[0]) is not None and along == 0 and axes[-1] is not None:
        labels.produced.append(axes[-1])  # An embedding.
    return [*axes[:along], *[None] * len(picks), *axes[along + 1 :]]


@rule(
    "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum",
    "ReduceSumSquare",
)  # fmt: skip
def _reduce(labels: Labels, node: ir.Node) -> list[Axis]:
    axes = labels.of(node.inputs[0])
    everything = () if attribute(node, "noop_with_empty_axes") else range(len(axes))
    reduced = {axis % len(axes) for axis in labels.seen.argument(node, "axes", 1) or everything}
    labels.freeze(*(axes[axis] for axis in reduced), reason=f"{node.op_type} '{node.name}' reduces across them")
    keep = attribute(node, "keepdims", 1)
    return [
        None if axis in reduced else positions for axis, positions in enumerate(axes) if keep or axis not in reduced
    ]


@rule("Softmax", "LogSoftmax", "LpNormalization", "LayerNormalization", "RMSNormalization")
def _normalise(labels: Labels, node: ir.Node) -> list[Axis]:
    axes = labels.of(node.inputs[0])
    flattening = node.op_type.endswith("Softmax") and node.graph.opset_imports[""] < 13
    start = attribute(node, "axis", 1 if flattening else -1) % len(axes)
    across = range(start, len(axes) if flattening or len(node.inputs) > 1 else start + 1)
    parameters = [axis for value in reads(node)[1:] for axis in labels.of(value)]
    labels.freeze(
        *(axes[i] for i in across), *parameters, reason=f"{node.op_type} '{node.name}' normalises across them"
    )
    return [None if axis in across else positions for axis, positions in enumerate(axes)]


@rule("GroupNormalization")
def _group_norm(labels: Labels, node: ir.Node) -> list[Axis]:
    batch, channels, *space = labels.of(node.inputs[0])
    labels.freeze(*space)
    whole = labels.fresh(attribute(node, "num_groups"))
    for axis in (channels, *(labels.of(value)[0] for value in node.inputs[1:])):
        labels.tie(axis, whole if axis is None else np.repeat(whole, len(axis) // len(whole)))
    return [batch, channels, *[None] * len(space)]


@rule("Resize", "Upsample")
def _resize(labels: Labels, node: ir.Node) -> list[Axis]:
    axes = labels.of(node.inputs[0])
    before = labels.seen.shape(node.inputs[0])
    after = labels.seen.shape(node.outputs[0])
    labels.freeze(*(positions for positions, old, new in zip(axes, before, after, strict=True) if old != new))
    return [positions if old == new else None for positions, old, new in zip(axes, before, after, strict=True)]


@rule("DepthToSpace")
def _depth_to_space(labels: Labels, node: ir.Node) -> list[Axis]:
    batch, channels, *space = labels.of(node.inputs[0])
    labels.freeze(*space)
    kept = labels.fresh(labels.seen.shape(node.outputs[0])[1])
    spread = np.repeat if attribute(node, "mode") == "CRD" else np.tile
    labels.tie(channels, spread(kept, attribute(node, "blocksize") ** 2))
    return [batch, kept, None, None]


@rule("Expand", "ConstantOfShape")
def _fill(labels: Labels, node: ir.Node) -> list[Axis]:
    shape = labels.seen.shape(node.outputs[0])
    free = [labels.fresh(size) if size > 1 else None for size in shape]
    if node.op_type == "ConstantOfShape":
        return free
    return _broadcast(labels, [(free, shape), (labels.of(node.inputs[0]), labels.seen.shape(node.inputs[0]))])


@rule("Shape")
def _shape(labels: Labels, node: ir.Node) -> list[Axis]:
    return [None]  # Slicing makes it go on reporting the original sizes.
