"""How well a model's deployed outputs follow the original's, from 0 to 1, and the task's own metric."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir
from scipy.special import log_softmax

from compressnas.errors import InputError
from compressnas.graph.nodes import operator
from compressnas.graph.runtime import Feed
from compressnas.quality.heads import class_axis, final_softmax, softening
from compressnas.samples.dataset import Batch, Samples

Runner = Callable[[Feed], list[np.ndarray]]
Metric = Callable[[Any, Any], float]  # (outputs, labels) -> points; higher is better.
Run = tuple[Batch, list[np.ndarray]]

CACHED_BYTES = 200e6
MAX_ROLLOUT = 4096


@dataclass(frozen=True)
class Quality:
    fidelity: float
    interval: tuple[float, float]
    divergence: float  # Smoother than fidelity, so it tells close candidates apart on few samples.
    samples: int
    score: float | None  # The task's metric, and the original's on the same samples.
    original_score: float | None

    @property
    def drop(self) -> float:
        """In points of the task's metric, or else of fidelity."""
        if self.score is None or self.original_score is None:
            return 100 * (1 - self.fidelity)
        return self.original_score - self.score


def _interval(value: float, scores: np.ndarray) -> tuple[float, float]:
    reach = 1.96 * float(np.std(scores, ddof=min(1, len(scores) - 1)) / np.sqrt(len(scores)))
    return float(np.clip(value - reach, 0, 1)), float(np.clip(value + reach, 0, 1))


