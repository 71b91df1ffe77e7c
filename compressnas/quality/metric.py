"""The task's own score from labels, for a result and for the original, and a bound on their difference."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from compressnas.errors import InputError
from compressnas.quality.bounds import Errors, drop_bound, single_part
from compressnas.quality.kinds.base import OutputKind, TaskMetric
from compressnas.quality.outputs import Outputs
from compressnas.quality.reference import Reference

Metric = Callable[[Any, Any], float]  # (outputs, labels) -> points; higher is better.

RESAMPLES = 400
FEWEST_RESAMPLES = 30
RESAMPLING_SECONDS = 2.0
CHECKED_LABELS, QUICKLY_CHECKED_LABELS = 128, 24


class Scored(ABC):
    """The task's metric for a result and for the original, on the same samples."""

    name: str
    outputs: tuple[str, ...]  # That it speaks of.
    result: float
    original: float
    is_the_users = False

    @abstractmethod
    def drop_bound(self, confidence: float, repeats: float = 1) -> float:
        """An upper bound on the points lost. With `repeats`, as if there were that many times the samples."""

    @property
    def drop(self) -> float:
        return self.original - self.result


class LabelScore(Scored):
    """An output kind's own metric, which adds up over samples."""

    def __init__(self, name: str, outputs: tuple[str, ...], ours: Errors, theirs: Errors, groups: np.ndarray) -> None:
        self.name = name
        self.outputs = outputs
        self.result, self.original = (100 * (1 - float(errors.shares[0])) for errors in (ours, theirs))
        self._grouped = [errors[groups >= 0].by_group(groups[groups >= 0]) for errors in (ours, theirs)]

    def drop_bound(self, confidence: float, repeats: float = 1) -> float:
        return drop_bound(self._grouped[0], self._grouped[1], confidence, repeats)


def _joined(arrays: Sequence[np.ndarray]) -> Any:
    return np.concatenate(arrays) if len({array.shape[1:] for array in arrays}) == 1 else list(arrays)


@dataclass(frozen=True)
class Pair:
    """One sample's outputs from a result and from the original, with its labels as they were given."""

    ours: Outputs
    theirs: Outputs
    label: np.ndarray | None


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
        labels = [pair.label for pair in pairs if pair.label is not None]

        def score(runs: Sequence[Outputs]) -> float:
            columns = [_joined([run[name] for run in runs]) for name in self.outputs]
            return float(
                self._function(columns[0] if len(columns) == 1 else columns, _joined(labels) if labels else None)
            )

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


def _check_against_chance(reference: Reference, kind: OutputKind, classes: int) -> None:
    assert reference.samples is not None
    counts, chance = [], 1 / classes
    for batch, outputs in reference.over(reference.samples.fit[:CHECKED_LABELS]):
        assert batch.labels is not None
        counts += [kind.against_label(run, batch.labels[at : at + 1]) for at, run in enumerate(outputs)]
        errors = single_part(*np.array(counts).T)
        if len(counts) >= QUICKLY_CHECKED_LABELS and errors.kept > 0.4 + 0.8 * chance:
            return
    noise = 2.5 * (chance * (1 - chance) / errors.stake.sum()) ** 0.5
    if errors.kept < min(chance + max(0.03, noise), (1 + chance) / 2):
        raise InputError(
            f"The original model gets {errors.kept:.0%} of the labels right, which is near chance: "
            "the preprocessing or the class order is probably wrong; correct it, or leave the labels out."
        )


def labelled_output(reference: Reference, kinds: Mapping[str, OutputKind]) -> tuple[OutputKind, TaskMetric] | None:
    """The output that the labels speak of, and its metric. Labels that cannot be used are dropped, with a note."""
    samples = reference.samples
    if samples is None or not samples.has_labels:
        return None
    labels = next(samples.deployed(samples.fit)).labels
    assert labels is not None
    found = next(((kind, metric) for kind in kinds.values() if (metric := kind.metric(labels[:1]))), None)
    if found is None:
        read_as = ", ".join(f"'{name}' as {kind.name}" for name, kind in kinds.items())
        samples.notes.append(
            f"The labels, of shape {list(labels.shape[1:])}, are not used: they fit no output ({read_as})."
        )
        return None
    kind, metric = found
    if metric.classes and samples.class_names and len(samples.class_names) != metric.classes:
        samples.drop_labels(
            f"The labels are not used: there are {len(samples.class_names)} folders for {metric.classes} classes, "
            "so their order does not say which is which. Name each folder by its class number."
        )
        return None
    if metric.classes:
        _check_against_chance(reference, kind, metric.classes)
    return found
