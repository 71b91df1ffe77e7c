"""A label for every position of every axis, and a union-find over the labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from compressnas.graph.runtime import Trace

type Axis = np.ndarray | None  # None is an axis that cannot change: batch, space, time.


@dataclass(frozen=True)
class Reader:
    """A reader is a place where channels are summed away, so removing one equals setting it to zero there."""

    node: str
    index: int | None  # Which input; None is a recurrent layer's own previous state.
    value: str
    axis: int


class Labels:
    """The labels of a graph number every position of every axis, and record which are tied or frozen."""

    def __init__(self, seen: Trace) -> None:
        self.seen = seen
        self.axes: dict[str, list[Axis]] = {}
        self.readers: list[Reader] = []
        self.produced: list[np.ndarray] = []  # Output axes of layers: only these are worth removing.
        self.frozen: list[tuple[np.ndarray, str]] = []
        self.context = ""  # The reason for a freeze that gives none.
        self._ties: list[tuple[np.ndarray, np.ndarray]] = []
        self._count = 0

    def fresh(self, size: int) -> np.ndarray:
        self._count += size
        return np.arange(self._count - size, self._count)

    def produce(self, size: int) -> np.ndarray:
        self.produced.append(self.fresh(size))
        return self.produced[-1]

    def of(self, value: ir.Value) -> list[Axis]:
        """A constant adapts to its users, so its axes start free."""
        if value.name not in self.axes:
            free = value.const_value is not None and value.name in self.seen.floats
            self.axes[value.name] = [self.fresh(n) if free and n > 1 else None for n in self.seen.shape(value)]
        return list(self.axes[value.name])

    def assign(self, value: ir.Value, axes: Sequence[Axis]) -> None:
        self.axes[value.name] = list(axes)

    def freeze(self, *axes: Axis, reason: str = "") -> None:
        self.frozen += [(axis, reason or self.context) for axis in axes if axis is not None]

    def tie(self, *axes: Axis) -> Axis:
        """Make equal positions one unit. Tied to a fixed axis, all are fixed."""
        present = [axis for axis in axes if axis is not None]
        if len(present) < len(axes) or not present:
            self.freeze(*present)
            return None
        self._ties += [(present[0], other) for other in present[1:]]
        return present[0]

    def read(self, node: ir.Node, index: int, axis: int) -> None:
        value = node.inputs[index]
        self.readers.append(Reader(node.name, index, value.name, axis % len(self.seen.shape(value))))

    def units(self) -> np.ndarray:
        """The unit that each label belongs to."""
        pairs = np.concatenate([np.zeros((2, 0), int), *map(np.stack, self._ties)], axis=1)
        links = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(self._count + 1,) * 2)
        return connected_components(links, directed=False)[1]
