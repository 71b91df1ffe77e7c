"""What a caller sees of a model: its inputs, their batch axes, and the states that it hands back."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir

from compressnas.errors import InputError
from compressnas.graph import nodes
from compressnas.graph.nodes import REARRANGING, RECURRENT, attribute, operator
from compressnas.graph.runtime import Feed

type Shapes = Mapping[str, Sequence[int]]

MAX_ELEMENTS = 2**28
CARRYING = (*REARRANGING, "Slice", "Split", "Gather", "Concat")
_AXIS_KEEPING = ("Identity", "Cast", "Slice", "Split", "MatMul", "Add", "Mul", "Relu", "Tanh")
_STATE_NAME = re.compile(r"state|hidden|cache|memory|^(in_|out_|new_|next_)?[hc][\d_n]*(in|out)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    """An input is the name, element type and sizes of one tensor that a caller gives the model."""

    name: str
    dtype: np.dtype
    dims: tuple[int | None, ...]  # None is a dynamic size.
    batch_axis: int | None
    usual: int | None = None  # What a scalar is taken to be where there are no samples.

    def describe(self) -> str:
        return f"'{self.name}' {self.dtype.name}[{', '.join(str(size or '?') for size in self.dims)}]"


@dataclass(frozen=True)
class Interface:
    """An interface lists a model's inputs and outputs, and which outputs are fed back as states."""

    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    states: dict[str, str]  # State input -> the output that the caller feeds back into it.

    @property
    def fixed_batch(self) -> int | None:
        """The batch size that the model insists on, if any."""
        batched = [spec.dims[spec.batch_axis] for spec in self.inputs if spec.batch_axis is not None]
        return next((size for size in batched if size), None) if batched else 1

    def example(self, shapes: Shapes, base: Feed | None = None, batch: int | None = None) -> Feed:
        """A feed to time: `base` with the named shapes, or made-up data where there are no samples."""
        first = self.inputs[0].name
        shapes = {name or first: tuple(shape) for name, shape in shapes.items()}
        if unknown := set(shapes) - {spec.name for spec in self.inputs}:
            raise InputError(f"--shape names '{unknown.pop()}', but the inputs are {self.describe()}.")
        feed = {}
        for spec in self.inputs:
            shape = shapes.get(spec.name) or (base[spec.name].shape if base else _usual_shape(spec))
            if batch and spec.batch_axis is not None and len(shape) == len(spec.dims):
                if spec.dims[spec.batch_axis] not in (None, batch):
                    raise InputError(f"--batch {batch} does not fit the input {spec.describe()}; export it dynamic.")
                shape = (*shape[: spec.batch_axis], batch, *shape[spec.batch_axis + 1 :])
            if prod(shape) > MAX_ELEMENTS:
                raise InputError(f"The input '{spec.name}' of {list(shape)} is over the limit of 2^28 elements.")
            if len(shape) != len(spec.dims) or any(d not in (None, s) for d, s in zip(spec.dims, shape, strict=True)):
                raise InputError(f"--shape {list(shape)} does not fit the input {spec.describe()}.")
            feed[spec.name] = np.resize(base[spec.name], shape) if base else _filler(spec, shape)
        return feed

    def describe(self) -> str:
        return ", ".join(spec.describe() for spec in self.inputs)


def _usual_shape(spec: Input) -> tuple[int, ...]:
    extent = 224 if len(spec.dims) == 4 else 64
    return tuple(size or (1 if axis == spec.batch_axis else extent) for axis, size in enumerate(spec.dims))


def _filler(spec: Input, shape: tuple[int, ...]) -> np.ndarray:
    if spec.dtype.kind != "f":
        usual = 1 if spec.usual is None else spec.usual  # 1 is valid as a token, a mask and a length.
        return np.full(shape, usual, spec.dtype)
    return np.asarray(np.random.default_rng(0).normal(size=shape), spec.dtype)


