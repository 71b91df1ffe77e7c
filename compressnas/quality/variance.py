"""The strict reading of real values: the share kept of their variance across samples, each part on its own scale."""

from dataclasses import dataclass

import numpy as np

from compressnas.quality.bounds import Errors
from compressnas.quality.heads import ValuesHead
from compressnas.quality.kinds.base import Comparison, Tally
from compressnas.quality.outputs import Output, Outputs, copied_name

MAX_SINGLE_PARTS = 16  # Beyond this, parts of a like scale are pooled, or the worst would be bad by chance.
MAX_PARTS = 4096
BAND_GAP = 100  # Between the variances of two bands of parts.
MIXED_SCALES = 100  # The ratio of variances at which an axis clearly holds different quantities.
ROUNDING = 1e-10  # Of a value's square: a smaller variance is the arithmetic's.


def sum_by_part(array: np.ndarray, axis: int | None) -> np.ndarray:
    if axis is None:
        return np.atleast_1d(array.sum(dtype=np.float64))
    return array.sum(tuple(other for other in range(array.ndim) if other != axis), dtype=np.float64)


def bands(variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each part's band, and the variance that it is judged against. A constant part joins the lowest band."""
    varying = variances[variances > 0]
    variances = np.where(variances > 0, variances, varying.min() if len(varying) else 1.0)
    if len(variances) <= MAX_SINGLE_PARTS:
        return np.arange(len(variances)), variances
    ordered = np.sort(variances)
    band = np.searchsorted(ordered[1:][ordered[1:] > BAND_GAP * ordered[:-1]], variances, "right")
    typical = np.array([np.median(variances[band == number]) for number in range(band.max() + 1)])
    return band, np.maximum(variances, typical[band] / 4)


@dataclass(frozen=True)
class Parts:
    """How a tensor divides into parts, and what a model could give without looking at its input."""

    axis: int | None
    mean: np.ndarray  # Of each element or, where shapes vary, of each part.
    copy_gain: float  # How much of the input is merely copied through.
    variances: np.ndarray

    @classmethod
    def of(cls, output: Output, usual_axis: int | None) -> Parts:
        """The parts lie along the usual axis, unless another clearly holds quantities of different scales."""
        examples, gain = [example.astype(np.float32) for example in output.examples], 0.0
        if output.copied is not None:
            copies = [copy - copy.mean(dtype=np.float64) for copy in output.copied]
            pairs = list(zip(examples, copies, strict=True))
            gain = float(sum(np.vdot(*pair) for pair in pairs) / (sum(np.vdot(copy, copy) for copy in copies) + 1e-300))
            examples = [example - gain * copy for example, copy in zip(examples, output.copied, strict=True)]
        alike = np.stack([example for example in examples if example.shape == output.shape])
        spread = alike.var(0, ddof=1) if len(alike) > 1 else np.square(alike[0] - alike.mean())
        spread[spread <= ROUNDING * np.square(alike[0])] = 0
        declared = output.value.shape
        fixed = [
            axis
            for axis, size in enumerate(output.shape)
            if 1 < size <= MAX_PARTS and all(example.shape[axis] == size for example in examples)
            if declared is None or axis >= len(declared) or axis == usual_axis or isinstance(declared[axis], int)
        ]

        def mixture(axis: int) -> float:
            variances = sum_by_part(spread, axis)
            varying = variances[variances > 0]
            ratio = varying.max() / np.quantile(varying, 0.1, method="lower") if len(varying) else 1
            return max(ratio, MIXED_SCALES) if axis == usual_axis else ratio * (ratio > MIXED_SCALES)

        axis = max(fixed, key=mixture, default=None)
        axis = axis if axis is not None and mixture(axis) else None
        variances = sum_by_part(spread, axis)
        return cls(axis, alike.mean(0), gain, variances * len(variances) / max(spread.size, 1))

    def mean_like(self, array: np.ndarray) -> np.ndarray:
        if array.shape == self.mean.shape:
            return self.mean
        others = tuple(axis for axis in range(self.mean.ndim) if axis != self.axis)
        return self.mean.mean(others, keepdims=True) if self.mean.size else np.zeros(())

    @property
    def loss_weights(self) -> np.ndarray:
        """For each part's squared error. Every band counts alike, however few its parts."""
        band, variances = bands(self.variances)
        sizes = np.bincount(band)
        return len(band) / len(sizes) / sizes[band] / variances


class VarianceTally(Tally):
    """Compares real values by squared errors against the original's squared deviations from its mean."""

    def __init__(self, name: str, parts: Parts) -> None:
        self._name = name
        self._parts = parts
        self._lost: list[np.ndarray] = []
        self._stake: list[np.ndarray] = []
        self._squares: np.ndarray | float = 0.0
        self._deviations = np.zeros(parts.mean.shape)  # Summed over the samples of the usual shape.
        self._usual = 0

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        parts = self._parts
        precise = np.result_type(theirs[self._name].dtype, np.float32)
        result, original = ours[self._name].astype(precise), theirs[self._name].astype(precise)
        learned = original - parts.copy_gain * theirs[copied_name(self._name)] if parts.copy_gain else original
        axis = parts.axis if parts.axis is None or original.shape[parts.axis] == len(parts.variances) else None
        with np.errstate(invalid="ignore", over="ignore"):
            mean = parts.mean_like(original) if axis == parts.axis else parts.mean.mean()
            deviation = np.nan_to_num(learned - mean, posinf=0, neginf=0)
            # A result of another shape cannot be lined up with the original, and has lost everything.
            error = np.where(result == original, 0, result - original) if result.shape == original.shape else deviation
            for table, array in ((self._lost, error), (self._stake, deviation)):
                table.append(np.broadcast_to(sum_by_part(np.square(array), axis), parts.variances.shape))
        self._squares = self._squares + sum_by_part(np.square(np.nan_to_num(original, posinf=0, neginf=0)), axis)
        if original.shape == parts.mean.shape:
            self._deviations += deviation
            self._usual += 1

    def result(self, held_out: np.ndarray) -> Comparison:
        lost, stake = np.nan_to_num(self._lost, nan=1e30, posinf=1e30), np.array(self._stake)
        # The deviations were taken from the mean of a few examples. These samples' own mean leaves less.
        totals = stake.sum(0) - sum_by_part(np.square(self._deviations), self._parts.axis) / max(self._usual, 1)
        totals = np.where(totals > ROUNDING * self._squares + 1e-6 * stake.sum(0), totals, 0)
        band, judged_against = bands(totals)
        if not totals.any():
            judged_against = np.maximum(1e-4 * self._squares * np.ones(len(totals)), 1e-12)
        # Where a part is judged against more than its own variance, the rest is spread evenly over the samples.
        stake = stake * (totals / np.maximum(stake.sum(0), 1e-300)) + (judged_against - totals) / len(stake)
        members = Errors(lost / judged_against, stake / judged_against)
        pooling = np.eye(band.max() + 1)[band]
        errors = Errors(members.lost @ pooling, members.stake @ pooling)
        return Comparison(errors, float(errors[held_out].shares.mean()), members)


def variance_across(output: Output) -> float:
    """Each element centred on its mean over the samples, where their shapes allow it."""
    alike = [example.astype(np.float64) for example in output.examples if example.shape == output.shape]
    spread = np.var(alike, axis=0, ddof=1).mean() if len(alike) > 1 else alike[0].var()
    return float(max(spread, 1e-8 * np.square(alike[0]).mean(), 1e-30))


def plain_head(matched: Output, kind: str) -> ValuesHead:
    """For a value whose elements share one scale."""
    return ValuesHead(matched.name, kind, np.array([1 / variance_across(matched)]))
