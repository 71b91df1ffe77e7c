"""Detections, matched by overlap, class and confidence in any order."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from compressnas.quality.bounds import Errors, side_by_side, single_part
from compressnas.quality.heads import ElementwiseHead, Head, bernoulli_curvature, bernoulli_divergence
from compressnas.quality.kinds.base import Comparison, OutputKind, Tally
from compressnas.quality.kinds.box_layouts import ANCHOR_VARIANCES, CONFIDENT, Layout, find_layout
from compressnas.quality.kinds.regression import values_head
from compressnas.quality.outputs import Context, Output, Outputs
from compressnas.quality.scores import flags_head
from compressnas.quality.variance import Parts
from compressnas.samples.annotations.boxes import areas

if TYPE_CHECKING:
    from torch import Tensor

# A match earns nothing at the first of each pair, and everything from the second.
OVERLAPS, CONFIDENCE_CHANGES = (0.5, 0.75), (0.45, 0.1)
PLACEMENT = 20  # The loss of a box that is off by its own size, in units of a wrong score's.
NO_DETECTIONS = "the original detects nothing in the samples"


@dataclass(frozen=True)
class Limits:
    """Which of a detector's boxes count as detections."""

    confidence: float
    runner_up: float  # Of a row's best confidence, the share from which its other classes count too.
    candidates: int
    overlap: float  # Above which a box suppresses a less confident one of its class.
    detections: int


# A faint box can still be the match of a confident one, and of two classes that nearly tie either may come first.
PLAIN = Limits(confidence=0.05, runner_up=0.5, candidates=1500, overlap=0.6, detections=200)


@dataclass(frozen=True)
class Detections:
    """The boxes of one image after suppression, the most confident first."""

    corners: np.ndarray
    confidences: np.ndarray
    classes: np.ndarray
    rows: np.ndarray


def shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(min=0).prod(2)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union, as [first box, second box]."""
    shared = shared_areas(first, second)
    same = (first[:, None] == second).all(2)  # Even a box without area matches itself.
    return np.where(same, 1, np.nan_to_num(shared / (areas(first)[:, None] + areas(second) - shared + 1e-30)))


def detect(layout: Layout, outputs: Outputs, limits: Limits = PLAIN) -> Detections:
    table = layout.confidences(outputs)
    best = table.max(1, initial=0)
    rows = np.flatnonzero(best >= limits.confidence)
    rows = rows[np.argsort(-best[rows], kind="stable")[: limits.candidates]]
    if layout.labels is None:
        place, classes = np.nonzero(table[rows] >= np.maximum(limits.runner_up * best[rows, None], limits.confidence))
        order = np.argsort(-table[rows[place], classes], kind="stable")[: limits.candidates]
        rows, classes = rows[place[order]], classes[order]
        confidences = table[rows, classes]
    else:
        classes, confidences = layout.labels.read(outputs)[rows, 0].astype(np.int64), best[rows]
    corners = layout.corners(outputs, rows)
    kept: list[int] = []
    waiting = np.ones(len(rows), bool)
    while waiting.any() and len(kept) < limits.detections:
        kept.append(first := int(waiting.argmax()))
        waiting[first] = False
        if not layout.by_row:
            rivals = np.flatnonzero(waiting & (classes == classes[first]))
            waiting[rivals] = overlaps(corners[first : first + 1], corners[rivals])[0] <= limits.overlap
    return Detections(corners[kept], confidences[kept], classes[kept], rows[kept])


def _ramp(values: np.ndarray, nothing: float, everything: float) -> np.ndarray:
    return np.clip((values - nothing) / (everything - nothing), 0, 1)


def match(ours: Detections, theirs: Detections, by_row: bool) -> list[tuple[int, int, float]]:
    """Pairs of our box and theirs, each box in one at most, with the credit from 0 to 1 that the pair earns."""
    changes = np.abs(ours.confidences[:, None] - theirs.confidences)
    credits = _ramp(overlaps(ours.corners, theirs.corners), *OVERLAPS) * _ramp(changes, *CONFIDENCE_CHANGES)
    credits *= ours.classes[:, None] == theirs.classes
    if by_row:
        credits *= ours.rows[:, None] == theirs.rows
    worth = credits * (ours.confidences[:, None] + theirs.confidences)
    pairs = []
    while worth.any():
        first, second = np.unravel_index(worth.argmax(), worth.shape)
        pairs.append((int(first), int(second), float(credits[first, second])))
        worth[first], worth[:, second] = 0, 0
    return pairs


class _BoxesTally(Tally):
    """An F1 score in which each confident box of either model weighs as much as its confidence."""

    def __init__(self, layout: Layout, extra_variances: np.ndarray | None) -> None:
        self._layout = layout
        self._extra_variances = extra_variances
        self._boxes: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # Classes, credits and stakes.
        self._extras: list[tuple[float, float]] = []
        self._found = 0

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        layout = self._layout
        result, original = detect(layout, ours), detect(layout, theirs)
        pairs = match(result, original, layout.by_row)
        credits = np.zeros(len(result.rows) + len(original.rows))
        for first, second, credit in pairs:
            credits[[first, len(result.rows) + second]] = credit
        confidences = np.append(result.confidences, original.confidences)
        stakes = confidences * (confidences >= CONFIDENT)
        self._boxes.append((np.append(result.classes, original.classes), credits, stakes))
        self._found += int(np.sum(original.confidences >= CONFIDENT))
        if layout.extras is not None and self._extra_variances is not None:
            # At the original's rows where rows keep their places: a neighbouring cell has other mask coefficients.
            sure = [pair for pair in pairs if original.confidences[pair[1]] >= CONFIDENT]
            their_rows = original.rows[[pair[1] for pair in sure]]
            our_rows = their_rows if layout.labels is None else result.rows[[pair[0] for pair in sure]]
            errors = layout.extras.read(ours)[our_rows] - layout.extras.read(theirs)[their_rows]
            self._extras.append((float((np.square(errors) / self._extra_variances).mean(1).sum()), len(sure)))

    def result(self, held_out: np.ndarray) -> Comparison:
        names = np.unique(np.concatenate([classes for classes, _, _ in self._boxes]))
        lost, missed, stake = np.zeros((3, len(self._boxes), len(names)))
        for sample, (classes, credits, stakes) in enumerate(self._boxes):
            for table, shares in ((lost, 1 - credits), (missed, credits == 0), (stake, 1)):
                np.add.at(table[sample], names.searchsorted(classes), stakes * shares)
        errors = single_part(lost.sum(1), stake.sum(1))
        if self._extras:
            errors = side_by_side(errors, single_part(*np.array(self._extras).T))
        lacking = None if self._found else NO_DETECTIONS
        return Comparison(errors, float(errors[held_out].shares.mean()), Errors(missed, stake), lacking=lacking)


@dataclass(frozen=True)
class _RowsHead(ElementwiseHead):
    """Rows of coordinates and scores in one tensor. Coordinates count only as far as their row is confident."""

    layout: Layout
    rate: float  # The mean confidence of a row.
    extra_variances: np.ndarray | None

    def _confidence(self, teacher: Tensor) -> Tensor:
        """Of each row, as [..., 1]."""
        layout = self.layout
        assert layout.scores is not None and layout.scores.axis is not None
        scores = teacher.movedim(layout.scores.axis, -1)[..., layout.scores.start : layout.scores.stop]
        if layout.objectness:
            return scores[..., :1] * scores[..., 1:].amax(-1, keepdim=True)
        return scores.amax(-1, keepdim=True) if layout.background is None else 1 - scores[..., layout.background, None]

    def findings(self, teacher: Tensor) -> float:
        return float(self._confidence(teacher).square().sum())

    def _weights(self, teacher: Tensor) -> tuple[Tensor, slice]:
        """As [..., field], with the fields of the scores, whose weights multiply their divergence."""
        layout = self.layout
        assert layout.scores is not None and layout.coordinates.axis is not None
        rows, scored = teacher.movedim(layout.coordinates.axis, -1), slice(layout.scores.start, layout.scores.stop)
        scores, weights = rows[..., scored], rows.new_ones(rows.shape)
        confidence = self._confidence(teacher)
        if layout.objectness:
            weights[..., scored][..., 1:] = scores[..., :1]
        if layout.coding in ("corners", "centre"):
            sizes = (rows[..., 2:4] - rows[..., :2] if layout.coding == "corners" else rows[..., 2:4]).abs()
            sizes = sizes.maximum(0.1 * sizes.mean() + 1e-12).tile(2)
        else:
            sizes = rows.new_ones(rows[..., :4].shape)
            if layout.coding == "grid":
                sizes[..., :2] = rows[..., 2:4].clamp(0, 5).exp()
            else:
                sizes /= rows.new_tensor(ANCHOR_VARIANCES)
        weights[..., :4] = PLACEMENT * confidence / sizes.square()
        if self.extra_variances is not None:
            weights[..., scored.stop :] = confidence / rows.new_tensor(self.extra_variances * len(self.extra_variances))
        return weights * (rows.shape[-1] / self.rate), scored

    def curvature(self, teacher: Tensor) -> Tensor:
        axis, (weights, scored) = self.layout.coordinates.axis or 0, self._weights(teacher)
        weights[..., scored] *= bernoulli_curvature(teacher.movedim(axis, -1)[..., scored])
        return weights.movedim(-1, axis)

    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        weights, scored = self._weights(teacher)
        ours, theirs = (rows.movedim(self.layout.coordinates.axis or 0, -1) for rows in (student, teacher))
        total = (bernoulli_divergence(ours[..., scored], theirs[..., scored]) * weights[..., scored]).sum()
        for fields in (slice(4), slice(scored.stop, None)):
            total = total + ((ours[..., fields] - theirs[..., fields]).square() * weights[..., fields]).sum()
        return total / teacher.numel()


@dataclass(frozen=True)
class Boxes(OutputKind):
    """A detector's boxes, scores and classes, in one output or in several."""

    name = "boxes"
    outputs: tuple[str, ...]
    layout: Layout
    rate: float
    extra_variances: np.ndarray | None

    @classmethod
    def detect(cls, output: Output, context: Context, stated: bool = False) -> Self | None:
        if (layout := find_layout(output, context, stated)) is None:
            return None
        runs = [
            {name: context.outputs[name].examples[at] for name in layout.outputs} for at in range(len(output.examples))
        ]
        confidences = np.concatenate([layout.confidences(run).max(1, initial=0) for run in runs])
        variances = None
        if layout.extras is not None:
            extras = np.concatenate([layout.extras.read(run) for run in runs]).astype(np.float64)
            variances = extras[confidences >= min(CONFIDENT, np.sort(confidences)[-8:][0])].var(0) + 1e-12
        return cls(layout.outputs, layout, max(float(confidences.mean()), 1e-6) if len(confidences) else 1, variances)

    def tally(self) -> Tally:
        return _BoxesTally(self.layout, self.extra_variances)

    def head(self, matched: Output) -> Head:
        layout = self.layout
        together = layout.scores is not None and layout.scores.output == layout.coordinates.output == matched.name
        if together and layout.labels is None:
            return _RowsHead(matched.name, self.name, layout, self.rate, self.extra_variances)
        if matched.name != layout.coordinates.output and matched.within_unit_range:
            return flags_head(matched, self.name)
        columns = layout.coordinates if matched.name == layout.coordinates.output else layout.scores
        return values_head(matched, self.name, Parts.of(matched, columns.axis if columns else None))

    @property
    def class_count(self) -> float:
        return np.inf

    def classes_in(self, outputs: Outputs) -> set[object]:
        found = detect(self.layout, outputs)
        return set(found.classes[found.confidences >= CONFIDENT].tolist())
