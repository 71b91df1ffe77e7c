"""Scores of competing classes, in whichever form an output gives them."""

from dataclasses import dataclass
from math import prod

import numpy as np
from scipy.special import log_softmax, softmax

from compressnas.quality.heads import Head, ProbabilitiesHead, ScoresHead
from compressnas.quality.outputs import Output
from compressnas.quality.variance import variance_across

CONFIDENCE = 0.55  # Class scores are softened to this mean top probability, so that sure samples say something too.
COMMON = 0.6  # The share of the decisions from which a class is a background.


@dataclass(frozen=True)
class Scores:
    """Where an output keeps its classes, and how its values become logits."""

    axis: int
    probabilities: bool
    temperature: float
    sample_count: int

    @classmethod
    def of(cls, output: Output, axis: int, sample_count: int) -> Scores:
        probabilities = output.sums_to_one(axis)
        logits = np.log(output.rows(axis) + 1e-30) if probabilities else output.rows(axis)
        softened = (1.25**step for step in range(6))
        temperature = next((t for t in softened if softmax(logits / t, 1).max(1).mean() <= CONFIDENCE), 1.25**6)
        return cls(axis, probabilities, temperature, sample_count)

    def logits(self, array: np.ndarray) -> np.ndarray:
        """[position, class]"""
        table = np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis]).astype(np.float32)
        return np.log(np.maximum(table, 1e-30)) if self.probabilities else table

    def choices(self, array: np.ndarray) -> np.ndarray:
        """Each position's class, or -1 where a score is NaN."""
        return np.where(np.isnan(array.max(self.axis)), -1, array.argmax(self.axis))

    def divergence(self, ours: np.ndarray, theirs: np.ndarray) -> float:
        if ours.shape != theirs.shape or not theirs.size:
            return 1e6 if ours.size or theirs.size else 0.0
        result, original = (log_softmax(self.logits(array) / self.temperature, axis=1) for array in (ours, theirs))
        with np.errstate(invalid="ignore"):
            terms = np.where(original == result, 0, np.exp(original) * (original - result))
        return float(np.nan_to_num(2 * terms.sum(1).mean(), nan=1e6, posinf=1e6))

    def head(self, matched: Output, kind: str) -> Head:
        if matched.sums_to_one(self.axis):  # Its softmax is not the last operator, so the logits are out of reach.
            return ProbabilitiesHead(matched.name, kind, 2 / matched.shape[self.axis])
        per_class = self.sample_count * prod(matched.shape) / matched.shape[self.axis] ** 2
        odds = softmax(matched.rows(self.axis), 1).mean(0)
        common = int(odds.argmax()) if odds.max() > COMMON and len(matched.shape) > 2 else None
        rare_share = max(1 - float(odds.max()), 1e-3)
        variance = variance_across(matched)
        return ScoresHead(matched.name, kind, self.axis, self.temperature, variance, per_class, common, rare_share)


def flags_head(matched: Output, kind: str) -> Head:
    """For independent probabilities."""
    mean = float(np.mean([example.mean(dtype=np.float64) for example in matched.examples]))
    return ProbabilitiesHead(matched.name, kind, max(2 * min(mean, 1 - mean), 1e-4))
