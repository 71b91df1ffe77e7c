"""How well a model's deployed outputs follow the original's, from 0 to 1, and the task's own metric."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from compressnas.errors import InputError
from compressnas.graph.runtime import Runner
from compressnas.quality.bounds import MEMBER_ALLOWANCE, Errors, lower_bound, single_part, unseen_share, upper_bound
from compressnas.quality.decisions import TopChoices
from compressnas.quality.kinds.base import Comparison, OutputKind, Tally
from compressnas.quality.metric import CustomScore, Metric, Pair
from compressnas.quality.randomness import RandomTally
from compressnas.quality.reference import Reference, Rollout
from compressnas.quality.tasks.base import LabelScore, Scored
from compressnas.quality.tasks.catalogue import find_task
from compressnas.samples.dataset import Samples

DAMAGE_CONFIDENCE = 0.9  # With which a class, a channel or another split must be shown to be damaged.
NO_SAMPLES = np.zeros(0, int)


@dataclass(frozen=True)
class OutputQuality:
    """How one output, or several that belong together, fared on held-out samples."""

    outputs: tuple[str, ...]
    kind: str
    fidelity: float
    ceiling: float  # What the worst class or channel allows, which is part of the fidelity.
    elsewhere: float  # What the other splits allow.
    lacking: str | None
    spread: float  # Of the samples of all splits, the share that speak for it. It is small where rare events dominate.
    errors: Errors = field(repr=False)  # One row for each independent sample.
    expected: Errors | None = field(repr=False)

    def bound(self, confidence: float, repeats: float = 1) -> float:
        """The one-sided lower bound. With `repeats`, as if there were that many times the samples."""
        if self.lacking:
            return 0.0
        best = max(lower_bound(errors, confidence, repeats) for errors in (self.errors, self.expected) if errors)
        unseen = self.errors.most * unseen_share(self.spread * len(self.errors.lost) * repeats, confidence)
        return max(min(best, 1 - float(unseen), self.fidelity, self.elsewhere), 0)


@dataclass(frozen=True)
class Quality:
    """How a model fared. The worst output counts."""

    outputs: Sequence[OutputQuality]
    divergence: float  # Smoother than fidelity, so it tells close candidates apart on few samples.
    samples: int
    independent: int
    metric: Scored | None

    @property
    def worst(self) -> OutputQuality:
        return min(self.outputs, key=lambda output: output.fidelity)

    @property
    def fidelity(self) -> float:
        return self.worst.fidelity

    def bound(self, confidence: float) -> float:
        return min(output.bound(confidence) for output in self.outputs)

    @property
    def interval(self) -> tuple[float, float]:
        """Two-sided, at 95%."""
        return self.bound(0.975), max(upper_bound(self.worst.errors, 0.975), self.fidelity)


def _blocks(errors: Errors) -> np.ndarray:
    """A stream's errors come in runs. Each run is one piece of evidence."""
    lost = errors.lost[:, errors.shares.argmax()].clip(max=1e30)
    lost = lost - lost.mean()
    correlation = float(np.clip(lost[1:] @ lost[:-1] / (lost @ lost + 1e-300), 0, 0.95))
    return np.arange(len(lost)) // round((1 + correlation) / (1 - correlation))


class _Rows:
    """The samples that a model was run on, in order, and what each counts for."""

    def __init__(self, samples: Samples, indices: Sequence[int], held_out: np.ndarray, unseen: np.ndarray) -> None:
        self.held_out = np.isin(indices, held_out)
        self.groups = samples.groups[indices]
        steering = np.setdiff1d([*samples.fit, *samples.choose], [*held_out, *unseen])
        self.evidence = self.held_out & ~np.isin(self.groups, samples.groups[steering])
        self._stream = bool(samples.interface.states)

    @property
    def evidence_groups(self) -> np.ndarray:
        """Of the held-out samples, with -1 for one whose group is in another split too."""
        return np.where(self.evidence, self.groups, -1)[self.held_out]

    def independent(self, errors: Errors) -> Errors:
        grouped = errors[self.evidence].by_group(self.groups[self.evidence])
        return grouped.by_group(_blocks(grouped)) if self._stream and len(grouped.lost) else grouped

    def quality(self, outputs: tuple[str, ...], kind: str, comparison: Comparison) -> OutputQuality:
        errors = comparison.errors
        ceiling = comparison.ceiling
        others = ~self.held_out
        if comparison.members is not None:
            shown = upper_bound(comparison.members.by_group(self.groups), DAMAGE_CONFIDENCE, MEMBER_ALLOWANCE)
            ceiling = min(ceiling, shown)
        elsewhere = upper_bound(errors[others].by_group(self.groups[others]), DAMAGE_CONFIDENCE)
        everywhere = errors.by_group(self.groups)
        return OutputQuality(
            outputs,
            kind,
            min(errors[self.held_out].by_group(self.groups[self.held_out]).kept, ceiling),
            ceiling,
            min(elsewhere, everywhere.kept),
            comparison.lacking,
            float(everywhere.effective_counts.min()) / len(everywhere.lost),
            self.independent(errors),
            comparison.expected and self.independent(comparison.expected),
        )

    def summary(self, qualities: Sequence[OutputQuality], divergence: float, metric: Scored | None) -> Quality:
        independent = min(len(quality.errors.lost) for quality in qualities)
        return Quality(qualities, divergence, int(self.held_out.sum()), independent, metric)


