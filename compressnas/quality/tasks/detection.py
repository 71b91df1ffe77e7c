"""Holds a detector against labelled boxes, once it is known how its coordinates and class numbers are meant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from compressnas.errors import InputError
from compressnas.quality.kinds.box_layouts import CONFIDENT, Layout
from compressnas.quality.kinds.boxes import Boxes, Detections, Limits, detect, overlaps
from compressnas.quality.outputs import Outputs
from compressnas.quality.tasks.average_precision import NAME, OVERLAPS, Matches, PrecisionScore, matches
from compressnas.quality.tasks.base import Example, Scored, Task, check_class_order, check_score
from compressnas.samples.annotations.boxes import LabelledBoxes

# Precision is taken down to the faintest boxes, as detectors' makers report it.
EXHAUSTIVE = Limits(confidence=0.001, runner_up=0, candidates=3000, overlap=0.65, detections=100)
LEAST_MAP = 2


@dataclass(frozen=True)
class Coordinates:
    """How a detector's four numbers are meant."""

    in_shares: bool = False  # Of the input, and not in its pixels.
    y_first: bool = False

    def on_picture(self, found: Detections, truth: LabelledBoxes) -> Detections:
        """The boxes in the input's pixels, cut off where the picture ends."""
        placed = truth.placement
        points = np.nan_to_num(found.corners).reshape(-1, 2, 2)[..., :: -1 if self.y_first else 1]
        points = points * placed.input_size if self.in_shares else points
        first, last = np.maximum(placed.corner, 0), np.minimum(np.add(placed.corner, placed.size), placed.input_size)
        return replace(found, corners=points.clip(first, last).reshape(-1, 4))


@dataclass(frozen=True)
class Detection(Task):
    """A detector's mean average precision."""

    name = NAME
    kind: Boxes
    coordinates: Coordinates
    numbers: Mapping[int, int]  # The model's class for each of the labels' that it has.

    def measure(self, outputs: Outputs, label: LabelledBoxes) -> Matches:
        known = np.isin(label.classes, list(self.numbers))
        classes = np.array([self.numbers[name] for name in label.classes[known]], np.int64)
        truth = replace(label, corners=label.corners[known], classes=classes, crowd=label.crowd[known])
        return matches(self.coordinates.on_picture(detect(self.kind.layout, outputs, EXHAUSTIVE), label), truth)

    def scored(self, ours: Sequence[Any], theirs: Sequence[Any], groups: np.ndarray) -> Scored:
        return PrecisionScore(self.kind.outputs, ours, theirs, groups)


def _located(found: Detections, truth: LabelledBoxes) -> list[tuple[int, int]]:
    """For each labelled box that a confident detection lies on, its class and that of the best such detection."""
    on = (overlaps(found.corners, truth.corners) >= OVERLAPS[0]) & (found.confidences[:, None] >= CONFIDENT)
    boxes = np.flatnonzero(on.any(0) & ~truth.crowd)
    return [(int(truth.classes[box]), int(found.classes[on[:, box].argmax()])) for box in boxes]


def _numberings(label: LabelledBoxes, layout: Layout, count: int | None) -> dict[str, dict[int, int]]:
    """The ways in which the labels' class numbers may stand for the model's, the likeliest first."""
    categories = label.categories
    ways = {
        "": {name: name for name in categories},
        "less one": {name: name - 1 for name in categories},
    }
    if label.by_name:  # The model's names may count a background, which its detections do not.
        return ways if layout.background == 0 else {"": ways[""]}
    ranked = {"in rising order": {name: place for place, name in enumerate(categories)}}
    sparse = len(categories) == count or (count is None and max(categories) > len(categories))
    return ranked | ways if sparse else ways | ranked


def detection_task(kind: Boxes, examples: Sequence[Example], notes: list[str]) -> Task:
    """Of the usual conventions, that in which the original agrees most with the labels is taken."""
    layout = kind.layout
    if layout.by_row:
        raise InputError(
            f"The boxes in '{kind.outputs[0]}' are offsets from anchors that the model does not hold, so they cannot "
            "be held against labels; export it with its decoding, or pass metric= in Python."
        )
    found = [(detect(layout, outputs), label) for outputs, label in examples]
    located = {
        coordinates: [pair for boxes, label in found for pair in _located(coordinates.on_picture(boxes, label), label)]
        for coordinates in (Coordinates(*choices) for choices in product((False, True), repeat=2))
    }
    coordinates, pairs = max(located.items(), key=lambda item: len(item[1]))
    outputs, label = examples[0]
    count = layout.confidences(outputs).shape[1] if layout.labels is None else None
    how, numbers = max(
        _numberings(label, layout, count).items(), key=lambda way: sum(way[1][name] == got for name, got in pairs)
    )
    check_class_order([(numbers[name], got) for name, got in pairs])
    known = {name: number for name, number in numbers.items() if 0 <= number < (count or np.inf)}
    task = Detection(kind, coordinates, known)
    check_score(task, examples, LEAST_MAP, "the class order")
    if not label.by_name and any(name != number for name, number in known.items()):
        notes.append(f"The labels' class numbers, {how}, are taken to be the model's, as its detections bear out.")
    if unknown := [name for name, number in numbers.items() if count and number >= count]:
        notes.append(f"The model has {count} classes, so boxes of the labels' class {unknown[0]} and up are left out.")
    return task
