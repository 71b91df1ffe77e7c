"""Classes: scores that compete, independent flags, or the chosen class itself."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from compressnas.quality.decisions import SURE, Presences, TopChoices, by_margins
from compressnas.quality.heads import Head
from compressnas.quality.kinds.base import Comparison, OutputKind, Tally, TaskMetric
from compressnas.quality.kinds.regression import LARGEST_LOGIT, as_table
from compressnas.quality.outputs import Context, Output, Outputs
from compressnas.quality.scores import Scores, flags_head
from compressnas.quality.variance import Parts, VarianceTally, plain_head

CLASS_NAME = re.compile(r"logit|class|prob", re.IGNORECASE)
FEWEST_UNNAMED_CLASSES = 5  # Fewer values cannot show whether one of them stands out.
STANDING_OUT = 1.35  # The top score's distance from the mean, over the lowest one's. Quantities have about 1.
DECISIVE = 0.9


def _behaves_like_logits(rows: np.ndarray) -> bool:
    """Trained class scores single out one class, a different one for different samples, without being huge."""
    if rows.shape[1] < FEWEST_UNNAMED_CLASSES or not 0 < -rows.min() < LARGEST_LOGIT or rows.max() > LARGEST_LOGIT:
        return False
    decisive = np.median(softmax(rows, 1).max(1)) > 0.3 + 0.8 / rows.shape[1]
    deviations = rows - rows.mean(1, keepdims=True)
    stands_out = np.median(deviations.max(1) + STANDING_OUT * deviations.min(1)) > 0
    return bool(decisive and stands_out and len(np.unique(rows.argmax(1))) >= 3)


def _class_axis(output: Output, context: Context, stated: bool) -> int | None:
    if (axis := output.decision_axis) is not None or (axis := context.labelled_axis(output)) is not None:
        return axis if output.shape[axis] > 1 else None
    wide = [axis for axis, size in enumerate(output.shape) if size > 1]
    if not wide:
        return None
    if output.sums_to_one(wide[-1]):
        return wide[-1]
    if output.from_sigmoid:
        return None
    if stated or (output.from_linear_layer and CLASS_NAME.search(output.name)):
        return wide[-1]
    return wide[-1] if output.from_linear_layer and _behaves_like_logits(output.rows(wide[-1])) else None


class _ScoresTally(Tally):
    """Compares competing scores by their top choice."""

    def __init__(self, name: str, scores: Scores, parts: Parts) -> None:
        self._name = name
        self._scores = scores
        self._choices = TopChoices()
        self._values = VarianceTally(name, parts)
        self._divergences: list[float] = []
        self._confidences: list[float] = []
        self._margins: list[list[float]] = []  # Ours and theirs, while each sample has one decision.

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        scores = self._scores
        result = ours[self._name]
        original = theirs[self._name]
        confidence = softmax(scores.logits(original), 1).max(1)
        self._choices.add(scores.choices(result), scores.choices(original), confidence >= SURE)
        self._values.add(ours, theirs)
        self._divergences.append(scores.divergence(result, original))
        self._confidences.append(float(confidence.mean()))
        if len(confidence) == 1 and result.shape == original.shape:
            both, top = [scores.logits(array)[0] for array in (result, original)], int(original.argmax())
            self._margins.append([float(logits[top] - np.delete(logits, top).max()) for logits in both])

    def result(self, held_out: np.ndarray) -> Comparison:
        choices = self._choices.result(held_out)
        if choices.lacking:  # Agreeing on one class takes no skill. An unsure model may be all in its scores.
            decisive = np.median(self._confidences) > DECISIVE
            return replace(self._values.result(held_out), lacking=choices.lacking if decisive else None)
        expected = None
        if len(self._margins) == len(held_out):
            ours, theirs = np.array(self._margins).T
            expected = by_margins(choices.errors, ours, theirs, held_out)
        return replace(choices, divergence=float(np.array(self._divergences)[held_out].mean()), expected=expected)


class FlagsTally(Tally):
    """Compares independent scores by the side of their threshold that they fall on."""

    def __init__(self, name: str, axis: int | None, threshold: float, parts: Parts) -> None:
        self._name = name
        self._axis = axis
        self._threshold = threshold
        self._presences = Presences()
        self._values = VarianceTally(name, parts)
        self._decisive: list[float] = []

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        result, original = (as_table(run[self._name], self._axis) for run in (ours, theirs))
        self._presences.add_flags(result > self._threshold, original > self._threshold)
        self._values.add(ours, theirs)
        reach = DECISIVE - 0.5 if self._threshold else np.log(DECISIVE / (1 - DECISIVE))
        self._decisive.append(float(np.mean(np.abs(original - self._threshold) > reach)))

    def result(self, held_out: np.ndarray) -> Comparison:
        flags, values = self._presences.result(held_out, has_background=False), self._values.result(held_out)
        if np.mean(self._decisive) < 0.5:  # Values that mostly lie between the two answers are quantities.
            return values
        return replace(values, lacking=flags.lacking) if flags.lacking else replace(flags, divergence=values.divergence)


class _ChoicesTally(Tally):
    """Compares outputs that are themselves the classes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._choices = TopChoices()

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        self._choices.add(ours[self._name], theirs[self._name])

    def result(self, held_out: np.ndarray) -> Comparison:
        result = self._choices.result(held_out)
        # An integer that never changes, such as a size, is no answer to any question.
        return replace(result, lacking=None)


