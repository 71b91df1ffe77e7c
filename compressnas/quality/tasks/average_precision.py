"""Mean average precision over the overlaps from 0.5 to 0.95, as COCO defines it (Lin et al., 2014)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from compressnas.quality.bounds import unseen_share
from compressnas.quality.kinds.boxes import Detections, overlaps, shared_areas
from compressnas.quality.tasks.base import Scored
from compressnas.samples.annotations.boxes import LabelledBoxes, areas

NAME = "mAP50-95"
OVERLAPS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
DRAWS, DRAWS_AT_ONCE = 200, 25


@dataclass(frozen=True)
class Matches:
    """How one image's detections fared against its labels."""

    classes: np.ndarray
    confidences: np.ndarray
    hits: np.ndarray  # [detection, overlap]
    excused: np.ndarray  # Likewise: it lies in a crowd, so it is neither right nor wrong.
    wanted: np.ndarray  # The class of each box that should be found.


def matches(found: Detections, truth: LabelledBoxes) -> Matches:
    """Each detection, the most confident first, takes the free box of its class that it overlaps most."""
    alike = found.classes[:, None] == truth.classes
    single = overlaps(found.corners, truth.corners) * (alike & ~truth.crowd)
    within = shared_areas(found.corners, truth.corners) / (areas(found.corners)[:, None] + 1e-30)
    hits = np.zeros((len(found.classes), len(OVERLAPS)), bool)
    free = np.ones((len(OVERLAPS), len(truth.classes)), bool)
    for at in np.flatnonzero(single.max(1, initial=0) >= OVERLAPS[0]):
        offered = single[at] * free
        hits[at] = offered.max(1) >= OVERLAPS
        free[hits[at], -1 - offered[hits[at], ::-1].argmax(1)] = False  # Of equals, COCO takes the last.
    crowded = (within * (alike & truth.crowd)).max(1, initial=0)[:, None] >= OVERLAPS
    return Matches(found.classes, found.confidences, hits, crowded & ~hits, truth.classes[~truth.crowd])


def mean_average_precision(images: Sequence[Matches], weights: np.ndarray) -> np.ndarray:
    """In points, for each row of `weights`, which is [draw, image]. Only classes with a labelled box count."""
    confidences = np.concatenate([image.confidences for image in images])
    order = np.argsort(-confidences, kind="stable")
    classes, hits, excused = (
        np.concatenate([getattr(image, field) for image in images])[order] for field in ("classes", "hits", "excused")
    )
    owners = np.repeat(np.arange(len(images)), [len(image.classes) for image in images])[order]
    wanted = np.concatenate([image.wanted for image in images])
    wanting = np.repeat(np.arange(len(images)), [len(image.wanted) for image in images])
    sums, counts = np.zeros((2, len(weights)))
    for name in np.unique(wanted):
        rows = np.flatnonzero(classes == name)
        boxes = weights[:, wanting[wanted == name]].sum(1)
        sums += _average_precision(weights[:, owners[rows]], hits[rows], excused[rows], boxes) * (boxes > 0)
        counts += boxes > 0
    return 100 * sums / np.maximum(counts, 1)


def _average_precision(weights: np.ndarray, hits: np.ndarray, excused: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Of one class for each draw, from its detections in the order of their confidence."""
    # Most detections are plain mistakes, which only add to the count.
    events = np.flatnonzero((hits | excused).any(1))
    weighed = weights[:, None, events]
    right = (weighed * hits[events].T).cumsum(2)
    counted = weights.cumsum(1)[:, None, events] - (weighed * excused[events].T).cumsum(2)
    best_later = np.maximum.accumulate((right / np.maximum(counted, 1e-9))[..., ::-1], 2)[..., ::-1]
    reached = RECALLS.searchsorted(right / np.maximum(boxes, 1e-9)[:, None, None], "right")
    return (best_later * np.diff(reached, prepend=0)).sum(2).mean(1) / len(RECALLS)


class PrecisionScore(Scored):
    """Both models' mAP. Each image is matched once, and resampling only weighs it anew."""

    name = NAME

    def __init__(
        self, outputs: tuple[str, ...], ours: Sequence[Matches], theirs: Sequence[Matches], groups: np.ndarray
    ) -> None:
        self.outputs = outputs
        self._models = ours, theirs
        _, self._places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self._weights = ((groups >= 0) / sizes[self._places])[None]  # As evidence, each group counts once.
        self.result, self.original = self._scores(np.ones((1, len(groups))))[:, 0].tolist()
        with_boxes = np.array([len(image.wanted) > 0 for image in theirs])
        self._count = len(np.unique(groups[with_boxes & (groups >= 0)]))

    def _scores(self, weights: np.ndarray) -> np.ndarray:
        return np.array([mean_average_precision(images, weights) for images in self._models])

    def _drops(self, weights: np.ndarray) -> np.ndarray:
        results, originals = self._scores(weights)
        return originals - results

    @cached_property
    def _evidence(self) -> tuple[float, float, float]:
        """The original's mAP, the drop and its standard error."""
        (result,), (original,) = self._scores(self._weights)
        # Halves vary about the whole as the whole does about the truth. Smooth weights would hide the luck of a
        # class that has one box, whose precision hardly depends on that box's weight.
        halves = np.random.default_rng(0).random((DRAWS, self._places.max() + 1)) < 0.5
        chunks = np.split(halves[:, self._places] * self._weights, DRAWS // DRAWS_AT_ONCE)
        return original, original - result, float(np.concatenate(list(map(self._drops, chunks))).std(ddof=1))

    @cached_property
    def _forecast(self) -> float:
        """The drop if all boxes count as one class. It is half as noisy, but blind to rare classes."""
        result, original = (
            mean_average_precision(
                [replace(m, classes=0 * m.classes, wanted=0 * m.wanted) for m in side], self._weights
            )
            for side in self._models
        )
        return float(original[0] - result[0])

    def drop_bound(self, confidence: float, repeats: float = 1) -> float:
        if self._count < 2:
            return 100.0
        original, drop, error = self._evidence
        if repeats > 1:  # The samples that are not there yet will not repeat the luck of these.
            drop += (self._forecast - drop) * (1 - 1 / repeats)
        count = self._count * repeats
        # One more image is imagined, on which the result finds nothing. Losing every image loses the original's mAP.
        imagined = original / count
        seen = drop + imagined + stdtrit(max(count - 1, 1), confidence) * np.hypot(error / repeats**0.5, imagined)
        return float(max(seen, original * unseen_share(count, confidence)))
