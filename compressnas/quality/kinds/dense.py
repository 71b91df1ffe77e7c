"""An answer for every pixel: masks, heat maps, depths, or another image."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from compressnas.quality.bounds import side_by_side
from compressnas.quality.decisions import Presences
from compressnas.quality.heads import Head
from compressnas.quality.kinds.base import Comparison, OutputKind, Tally, TaskMetric
from compressnas.quality.kinds.classes import DECISIVE, FlagsTally
from compressnas.quality.kinds.regression import LARGEST_LOGIT, Regression, as_table
from compressnas.quality.outputs import Context, Output, Outputs
from compressnas.quality.scores import Scores, flags_head

MASK_NAME = re.compile(r"logit|class|mask|seg", re.IGNORECASE)
MAX_MASK_CLASSES = 4096
IOU = "foreground IoU"


def _channel_axis(output: Output, context: Context) -> int | None:
    """None for a map without channels."""
    shape = output.shape
    if len(shape) < 4:
        return None
    channels_last = shape[1:3] == context.image_size != shape[2:] or shape[-1] < min(shape[1:-1]) == max(shape[1:-1])
    return len(shape) - 1 if channels_last else 1


def _is_map(output: Output, context: Context) -> bool:
    if len(output.shape) == 3:
        return output.shape[1:] == context.image_size
    return len(output.shape) > 3 and sum(size > 1 for size in output.shape[1:]) > 1


def _is_two_valued(output: Output) -> bool:
    """Probabilities of a mask lie near 0 or 1, where an image's values fill the range."""
    return output.within_unit_range and np.mean(np.abs(output.rows(-1) - 0.5) > DECISIVE - 0.5) > 0.7


def _may_be_class_logits(output: Output, axis: int) -> bool:
    rows = output.rows(axis)
    if rows.shape[1] < 2 or np.abs(rows).max() > LARGEST_LOGIT or not output.from_linear_layer and rows.min() >= 0:
        return False
    return bool(np.median(softmax(rows, 1).max(1)) > DECISIVE and np.bincount(rows.argmax(1)).max() > len(rows) / 2)


class _MaskTally(Tally):
    """Compares the class of each pixel and, where the scores may be quantities instead, their values too."""

    def __init__(self, kind: Dense) -> None:
        self._kind = kind
        self._presences = Presences()
        self._values = None if kind.values is None else kind.values.tally()
        self._divergences: list[float] = []

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        kind = self._kind
        self._presences.add_choices(kind.mask(ours), kind.mask(theirs))
        if self._values:
            self._values.add(ours, theirs)
        elif kind.scores:
            self._divergences.append(kind.scores.divergence(ours[kind.outputs[0]], theirs[kind.outputs[0]]))

    def result(self, held_out: np.ndarray) -> Comparison:
        masks = self._presences.result(held_out, has_background=True)
        if self._values:
            values = self._values.result(held_out)
            return values if masks.lacking else replace(masks, errors=side_by_side(masks.errors, values.errors))
        return (
            replace(masks, divergence=float(np.array(self._divergences)[held_out].mean()))
            if self._divergences
            else masks
        )


@dataclass(frozen=True)
class Dense(OutputKind):
    """A map. A mask is judged class by class, so that a small object counts; other maps by their variance."""

    name = "dense"
    outputs: tuple[str, ...]
    pixels: int
    channel_axis: int | None = None
    scores: Scores | None = None  # Set where classes compete for each pixel.
    threshold: float | None = None  # Set where each channel is a mask of its own.
    values: Regression | None = None  # Set unless the map is surely a mask of competing classes.

    @classmethod
    def detect(cls, output: Output, context: Context, stated: bool = False) -> Self | None:
        if not (_is_map(output, context) or stated and len(output.shape) > 1) or output.examples[0].dtype.kind in "OUS":
            return None
        axis = output.decision_axis if output.is_real else None
        is_mask = axis is not None
        axis = _channel_axis(output, context) if axis is None else axis
        channels = 1 if axis is None else output.shape[axis]
        found = cls((output.name,), output.examples[0].size // channels, axis)
        if not output.is_real:
            whole = output.rows(-1)
            is_picture = output.examples[0].dtype == np.uint8 and len(np.unique(whole)) > 64
            if not is_picture and 0 <= whole.min() <= whole.max() < MAX_MASK_CLASSES:
                return found
        values = Regression.along(output, axis)
        named = MASK_NAME.search(output.name) and output.is_real and not output.within_unit_range
        if axis is not None and channels > 1 and output.is_real:
            scores = Scores.of(output, axis, context.sample_count)
            if is_mask or scores.probabilities or context.labelled_axis(output) == axis:
                return replace(found, scores=scores)
            if output.copied is None and _may_be_class_logits(output, axis):
                return replace(found, scores=scores, values=values)
        if output.copied is None and _is_two_valued(output):
            return replace(found, threshold=0.5, values=values)
        return replace(found, threshold=0.0 if named and channels == 1 else None, values=values)

    def tally(self) -> Tally:
        if self.values is None or self.scores:
            return _MaskTally(self)
        if self.threshold is None:
            return self.values.tally()
        return FlagsTally(self.outputs[0], self.channel_axis, self.threshold, self.values.parts)

    def head(self, matched: Output) -> Head:
        if self.values is None and self.scores:
            return self.scores.head(matched, self.name)
        if self.threshold:
            return flags_head(matched, self.name)
        return replace((self.values or Regression.along(matched, self.channel_axis)).head(matched), kind=self.name)

    @property
    def is_mask(self) -> bool:
        return self.values is None or self.scores is not None or self.threshold is not None

    def mask(self, outputs: Outputs) -> np.ndarray:
        """Each pixel's class. Where each channel is a mask of its own, 0 is none of them."""
        array = outputs[self.outputs[0]]
        if self.scores:
            return self.scores.choices(array).ravel()
        if self.threshold is None:
            return array.ravel().astype(np.int64)
        table = as_table(array, self.channel_axis)
        return np.where(table.max(1) > self.threshold, table.argmax(1) + 1, 0)

    def metric(self, label: np.ndarray) -> TaskMetric | None:
        if self.is_mask:
            return TaskMetric(IOU) if label.dtype.kind in "iub" and label.size == self.pixels else None
        return self.values.metric(label) if self.values else None

    def against_label(self, outputs: Outputs, label: np.ndarray) -> tuple[float, float]:
        if self.values and not self.is_mask:
            return self.values.against_label(outputs, label)
        mask, truth = self.mask(outputs), label.ravel()
        if mask.size != truth.size:
            return float(np.sum(truth > 0)), float(np.sum(truth > 0))
        mask, truth = mask[truth >= 0], truth[truth >= 0]  # A negative label marks a pixel that does not count.
        return float(np.sum(mask != truth)), float(np.sum((mask > 0) | (truth > 0)))

    @property
    def class_count(self) -> float:
        return np.inf if self.is_mask else 0

    def classes_in(self, outputs: Outputs) -> set[object]:
        return set(np.unique(self.mask(outputs)).tolist())