@dataclass(frozen=True)
class Classes(OutputKind):
    """Decisions among classes, judged by agreement with the original's beyond chance."""

    name = "classes"
    outputs: tuple[str, ...]
    shape: tuple[int, ...]
    scores: Scores | None = None  # Set for competing scores.
    threshold: float | None = None  # Set for independent flags.
    parts: Parts | None = None  # Set for both.

    @classmethod
    def detect(cls, output: Output, context: Context, stated: bool = False) -> Self | None:
        names = (output.name,)
        if not output.is_real:
            return cls(names, output.shape)
        parts = Parts.of(output, None)
        if (axis := _class_axis(output, context, stated)) is not None:
            return cls(names, output.shape, Scores.of(output, axis, context.sample_count), parts=parts)
        if output.from_sigmoid or (stated and output.within_unit_range):
            return cls(names, output.shape, threshold=0.5, parts=Parts.of(output, len(output.shape) - 1))
        named = output.from_linear_layer and CLASS_NAME.search(output.name)
        return cls(names, output.shape, threshold=0.0, parts=parts) if stated or named else None

    def tally(self) -> Tally:
        (name,) = self.outputs
        if self.scores and self.parts:
            return _ScoresTally(name, self.scores, self.parts)
        if self.threshold is not None and self.parts:
            return FlagsTally(name, self.parts.axis, self.threshold, self.parts)
        return _ChoicesTally(name)

    def head(self, matched: Output) -> Head:
        if self.scores:
            return self.scores.head(matched, self.name)
        return flags_head(matched, self.name) if self.threshold else plain_head(matched, self.name)

    def _answers(self, outputs: Outputs) -> np.ndarray:
        array = outputs[self.outputs[0]]
        if self.scores:
            return self.scores.choices(array)
        return array if self.threshold is None else array > self.threshold

    def metric(self, label: np.ndarray) -> TaskMetric | None:
        classes = self.shape[self.scores.axis] if self.scores else 1
        if label.dtype.kind not in "iub" or label.size * classes != np.prod(self.shape):
            return None
        if self.scores:
            return TaskMetric("top-1 accuracy", classes)
        return TaskMetric("accuracy", 2) if self.threshold is not None else None

    def against_label(self, outputs: Outputs, label: np.ndarray) -> tuple[float, float]:
        answers = self._answers(outputs).ravel()
        wrong = np.sum(answers != label.ravel()) if answers.size == label.size else label.size
        return float(wrong), float(label.size)

    @property
    def class_count(self) -> float:
        if self.scores:
            return self.shape[self.scores.axis]
        return np.inf if self.threshold is None else self.shape[-1] + 1

    def classes_in(self, outputs: Outputs) -> set[object]:
        answers = self._answers(outputs)
        if self.threshold is None:
            return set(answers.ravel().tolist())
        return set(np.nonzero(answers)[-1].tolist()) or {"none"}