def _singled_out(value: ir.Value) -> int | None:
    """The number that the graph compares an integer scalar with, such as the usual sampling rate."""
    if not value.dtype.is_integer() or any(size != 1 for size in nodes.dims(value)):
        return None
    others = (other for node in value.consumers() if operator(node) == "Equal" for other in node.inputs)
    tensors = (ir.convenience.get_const_tensor(other) for other in others)
    return next((tensor.numpy().item() for tensor in tensors if tensor is not None and tensor.size == 1), None)


def _recurrent_slot(value: ir.Value, *, forward: bool) -> tuple[str, int] | None:
    """Which state of which recurrent layer an input becomes, or an output was."""
    if forward:
        for node, index in value.uses():
            if operator(node) in RECURRENT and index in (5, 6):
                return node.name, index - 5
            if operator(node) in CARRYING and index == 0:
                slots = (_recurrent_slot(output, forward=True) for output in node.outputs)
                if slot := next(filter(None, slots), None):
                    return slot
        return None
    node = value.producer()
    if operator(node) == "If":
        slots = (_recurrent_slot(branch.outputs[value.index()], forward=False) for branch in nodes.subgraphs(node))
        return next(filter(None, slots), None)
    if operator(node) in RECURRENT:
        return (node.name, value.index() - 1) if value.index() else None
    return _recurrent_slot(node.inputs[0], forward=False) if operator(node) in CARRYING else None


def _state_pairs(inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> dict[str, str]:
    def returns(state: ir.Value, output: ir.Value) -> bool:
        ours = nodes.dims(state)
        theirs = nodes.dims(output)
        if len(ours) != len(theirs) or any(a and b and a != b for a, b in zip(ours, theirs, strict=True)):
            return False
        entering = _recurrent_slot(state, forward=True)
        leaving = _recurrent_slot(output, forward=False)
        if entering and leaving:
            return entering[1] == leaving[1] and _same_layers(state, leaving[0])
        return bool(_STATE_NAME.search(state.name) and _STATE_NAME.search(output.name))

    pairs: dict[str, str] = {}
    for state in inputs:
        match = next((out for out in outputs if out.name not in pairs.values() and returns(state, out)), None)
        if match is not None:
            pairs[state.name] = match.name
    return pairs if len(pairs) < min(len(inputs), len(outputs)) else {}


def _same_layers(state: ir.Value, layer: str) -> bool:
    return any(
        node.name == layer or (operator(node) in CARRYING and any(_same_layers(out, layer) for out in node.outputs))
        for node in state.consumers()
    )


def _enters_recurrence(value: ir.Value) -> bool:
    """Whether a value reaches a recurrent layer, as its input or its state, with the leading axes as they were."""
    reached = {value}
    pending = deque([value])
    while pending:
        for node, index in pending.popleft().uses():
            if operator(node) in RECURRENT and index in (0, 5, 6):
                return not attribute(node, "layout")
            if operator(node) in _AXIS_KEEPING or (operator(node) == "Gather" and index == 1):
                pending += [output for output in node.outputs if output not in reached]
                reached.update(node.outputs)
    return False


def _batch_axis(value: ir.Value, is_state: bool) -> int | None:
    dims = nodes.dims(value)
    if not dims:
        return None
    named = [axis for axis, size in enumerate(value.shape) if re.match(r"batch|[NB]$", str(size), re.IGNORECASE)]
    if named:
        return named[0]
    if len(dims) > 1 and (_enters_recurrence(value) or (len(dims) == 3 and is_state)):
        return 1  # Recurrent layers put time, or layers, first.
    return 0


def interface(model: ir.Model) -> Interface:
    values = [value for value in model.graph.inputs if value.const_value is None]
    for value in values:
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise InputError(f"The input '{value.name}' is not a tensor of known rank; export the model with shapes.")
    if not values:
        raise InputError("The model has no inputs; export it again with example inputs.")
    states = _state_pairs(values, list(model.graph.outputs))
    inputs = tuple(
        Input(v.name, v.dtype.numpy(), nodes.dims(v), _batch_axis(v, v.name in states), _singled_out(v)) for v in values
    )
    return Interface(inputs, tuple(value.name for value in model.graph.outputs), states)