class Judge:
    """Compares any model's outputs with the original's, each output by its kind."""

    def __init__(self, reference: Reference, kinds: Mapping[str, OutputKind], metric: Metric | None = None) -> None:
        assert reference.samples is not None
        self._reference = reference
        self._samples = reference.samples
        self._metric = metric
        self._kinds = [kind for kind in {kind.outputs: kind for kind in kinds.values()}.values() if kind.tally()]
        if not self._kinds:
            raise InputError("Every output of the model is a state, so nothing can be judged; correct --outputs.")
        self._task = None if metric else find_task(reference, kinds)
        self._measured: dict[int, Any] = {}  # The original's measures, by sample.

    def _runs(self, runner: Runner, indices: np.ndarray) -> Iterator[tuple[int, Pair, Any, Pair | None]]:
        """Each sample with its outputs and its label for the task and, if the model is random, a second run of both."""
        reference = self._reference
        ours, ours_again, theirs_again = *(Rollout(runner, reference.interface) for _ in range(2)), reference.rollout()
        for batch, theirs in reference.over(indices):
            again = list(zip(ours_again(batch), theirs_again(batch), strict=True)) if reference.is_random else None
            for at, result in enumerate(ours(batch)):
                given = None if batch.given_labels is None else batch.given_labels[at : at + 1]
                labels = batch.given_labels if batch.labels is None else batch.labels
                yield (
                    batch.indices[at],
                    Pair(result, theirs[at], given),
                    None if labels is None else labels[at],
                    Pair(*again[at], None) if again else None,
                )

    def _measures(self, index: int, pair: Pair, label: Any) -> tuple[Any, Any]:
        assert self._task is not None
        if index not in self._measured or self._reference.is_random or self._reference.interface.states:
            self._measured[index] = self._task.measure(pair.theirs, label)
        return self._task.measure(pair.ours, label), self._measured[index]

    def assess(
        self, runner: Runner, held_out: np.ndarray, others: Sequence[np.ndarray] = (), unseen: np.ndarray = NO_SAMPLES
    ) -> Quality:
        """Damage on the `others` counts against the model too, but they vouch for nothing.

        Neither does a held-out sample whose group steered the model: all that fit and choose, except the `unseen`.
        """
        tallies = [self._tally(kind) for kind in self._kinds]
        order = []
        pairs = []
        measures = []
        for indices in (*others, held_out):
            for index, pair, label, again in self._runs(runner, indices):
                order.append(index)
                for tally in tallies:
                    tally.add(pair.ours, pair.theirs)
                    if isinstance(tally, RandomTally) and again:
                        tally.add_second_runs(again.ours, again.theirs)
                if indices is held_out and self._samples.labelled[index]:
                    if self._metric:
                        pairs.append(pair)
                    elif self._task:
                        measures.append(self._measures(index, pair, label))
        rows = _Rows(self._samples, order, held_out, unseen)
        comparisons = [tally.result(rows.held_out) for tally in tallies]
        qualities = [
            rows.quality(kind.outputs, kind.name, found) for kind, found in zip(self._kinds, comparisons, strict=True)
        ]
        metric: Scored | None = None
        groups = rows.evidence_groups[self._samples.labelled[order][rows.held_out]]
        if self._metric and pairs:
            metric = CustomScore(self._metric, self._reference.interface.outputs, pairs, groups)
        elif self._task and measures:
            results, originals = zip(*measures, strict=True)
            metric = self._task.scored(results, originals, groups)
        return rows.summary(qualities, sum(found.divergence for found in comparisons), metric)

    def _tally(self, kind: OutputKind) -> Tally:
        tally, noise = kind.tally(), kind.tally()
        assert tally is not None and noise is not None
        return RandomTally(kind.outputs, tally, noise) if self._reference.is_random else tally


class LabelJudge:
    """Judges a classifier that has no original. Its fidelity is to the labels."""

    def __init__(self, samples: Samples, output: str) -> None:
        self._samples = samples
        self._output = output

    def assess(
        self, runner: Runner, held_out: np.ndarray, others: Sequence[np.ndarray] = (), unseen: np.ndarray = NO_SAMPLES
    ) -> Quality:
        """Only the held-out samples are run, since a network is expected to do better on the others."""
        choices = TopChoices()
        order = []
        counts = []
        for batch in self._samples.deployed(held_out):
            assert batch.labels is not None
            # With one label for a sequence, its last step counts.
            picks = runner(batch.feed)[0].argmax(-1).ravel()[-batch.labels.size :]
            choices.add(picks, batch.labels, np.zeros(picks.size, bool))
            counts.append((np.sum(picks != batch.labels.ravel()), picks.size))
            order.append(batch.indices[0])
        rows, wrong = _Rows(self._samples, order, held_out, unseen), single_part(*np.array(counts).T)
        comparison = choices.result(rows.held_out)
        metric = LabelScore("top-1 accuracy", (self._output,), wrong, wrong, rows.evidence_groups)
        return rows.summary([rows.quality((self._output,), "classes", comparison)], comparison.divergence, metric)
