"""Confidence bounds on the share of an output that a model keeps.

Every kind of output reduces a sample to what it lost and what was at stake. The samples are reweighted at random (the
Bayesian bootstrap) together with one imagined bad sample. For counts that is exactly the Clopper-Pearson bound.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaincinv

DRAWS = (2000, 100_000)  # The fewest and the most; between them, as many as this number of weights allows.
WEIGHTS = 2e6
TAIL = 3  # The imagined sample loses this many times as much as the worst one seen, up to all that it can.
# Squared normal deviations have a third of the effective size that equal stakes have, and are not held against a model.
NORMAL_KURTOSIS = 3
MEMBER_ALLOWANCE = 2  # One class or channel may lose this many times what the floor allows the whole.


@dataclass(frozen=True)
class Errors:
    """What each sample lost and what it had at stake, as [sample, part]. The worst part counts."""

    lost: np.ndarray
    stake: np.ndarray
    most: float = 1.0  # What a wholly wrong sample loses, for each unit at stake.

    @property
    def shares(self) -> np.ndarray:
        """Of each part, the share that is lost."""
        lost, stake = self.lost.sum(0), self.stake.sum(0)
        return np.nan_to_num(lost / np.maximum(stake, 1e-300), nan=1e6, posinf=1e6).clip(max=1e6)

    @property
    def kept(self) -> float:
        return float(np.clip(1 - self.shares.max(initial=0), 0, 1))

    def __getitem__(self, rows: np.ndarray) -> Errors:
        return replace(self, lost=self.lost[rows], stake=self.stake[rows])

    def by_group(self, groups: np.ndarray) -> Errors:
        """One row for each group of samples: their mean."""
        _, rows, counts = np.unique(groups, return_inverse=True, return_counts=True)
        means = np.zeros((2, len(counts), self.lost.shape[1]))
        for mean, table in zip(means, (self.lost, self.stake), strict=True):
            np.add.at(mean, rows, np.nan_to_num(table, nan=1e30, posinf=1e30) / counts[rows, None])
        return replace(self, lost=means[0], stake=means[1])

    @property
    def effective_counts(self) -> np.ndarray:
        """For each part, how many samples speak for it. A rare event's stake lies in a few of them."""
        stake = self.stake / np.maximum(self.stake.sum(0), 1e-300)
        return np.minimum((stake > 0).sum(0), NORMAL_KURTOSIS / np.maximum(np.square(stake).sum(0), 1e-300))


def single_part(lost: np.ndarray | list[float], stake: np.ndarray | list[float], most: float = 1.0) -> Errors:
    return Errors(np.array(lost, float)[:, None], np.array(stake, float)[:, None], most)


def side_by_side(*parts: Errors) -> Errors:
    lost, stake = np.hstack([part.lost for part in parts]), np.hstack([part.stake for part in parts])
    return Errors(lost, stake, max(part.most for part in parts))


def unseen_share(count: np.ndarray | float, confidence: float) -> np.ndarray:
    """The share of the data that could be of a sort which none of `count` independent samples showed."""
    return 1 - (1 - confidence) ** (1 / np.maximum(count, 1e-9))


def _reweighted_sums(rows: np.ndarray, imagined: np.ndarray, repeats: float) -> np.ndarray:
    """[draw, column]. With `repeats`, as if there were that many times the rows."""
    distinct, counts = np.unique(rows, axis=0, return_counts=True)
    draws = int(np.clip(WEIGHTS / len(distinct), *DRAWS))
    weights = np.random.default_rng(0).standard_gamma(np.append(counts * repeats, 1), (draws, len(counts) + 1))
    return weights @ np.vstack([distinct, imagined])


def _typical_stake(stake: np.ndarray) -> np.ndarray:
    return stake.sum(0) / np.maximum((stake > 0).sum(0), 1)


def lower_bound(errors: Errors, confidence: float, repeats: float = 1) -> float:
    """On `errors.kept`, from rows that are independent."""
    if not len(errors.lost):
        return 0.0
    stake, worst = _typical_stake(errors.stake), errors.lost.max(0)
    imagined = np.clip(TAIL * worst, 0, np.maximum(errors.most * stake, worst))
    sums = _reweighted_sums(np.hstack([errors.lost, errors.stake]), np.append(imagined, stake), repeats)
    lost, at_stake = np.split(sums, 2, axis=1)
    # Every part must clear the floor, so each may use the whole confidence.
    seen = np.quantile(lost / np.maximum(at_stake, 1e-300), confidence, axis=0)
    unseen = errors.most * unseen_share(errors.effective_counts * repeats, confidence)
    return float(np.clip(1 - np.maximum(seen, unseen).max(), 0, errors.kept))


def upper_bound(errors: Errors, confidence: float, allowance: float = 1) -> float:
    """On what the worst part keeps, if each may lose `allowance` times as much. Below a floor, damage is shown."""
    counts = np.minimum(errors.effective_counts, (errors.stake > 0).sum(0))
    shares = (errors.shares / errors.most).clip(0, 1)
    damaged = (counts > 0) & (shares > 0)
    if not damaged.any():
        return 1.0
    lost, counts = (shares * counts)[damaged], counts[damaged]
    least = betaincinv(lost, counts - lost + 1, (1 - confidence) / len(shares))
    return float(np.clip(1 - errors.most * least.max() / allowance, 0, 1))


def drop_bound(ours: Errors, theirs: Errors, confidence: float, repeats: float = 1) -> float:
    """An upper bound, in points, on how much less of the labels one model gets right, on the same independent rows."""
    if not len(ours.lost):
        return 100.0
    stake = _typical_stake(theirs.stake)
    worst = np.maximum(ours.lost - theirs.lost, 0).max(0)
    imagined = np.concatenate([np.minimum(TAIL * worst, np.maximum(stake, worst)), stake, [0], stake])
    sums = _reweighted_sums(np.hstack([ours.lost, ours.stake, theirs.lost, theirs.stake]), imagined, repeats)
    drops = sums[:, 0] / np.maximum(sums[:, 1], 1e-300) - sums[:, 2] / np.maximum(sums[:, 3], 1e-300)
    unseen = unseen_share(theirs.effective_counts[0] * repeats, confidence)
    return 100 * float(max(np.quantile(drops, confidence), unseen))
