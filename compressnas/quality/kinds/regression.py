"""Real values. It is also the strict reading of any output whose kind is unclear."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from compressnas.quality.bounds import side_by_side
from compressnas.quality.decisions import Presences
from compressnas.quality.heads import Head, ValuesHead
from compressnas.quality.kinds.base import Comparison, OutputKind, Tally, TaskMetric
from compressnas.quality.outputs import Context, Output, Outputs
from compressnas.quality.variance import Parts, VarianceTally

QUIET_LOGIT, LARGEST_LOGIT = -2, 100
RARE = 0.1


def as_table(array: np.ndarray, axis: int | None) -> np.ndarray:
    """[position, part]"""
    return array.reshape(-1, 1) if axis is None else np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _event_parts(output: Output, axis: int | None) -> tuple[int, ...]:
    """The parts that behave like the logits of a rare event: far below zero, and only now and then above."""
    table = np.concatenate([as_table(example, axis) for example in output.examples[:16]])
    if not len(table) or output.copied is not None:
        return ()
    quiet = ((table < QUIET_LOGIT).mean(0) > 1 - 2 * RARE) & ((table > 0).mean(0) < RARE)
    return tuple(np.flatnonzero(quiet & (np.abs(table).max(0) < LARGEST_LOGIT)).tolist())


def values_head(matched: Output, kind: str, parts: Parts) -> Head:
    axis = -1 if parts.axis is None else parts.axis - len(matched.shape)
    events = _event_parts(matched, parts.axis) if parts.axis is not None and len(matched.shape) > 2 else ()
    if not events:
        return ValuesHead(matched.name, kind, parts.loss_weights, axis)
    rate = float(expit(matched.rows(axis)[:, events].max(1)).mean())
    return ValuesHead(matched.name, kind, parts.loss_weights, axis, events, max(rate, 1e-4))


class _WithEvents(Tally):
    """Variance says little of the few values that cross zero, so where they may be events they are counted too."""

    def __init__(self, name: str, parts: Parts, events: tuple[int, ...]) -> None:
        self._name = name
        self._axis = parts.axis
        self._events = events
        self._values = VarianceTally(name, parts)
        self._presences = Presences()

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        self._values.add(ours, theirs)
        self._presences.add_flags(
            *(as_table(run[self._name], self._axis)[:, self._events] > 0 for run in (ours, theirs))
        )

    def result(self, held_out: np.ndarray) -> Comparison:
        values, events = self._values.result(held_out), self._presences.result(held_out, has_background=False)
        return values if events.lacking else replace(values, errors=side_by_side(values.errors, events.errors))


@dataclass(frozen=True)
class Regression(OutputKind):
    """Quantities, judged by the share of their variance that is kept. They are never rescaled."""

    name = "regression"
    outputs: tuple[str, ...]
    parts: Parts
    events: tuple[int, ...]

    @classmethod
    def along(cls, output: Output, usual_axis: int | None) -> Self:
        parts = Parts.of(output, usual_axis)
        return cls((output.name,), parts, _event_parts(output, parts.axis))

    @classmethod
    def detect(cls, output: Output, context: Context, stated: bool = False) -> Self | None:
        numeric = output.is_real or (stated and output.examples[0].dtype.kind in "iub")
        return cls.along(output, len(output.shape) - 1) if numeric else None

    def tally(self) -> Tally:
        (name,) = self.outputs
        return _WithEvents(name, self.parts, self.events) if self.events else VarianceTally(name, self.parts)

    def head(self, matched: Output) -> Head:
        same = matched.name in self.outputs
        return values_head(matched, self.name, self.parts if same else Parts.of(matched, self.parts.axis))

    def metric(self, label: np.ndarray) -> TaskMetric | None:
        fits = label.dtype.kind in "fiu" and label.size == self.parts.mean.size and not self.parts.copy_gain
        return TaskMetric("explained variance") if fits else None

    def against_label(self, outputs: Outputs, label: np.ndarray) -> tuple[float, float]:
        values = outputs[self.outputs[0]]
        truth = label.reshape(values.shape).astype(np.float64)
        errors = (truth - values, truth - self.parts.mean_like(values))
        lost, stake = (
            float(np.square(as_table(error, self.parts.axis)).sum(0) @ self.parts.loss_weights) for error in errors
        )
        return lost, stake
