"""Agreement on classes, corrected for chance, in such a way that a rare class counts."""

import numpy as np

from compressnas.quality.bounds import Errors, single_part
from compressnas.quality.kinds.base import Comparison

SURE = 0.7  # The probability from which a decision is more than a near tie.
STRAY_SHARE = 0.002  # Of one sample's positions: a class with fewer in all the samples is hardly a finding.
MAX_MARGINS = 1500
SURPRISE = 1.3  # Standard deviations by which the disagreements may exceed what the margins predict.
ONE_CLASS = "the original gives the same answer for every sample, so they cannot show that other answers are kept"


class TopChoices:
    """Compares the class that two models choose, for one position in each sample or for many (Cohen's kappa)."""

    def __init__(self) -> None:
        self._picks: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._unmatched: list[int] = []

    def add(self, ours: np.ndarray, theirs: np.ndarray, sure: np.ndarray | None = None) -> None:
        shared, longer = sorted((ours.size, theirs.size))
        sure = np.ones(theirs.size, bool) if sure is None else sure
        self._picks.append((ours.ravel()[:shared], theirs.ravel()[:shared], sure.ravel()[:shared]))
        self._unmatched.append(longer - shared)

    def result(self, held_out: np.ndarray) -> Comparison:
        count = len(self._picks)
        ours, theirs, sure = (np.concatenate(column) for column in zip(*self._picks, strict=True))
        sizes = np.array([len(picks[0]) for picks in self._picks])
        sample, wrong = np.repeat(np.arange(count), sizes), ours != theirs
        lost = (np.bincount(sample, wrong, count) + self._unmatched) / np.maximum(sizes + self._unmatched, 1)
        classes, their_class, their_counts = np.unique(theirs, return_inverse=True, return_counts=True)
        if len(classes) < 2:
            return Comparison(single_part(lost, np.ones(count)), float(lost[held_out].mean()), lacking=ONE_CLASS)
        our_counts = dict(zip(*np.unique(ours, return_counts=True), strict=True))
        chance = their_counts @ [our_counts.get(name, 0) for name in classes] / len(theirs) ** 2
        errors = single_part(lost, np.full(count, 1 - chance), most=1 / (1 - chance))

        def by_class(weights: np.ndarray) -> np.ndarray:
            cells = np.bincount(sample * len(classes) + their_class, weights, count * len(classes))
            return cells.reshape(count, -1)

        members = Errors(by_class(wrong & sure), by_class(np.ones(len(wrong))))
        # With every class weighed alike, however rare.
        balanced = [1 - rows.shares.sum() / (len(classes) - 1) for rows in (members, members[held_out])]
        return Comparison(errors, float(errors[held_out].shares[0]), members, ceiling=max(min(balanced), 0))


def by_margins(errors: Errors, ours: np.ndarray, theirs: np.ndarray, held_out: np.ndarray) -> Errors | None:
    """Disagreements as expected if each sample's change of margin could have met any sample's margin.

    A margin is the lead of the original's class over the best other. Every pair counts, so this varies less than the
    count does. None if the count says that changes seek out the small margins.
    """
    ours, theirs = ours[held_out], theirs[held_out]
    if len(ours) > MAX_MARGINS or not np.isfinite(ours).all() or ours @ theirs <= 0:
        return None
    changes = ours * (theirs @ theirs) / (ours @ theirs) - theirs
    flips = theirs[:, None] + changes[None] < 0
    if errors.lost[held_out].sum() > flips.mean(1).sum() + SURPRISE * np.sqrt(flips.mean(1).sum()):
        return None
    lost = errors.lost.copy()
    lost[held_out, 0] = flips.mean(0) + flips.mean(1) - flips.mean()  # Each sample's whole influence on the mean.
    return Errors(lost, errors.stake, errors.most)


class Presences:
    """Compares where two models find each class, as in masks. For a rare class, its kappa is the Dice score."""

    def __init__(self) -> None:
        self._counts: list[np.ndarray] = []  # Each is [(ours, theirs, both), class].
        self._positions: list[int] = []

    def add_flags(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        """Boolean tables of [position, class]."""
        both = ours & theirs if ours.shape == theirs.shape else theirs[:0]
        self._counts.append(np.array([flags.sum(0) for flags in (ours, theirs, both)]))
        self._positions.append(len(theirs))

    def add_choices(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        """A class number for each position."""
        both = theirs[ours == theirs] if ours.shape == theirs.shape else theirs[:0]
        classes = int(max(ours.max(initial=0), theirs.max(initial=0))) + 1
        picks = [choices[choices >= 0].astype(np.int64) for choices in (ours, theirs, both)]
        self._counts.append(np.array([np.bincount(choices, minlength=classes) for choices in picks]))
        self._positions.append(theirs.size)

    def result(self, held_out: np.ndarray, has_background: bool) -> Comparison:
        classes = max(counts.shape[1] for counts in self._counts)
        padded = np.stack([np.pad(counts, [(0, 0), (0, classes - counts.shape[1])]) for counts in self._counts], 1)
        if has_background:
            padded = np.delete(padded, padded[1].sum(0).argmax(), axis=2)
        ours, theirs, both = padded
        our_rate, their_rate = (counts.sum(0) / max(sum(self._positions), 1) for counts in (ours, theirs))
        # What would disagree by chance, counted at the samples where either model finds the class.
        members = Errors(ours + theirs - 2.0 * both, ours * (1 - their_rate) + theirs * (1 - our_rate))
        totals, stray = members.stake.sum(0), 1 + STRAY_SHARE * float(np.mean(self._positions))
        weights = 1 / (totals + stray)
        errors = single_part(members.lost @ weights, members.stake @ weights)
        lacking = None if ((their_rate > 0) & (their_rate < 1)).any() else ONE_CLASS
        found = totals > stray
        members = Errors(members.lost[:, found], members.stake[:, found])
        return Comparison(errors, float(errors[held_out].shares[0]), members, lacking=lacking)
