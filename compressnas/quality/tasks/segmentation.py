"""Holds a map against masks, which may be larger than it and may have pixels that do not count."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from compressnas.errors import InputError
from compressnas.quality.kinds.dense import IOU, Dense
from compressnas.quality.outputs import Outputs
from compressnas.quality.scores import Scores
from compressnas.quality.tasks.base import AdditiveTask, Example, Task, check_class_order, check_score
from compressnas.samples.annotations.masks import IGNORED, Mask

LEAST_IOU = 10


def _sides(kind: Dense, outputs: Outputs) -> list[int]:
    shape = outputs[kind.outputs[0]].shape
    return [size for axis, size in enumerate(shape) if axis and axis != kind.channel_axis]


def _at_map_size(kind: Dense, outputs: Outputs, label: Mask) -> np.ndarray:
    """The label under the centre of each of the map's pixels."""
    sides = zip(_sides(kind, outputs), label.classes.shape, strict=True)
    return label.classes[np.ix_(*(((np.arange(ours) + 0.5) * theirs / ours).astype(int) for ours, theirs in sides))]


def _located(found: np.ndarray, truth: np.ndarray) -> list[tuple[int, int]]:
    """Each labelled class whose area is mostly that of one class in the map, with that class."""
    found, truth = found[truth != IGNORED], truth[truth != IGNORED]
    pairs = []
    for name in np.unique(truth[truth > 0]):
        under = found[truth == name]
        got = np.bincount(under.clip(min=0)).argmax()
        if got and 3 * np.sum(under == got) > len(under) + np.sum(found == got):  # An IoU above a half.
            pairs.append((int(name), int(got)))
    return pairs


def segmentation_task(kind: Dense, examples: Sequence[Example]) -> Task | None:
    name, first = kind.outputs[0], examples[0][0]
    if len(_sides(kind, first)) != 2:
        return None
    channels = 1 if kind.channel_axis is None else first[name].shape[kind.channel_axis]
    if not kind.is_mask:  # Its values did not show that it is one, but the labels say so.
        lowest, highest = (find([find(outputs[name]) for outputs, _ in examples]) for find in (np.min, np.max))
        scores = Scores(kind.channel_axis, False, 1, 0) if kind.channel_axis and channels > 1 else None
        kind = replace(kind, scores=scores, threshold=None if scores else 0.5 if lowest >= 0 and highest <= 1 else 0)
    last = channels - 1 if kind.scores else np.inf if kind.threshold is None else channels
    if (greatest := max(label.classes.max() for _, label in examples)) > last:
        raise InputError(
            f"The masks have the value {greatest}, but the classes of '{name}' go from 0 to {last}; "
            "save each pixel's class number, or 255 where it does not count."
        )

    def against_label(outputs: Outputs, label: Mask) -> tuple[float, float]:
        return kind.against_label(outputs, _at_map_size(kind, outputs, label))

    maps = ((kind.mask(outputs), _at_map_size(kind, outputs, label).ravel()) for outputs, label in examples)
    check_class_order([pair for found, truth in maps for pair in _located(found, truth)])
    task = AdditiveTask(IOU, kind.outputs, against_label)
    check_score(task, examples, LEAST_IOU, "the meaning of the masks' values")
    return task
