"""A model with random operators differs from itself at every run. That much difference is no damage."""

import numpy as np

from compressnas.quality.bounds import Errors, side_by_side, single_part
from compressnas.quality.kinds.base import Comparison, Tally
from compressnas.quality.outputs import Outputs

LEAST_SIGNAL = 0.05  # Of the variance, where nearly all of it is noise.


def _distance(first: Outputs, second: Outputs, names: tuple[str, ...]) -> float:
    total = 0.0
    for one, other in ((first[name], second[name]) for name in names):
        if one.shape == other.shape:
            total += np.square(one.astype(np.float64) - other).sum() if one.dtype.kind == "f" else np.sum(one != other)
    return total


class RandomTally(Tally):
    """Takes off what two runs of the original lose against each other, and requires the noise to keep its strength."""

    def __init__(self, names: tuple[str, ...], between: Tally, within: Tally) -> None:
        self._names = names
        self._between = between
        self._within = within
        self._first: tuple[Outputs, Outputs] = ({}, {})
        self._noises: list[tuple[float, float]] = []

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        self._between.add(ours, theirs)
        self._first = ours, theirs

    def add_second_runs(self, ours: Outputs, theirs: Outputs) -> None:
        """On the sample that was added last."""
        self._within.add(theirs, self._first[1])
        self._noises.append(
            (_distance(ours, self._first[0], self._names), _distance(theirs, self._first[1], self._names))
        )

    def result(self, held_out: np.ndarray) -> Comparison:
        between, (ours, theirs) = self._between.result(held_out), np.sum(self._noises, axis=0)
        if not theirs:  # The noise does not reach this output.
            return between
        errors = between.errors
        noise = self._within.result(held_out).errors
        strength = ours / theirs
        signal = np.maximum(1 - noise.shares / 2, LEAST_SIGNAL)
        # Each of two independent runs brings its own noise to their difference.
        damage = Errors(errors.lost - noise.lost * (1 + min(strength, 2)) / 2, errors.stake * signal, errors.most)
        changed = single_part(np.full(len(held_out), (1 - strength**0.5) ** 2), np.ones(len(held_out)))
        errors = side_by_side(damage, changed)
        return Comparison(errors, float(errors[held_out].shares.clip(min=0).sum()), lacking=between.lacking)