class _Variance:
    """The share kept of the variance across samples, each element centred."""

    def __init__(self) -> None:
        self._errors: list[float] = []
        self._sums: dict[tuple[int, ...], Any] = defaultdict(float)
        self._counts: Counter[tuple[int, ...]] = Counter()
        self._squares = 0.0
        self._origin: float | None = None

    def add(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        if ours.shape != theirs.shape:  # Detections come in varying numbers: a missing or extra one counts in full.
            shape = np.maximum(ours.shape, theirs.shape)
            ours, padded = (np.pad(x, [(0, n) for n in shape - x.shape]) for x in (ours, theirs))
        else:
            padded = theirs
        self._errors.append(float(np.square(np.where(ours == padded, 0, ours - padded)).sum()))
        self._sums[theirs.shape] = self._sums[theirs.shape] + theirs
        self._counts[theirs.shape] += 1
        self._squares += float(np.square(theirs).sum())

    def result(self) -> tuple[float, tuple[float, float], float]:
        shapes = np.array(list(self._sums))
        varying = tuple(np.flatnonzero(np.ptp(shapes, axis=0)))
        total = sum(own.sum(varying) if varying else own for own in self._sums.values())
        count = sum(n * np.prod([shape[axis] for axis in varying]) for shape, n in self._counts.items())
        variance = max(self._squares - np.square(total).sum() / max(count, 1), 1e-11 * self._squares, 1e-300)
        lost = np.nan_to_num(np.array(self._errors) * len(self._errors) / variance, nan=1e6, posinf=1e6).clip(max=1e6)
        value = float(np.clip(1 - lost.mean(), 0, 1))
        return value, _interval(value, lost), float(lost.mean())


class _Decisions:
    """Agreement on classes, corrected for chance (Cohen's kappa)."""

    def __init__(self) -> None:
        self._agreements: list[float] = []
        self._ours: Counter[int] = Counter()
        self._theirs: Counter[int] = Counter()

    def add(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        ours, theirs = ours.ravel(), theirs.ravel()
        for counts, picks in ((self._ours, ours), (self._theirs, theirs)):
            counts.update(dict(zip(*np.unique(picks, return_counts=True), strict=True)))
        shared, longer = sorted((len(ours), len(theirs)))
        self._agreements.append(1 - (longer - np.sum(ours[:shared] == theirs[:shared])) / max(longer, 1))

    @property
    def varied(self) -> bool:
        return len(self._theirs) > 1

    def result(self) -> tuple[float, tuple[float, float], float]:
        pairs = sum(count * self._ours[pick] for pick, count in self._theirs.items())
        chance = pairs / max(self._ours.total() * self._theirs.total(), 1) if self.varied else 0
        kappas = (np.array(self._agreements) - chance) / (1 - chance)
        value = float(np.clip(kappas.mean(), 0, 1))
        # Two imagined disagreements keep a short run without any from claiming certainty.
        return value, _interval(value, np.append(kappas, [0, 0])), 1 - value


class _Agreement:
    """Class scores, judged by their top-1 decisions."""

    def __init__(self, axis: int, probabilities: bool, temperature: float) -> None:
        self._axis, self._probabilities, self._temperature = axis, probabilities, temperature
        self._decisions, self._variance = _Decisions(), _Variance()
        self._divergences: list[float] = []

    def add(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        self._variance.add(ours, theirs)
        both = np.moveaxis(np.stack([ours, theirs]).astype(np.float32), self._axis + 1, -1)
        self._decisions.add(*np.where(np.isnan(both).any(-1), -1, both.argmax(-1)))
        logs = log_softmax((np.log(both + 1e-30) if self._probabilities else both) / self._temperature, axis=-1)
        self._divergences.append(float(2 * (np.exp(logs[1]) * (logs[1] - logs[0])).sum(-1).mean()))

    def result(self) -> tuple[float, tuple[float, float], float]:
        if not self._decisions.varied:  # Always one class: agreeing with that would take no skill.
            return self._variance.result()
        return *self._decisions.result()[:2], float(np.nan_to_num(np.mean(self._divergences), nan=1e6))


class Judge:
    def __init__(self, model: ir.Model, original: Runner, samples: Samples, metric: Metric | None) -> None:
        self._original, self._samples, self._metric = original, samples, metric
        self._cache: dict[bytes, list[list[np.ndarray]]] = {}
        first = list(islice(self._rollout(original, samples.fit), 16))
        states = set(samples.interface.states.values())
        self._axes: dict[int, int | None] = {}
        self._tallies: dict[int, Callable[[], _Variance | _Decisions | _Agreement]] = {}
        for index, value in enumerate(model.graph.outputs):
            outputs = [run[index] for _, run in first]
            if value.name in states or not isinstance(outputs[0], np.ndarray):
                continue
            axis = self._axes[index] = class_axis(value, outputs, first[0][0].labels)
            if any(np.isnan(output).any() for output in outputs):
                raise InputError(
                    f"The original gives NaN in '{value.name}' on these samples; check their preprocessing."
                )
            self._tallies[index] = _Decisions if outputs[0].dtype.name in ("int64", "int32", "bool") else _Variance
            if axis is not None:
                odds = operator(final_softmax(value)) == "Softmax"
                scores = [np.log(x.astype(np.float32) + 1e-30) if odds else x for x in outputs]
                self._tallies[index] = partial(_Agreement, axis, odds, softening(scores, axis))
        if not self._tallies:
            raise InputError("None of the model's outputs is a tensor; export it with plain tensor outputs.")
        self._scored = next((i for i, axis in self._axes.items() if self._labelled(*first[0], i, axis)), None)
        self.metric_name = "metric" if metric else None if self._scored is None else "top-1 accuracy"

    @staticmethod
    def _labelled(batch: Batch, outputs: list[np.ndarray], index: int, axis: int | None) -> bool:
        if batch.labels is None or axis is None:
            return False
        return batch.labels.size * outputs[index].shape[axis] == outputs[index].size

    def _rollout(self, runner: Runner, indices: Iterable[int]) -> Iterator[Run]:
        interface = self._samples.interface
        carried: Feed = {}
        for batch in self._samples.deployed(indices):
            batch = Batch(batch.feed | carried, batch.labels, batch.indices)
            outputs = runner(batch.feed)
            carried = {state: outputs[interface.outputs.index(name)] for state, name in interface.states.items()}
            yield batch, outputs

    def supply_states(self) -> None:
        """Give samples that came without states the ones that the original reaches on them, taken in order."""
        interface = self._samples.interface
        axes = {spec.name: spec.batch_axis for spec in interface.inputs if spec.name in interface.states}
        self._samples.fit = self._samples.fit[:MAX_ROLLOUT]
        found = {
            index: {
                name: batch.feed[name] if axis is None else batch.feed[name].take([position], axis)
                for name, axis in axes.items()
            }
            for batch, _ in self._rollout(self._original, [*self._samples.fit, *self._samples.choose])
            for position, index in enumerate(batch.indices)
        }
        self._samples.states = found

    def _reference(self, indices: np.ndarray) -> Iterator[list[np.ndarray]]:
        key, runs, size = indices.tobytes(), [], 0
        if key in self._cache:
            yield from self._cache[key]
            return
        for _, outputs in self._rollout(self._original, indices):
            size += sum(getattr(output, "nbytes", 0) for output in outputs)
            runs += [outputs] if size < CACHED_BYTES else []
            yield outputs
        if size < CACHED_BYTES:
            self._cache[key] = runs

    def _hits(self, batch: Batch, outputs: list[np.ndarray]) -> np.ndarray:
        assert self._scored is not None and batch.labels is not None
        picks = outputs[self._scored].argmax(self._axes[self._scored])
        return (picks.reshape(batch.labels.shape) == batch.labels)[: len(batch.indices)].ravel()

    def check_labels(self) -> None:
        if self._scored is None or self._metric:
            return
        runs = self._rollout(self._original, self._samples.fit[:128])
        hits, classes = [], 2
        for batch, outputs in runs:
            hits.append(self._hits(batch, outputs))
            classes = outputs[self._scored].shape[self._axes[self._scored] or 0]
            if len(hits) == 24 and np.concatenate(hits).mean() > 0.4 + 0.8 / classes:
                return
        right, chance = np.concatenate(hits), 1 / classes
        if right.mean() < min(chance + max(0.03, 2.5 * (chance * (1 - chance) / len(right)) ** 0.5), (1 + chance) / 2):
            raise InputError(
                f"The original model gets {right.mean():.0%} of the labels right, which is near chance: "
                "the preprocessing or the class order is probably wrong; correct it, or leave the labels out."
            )

    def assess(self, runner: Runner, indices: np.ndarray) -> Quality:
        tallies = {index: make() for index, make in self._tallies.items()}
        collected: list[tuple[Any, ...]] = []
        for theirs, (batch, ours) in zip(self._reference(indices), self._rollout(runner, indices), strict=True):
            for index, tally in tallies.items():
                for pair in zip(
                    self._each_sample(batch, ours[index]), self._each_sample(batch, theirs[index]), strict=True
                ):
                    tally.add(*pair)
            if self._metric:
                labels = None if batch.labels is None else batch.labels[: len(batch.indices)]
                collected.append(
                    (*([np.concatenate(self._each_sample(batch, x)) for x in run] for run in (ours, theirs)), labels)
                )
            elif self._scored is not None:
                collected.append((self._hits(batch, ours), self._hits(batch, theirs)))
        results = [tally.result() for tally in tallies.values()]
        fidelity, interval, _ = min(results)
        return Quality(fidelity, interval, sum(result[2] for result in results), len(indices), *self._scores(collected))

    def _each_sample(self, batch: Batch, output: np.ndarray) -> list[np.ndarray]:
        size = self._samples.interface.fixed_batch or 1
        return (
            np.split(output, size)[: len(batch.indices)]
            if size > 1 and output.shape[:1] == (size,)
            else [np.atleast_1d(output)]
        )

    def _scores(self, collected: Sequence[tuple[Any, ...]]) -> tuple[float | None, float | None]:
        if not collected:
            return None, None
        ours, theirs, *rest = zip(*collected, strict=True)
        if self._metric is None:
            return 100 * float(np.concatenate(ours).mean()), 100 * float(np.concatenate(theirs).mean())
        labels = None if rest[0][0] is None else _joined(rest[0])
        columns = ([_joined(column) for column in zip(*runs, strict=True)] for runs in (ours, theirs))
        score, original = (float(self._metric(own[0] if len(own) == 1 else own, labels)) for own in columns)
        return score, original


class LabelJudge(Judge):
    """For a network that has no original: its fidelity is to the labels."""

    def __init__(self, model: ir.Model, runner: Runner, samples: Samples) -> None:
        super().__init__(model, runner, samples, None)
        self.metric_name = "top-1 accuracy"

    def assess(self, runner: Runner, indices: np.ndarray) -> Quality:
        decisions, hits = _Decisions(), []
        for batch, (scores,) in self._rollout(runner, indices):
            assert batch.labels is not None
            # With one label for a sequence, its last step counts.
            picks = scores.argmax(-1).ravel()[-batch.labels.size :]
            decisions.add(picks, batch.labels)
            hits.append(picks == batch.labels.ravel())
        accuracy = 100 * float(np.concatenate(hits).mean())
        return Quality(*decisions.result(), len(indices), accuracy, accuracy)


def _joined(arrays: Sequence[np.ndarray]) -> Any:
    return np.concatenate(arrays) if len({array.shape[1:] for array in arrays}) == 1 else list(arrays)
