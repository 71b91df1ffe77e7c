"""Which of a sample's arrays holds its labels, and how they are read as class numbers."""

from collections.abc import Iterable

import numpy as np

from compressnas.samples.sources import LABELS, UNNAMED, Sample

LABEL_NAMES = (LABELS, "label", "y", "targets", "target")
_EXACT_IN_FLOAT32 = 2**24


def label_name(names: Iterable[str]) -> str | None:
    """The array that holds the labels, among those that are no input: by its name, else the first without one."""
    names = list(names)
    named = (name for wanted in LABEL_NAMES for name in names if name.lower() == wanted)
    unnamed = (name for name in names if name.startswith(UNNAMED.format("")))
    return LABELS if LABELS in names else next(named, None) or next(unnamed, None)


def without_labels(sample: Sample, input_count: int) -> Sample:
    """A sample's inputs, for a model whose inputs have no names yet."""
    if LABELS not in sample and len(sample) <= input_count:
        return sample
    labels = label_name(name for name in sample if name not in map(UNNAMED.format, range(input_count)))
    return {name: array for name, array in sample.items() if name != labels}


class LabelCoding:
    """Learns from every sample's labels whether they are one-hot or whole numbers, and then reads them so."""

    def __init__(self) -> None:
        self._one_hot_axes = [-1, 0]
        self._whole = True
        self._bounds: list[float] = []
        self._width = 0

    def add(self, labels: np.ndarray) -> None:
        self._one_hot_axes = [axis for axis in self._one_hot_axes if _is_one_hot(labels, axis)]
        if self._one_hot_axes:
            self._width = max(self._width, labels.shape[self._one_hot_axes[0]])
        if labels.dtype.kind == "f" and self._whole:
            self._whole = bool(((labels == labels.round()) & (np.abs(labels) <= np.float32(_EXACT_IN_FLOAT32))).all())
        if labels.size and self._whole:
            bounds = [*self._bounds, labels.min().item(), labels.max().item()]
            self._bounds = [min(bounds), max(bounds)]

    @property
    def range(self) -> tuple[int, int] | None:
        """The least and the greatest class number, if the labels are class numbers."""
        if self._one_hot_axes:
            return 0, self._width - 1
        return (int(self._bounds[0]), int(self._bounds[1])) if self._whole and self._bounds else None

    def classes(self, labels: np.ndarray) -> np.ndarray:
        """One sample's labels as class numbers where they are such, else as they are."""
        if self._one_hot_axes:
            return np.asarray(labels.argmax(self._one_hot_axes[0]))
        return labels.astype(np.int64) if self._whole and labels.dtype.kind in "fb" else labels


def _is_one_hot(labels: np.ndarray, axis: int) -> bool:
    if not labels.ndim or labels.shape[axis] < 2:
        return False
    return bool((np.count_nonzero(labels, axis) == 1).all() and (labels.sum(axis) == 1).all())
