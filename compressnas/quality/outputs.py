"""What can be seen of a model's outputs before their meaning is known: the graph behind them, and some values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from compressnas.graph.nodes import REARRANGING, ancestors, attribute, operator

type Outputs = Mapping[str, np.ndarray]  # One sample's outputs by name, each still with its batch axis.

_PASSING = (*REARRANGING, "Cast", "ai.onnx.ml.ZipMap")
_POOLING = ("ReduceMean", "ReduceMax", "GlobalAveragePool", "GlobalMaxPool", "Slice", "Gather")
_SELECTING = ("NonMaxSuppression", "TopK", "NonZero")
MAX_ROWS = 4096  # Of each example, where a statistic needs no more.


def as_array(output: Any) -> np.ndarray:
    """A runtime gives a ZipMap as a list of dicts, and a sequence as a list of arrays."""
    if isinstance(output, np.ndarray):
        return np.atleast_1d(output)
    if output and isinstance(output[0], Mapping):
        return np.array([[scores[name] for name in sorted(scores)] for scores in output], np.float32)
    return np.concatenate([np.ravel(part) for part in output]) if output else np.zeros(0, np.float32)


def copied_name(output: str) -> str:
    """The key, among the original's outputs, of what this output gets from the inputs without any layer."""
    return f"{output}\0copied"


def final_softmax(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    if operator(node) in ("Identity", "Cast", "ai.onnx.ml.ZipMap"):
        return final_softmax(node.inputs[0])
    return node if operator(node) in ("Softmax", "LogSoftmax") else None


def softmax_axis(softmax: ir.Node) -> int:
    return attribute(softmax, "axis", 1 if softmax.graph.opset_imports[""] < 13 else -1)


def _from_linear_layer(value: ir.Value) -> bool:
    node = value.producer()
    if operator(node) in (*_PASSING, "Add"):
        return any(map(_from_linear_layer, node.inputs))
    return operator(node) in ("Gemm", "MatMul", "Conv", "GlobalAveragePool", "ReduceMean")


@dataclass(frozen=True)
class Output:
    """An output, or an inner value that recovery matches, with its values on some samples."""

    value: ir.Value
    examples: Sequence[np.ndarray]
    copied: Sequence[np.ndarray] | None = None  # What each example gets from the inputs without any layer.

    @property
    def name(self) -> str:
        return self.value.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.examples[0].shape

    @property
    def is_real(self) -> bool:
        return self.examples[0].dtype.kind == "f"

    @property
    def keeps_its_shape(self) -> bool:
        return all(example.shape == self.shape for example in self.examples)

    def _last_operator(self, passing: Sequence[str]) -> str:
        node = self.value.producer()
        while operator(node) in passing:
            node = node.inputs[0].producer()
        return operator(node)

    @property
    def is_assembled(self) -> bool:
        """Whether it is put together from parts that were computed apart."""
        return self._last_operator(_PASSING) in ("Concat", "ScatterND")

    @property
    def from_sigmoid(self) -> bool:
        return self._last_operator((*_PASSING, *_POOLING)) == "Sigmoid"

    @property
    def from_linear_layer(self) -> bool:
        return _from_linear_layer(self.value)

    @property
    def is_selection(self) -> bool:
        """Whether the graph picks its rows, so that their number or their order depends on the data."""
        return any(operator(node) in _SELECTING for node in ancestors([self.value]))

    @property
    def decision_axis(self) -> int | None:
        """The axis that the graph itself treats as classes, by a softmax that ends or follows it, or an ArgMax."""
        if (softmax := final_softmax(self.value)) is not None:
            return softmax_axis(softmax) % len(self.shape)
        for user in self.value.consumers():
            if operator(user) == "ArgMax":
                return attribute(user, "axis", 0) % len(self.shape)
            if operator(user) in ("Softmax", "LogSoftmax"):
                return softmax_axis(user) % len(self.shape)
        return None

    def rows(self, axis: int) -> np.ndarray:
        """Values from all the examples as [row, position on the axis], in float32."""
        tables = [np.moveaxis(example, axis, -1).reshape(-1, example.shape[axis]) for example in self.examples]
        alike = [table for table in tables if table.shape[1] == tables[0].shape[1]]
        return np.concatenate([table[:: len(table) // MAX_ROWS | 1] for table in alike]).astype(np.float32)

    @property
    def within_unit_range(self) -> bool:
        return self.is_real and all(
            example.min(initial=0) >= 0 and example.max(initial=0) <= 1 for example in self.examples
        )

    def sums_to_one(self, axis: int) -> bool:
        return (
            self.shape[axis] > 1 and self.within_unit_range and bool(np.allclose(self.rows(axis).sum(1), 1, atol=0.01))
        )


@dataclass(frozen=True)
class Context:
    """What detecting an output's kind may look at, besides the output."""

    outputs: Mapping[str, Output]  # Those that have no kind yet.
    feed: Mapping[str, np.ndarray]  # One sample's inputs.
    labels: Sequence[np.ndarray] = ()  # Those of the examples, if there are any, each with a batch axis.
    states: frozenset[str] = frozenset()  # The outputs that the caller feeds back.
    sample_count: int = 0  # To fit on.
    several_outputs: bool = False

    @property
    def image_size(self) -> tuple[int, ...] | None:
        """The height and width of the first input, if it is an image."""
        shape = next(iter(self.feed.values())).shape
        if len(shape) != 4:
            return None
        return shape[1:3] if shape[3] <= 4 < shape[1] else shape[2:]

    def labelled_axis(self, output: Output) -> int | None:
        """The axis along which the labels pick one of the output's scores, if they are class numbers that fit it."""
        shape = output.shape
        if not self.labels or self.labels[0].dtype.kind not in "iub" or len(shape) < 2:
            return None
        for axis in (len(shape) - 1, 1):
            pairs = list(zip(output.examples, self.labels, strict=True))
            fits = shape[axis] > 1 and all(label.size * shape[axis] == example.size for example, label in pairs)
            # Labels fit any output of a like shape, so among several they must also agree with it.
            if fits and (not self.several_outputs or _agree(pairs, axis)):
                return axis
        return None


def _agree(pairs: Sequence[tuple[np.ndarray, np.ndarray]], axis: int) -> bool:
    picks = np.concatenate([example.argmax(axis).ravel() for example, _ in pairs])
    labels = np.concatenate([label.ravel() for _, label in pairs])
    chance = sum(np.mean(picks == name) * np.mean(labels == name) for name in np.unique(picks))
    return bool(np.mean(picks == labels) > (1 + 2 * chance) / 3)
