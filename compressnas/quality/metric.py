"""A user's own metric, for a result and for the original, and a bound on their difference."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from compressnas.quality.outputs import Outputs
from compressnas.quality.tasks.base import Scored

type Metric = Callable[[Any, Any], float]  # (outputs, labels) -> points; higher is better.

RESAMPLES = 400
FEWEST_RESAMPLES = 30
RESAMPLING_SECONDS = 2.0


def _joined(arrays: Sequence[np.ndarray]) -> Any:
    return np.concatenate(arrays) if len({array.shape[1:] for array in arrays}) == 1 else list(arrays)


def _joined_labels(labels: Sequence[Any]) -> Any:
    """Arrays of one shape are stacked. Any others stay as they were given."""
    alike = all(isinstance(label, np.ndarray) and label.shape == labels[0].shape for label in labels)
    return np.concatenate(labels) if alike else [label[0] for label in labels]


@dataclass(frozen=True)
class Pair:
    """One sample's outputs from a result and from the original, with its labels as they were given."""

    ours: Outputs
    theirs: Outputs
    label: Any  # A batch of one, or None.


class CustomScore(Scored):
    """A user's function of all the outputs. It need not add up over samples, so its bound comes from resampling."""

    name = "metric"
    is_the_users = True

    def __init__(self, function: Metric, outputs: tuple[str, ...], pairs: Sequence[Pair], groups: np.ndarray) -> None:
        self.outputs = outputs
        self._function = function
        self._pairs = pairs
        self._groups = groups
        self.result, self.original = self._scores(pairs)

    def _scores(self, pairs: Sequence[Pair]) -> tuple[float, float]:
        labels = None if pairs[0].label is None else _joined_labels([pair.label for pair in pairs])

        def score(runs: Sequence[Outputs]) -> float:
            columns = [_joined([run[name] for run in runs]) for name in self.outputs]
            return float(self._function(columns[0] if len(columns) == 1 else columns, labels))

        return score([pair.ours for pair in pairs]), score([pair.theirs for pair in pairs])

    @cached_property
    def _resampled_drops(self) -> np.ndarray:
        random = np.random.default_rng(0)
        start = time.monotonic()
        drops = list[float]()
        members = [np.flatnonzero(self._groups == group) for group in np.unique(self._groups[self._groups >= 0])]
        while members and len(drops) < RESAMPLES:
            drawn = [
                self._pairs[random.choice(members[group])] for group in random.integers(len(members), size=len(members))
            ]
            # Now and then a sample gets another's outputs, for the damage that so few samples could have missed.
            for at in random.integers(len(drawn), size=random.poisson()):
                drawn[at] = Pair(drawn[random.integers(len(drawn))].ours, drawn[at].theirs, drawn[at].label)
            result, original = self._scores(drawn)
            drops.append(original - result)
            if len(drops) >= FEWEST_RESAMPLES and time.monotonic() - start > RESAMPLING_SECONDS:
                break
        return np.nan_to_num(drops, nan=np.inf)

    def drop_bound(self, confidence: float, repeats: float = 1) -> float:
        if not len(self._resampled_drops):
            return np.inf
        reach = float(np.quantile(self._resampled_drops, confidence, method="higher")) - self.drop
        return self.drop + max(reach, 0) / repeats**0.5
