"""Frames of class scores that are read as text, by dropping repeats and blanks (Graves et al., 2006)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from compressnas.quality.bounds import single_part
from compressnas.quality.heads import Head, ScoresHead
from compressnas.quality.kinds.base import Comparison, OutputKind, Tally, TaskMetric
from compressnas.quality.outputs import Context, Output, Outputs
from compressnas.quality.scores import Scores

FEWEST_FRAMES, FEWEST_SYMBOLS = 8, 3
LEAST_BLANK_SHARE = 0.25
LONGEST_PEAK = 3  # Frames, on average. Labels of single frames, as of speech and silence, last far longer.
CHARACTER_ACCURACY = "character accuracy"
WORD_START = "\u2581"  # How SentencePiece spells a space.
ONE_TEXT = "the original reads the same text, or none, in every sample"


def edit_distance(first: np.ndarray, second: np.ndarray) -> int:
    steps = np.arange(len(second) + 1)
    row = steps
    for symbol in first:
        best = np.append(row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (second != symbol)))
        row = np.minimum.accumulate(best - steps) + steps  # Insertions.
    return int(row[-1])


def _collapsed(frames: np.ndarray, blank: int) -> np.ndarray:
    return frames[(np.diff(frames, prepend=blank) != 0) & (frames != blank)]


class _TextTally(Tally):
    """Compares decoded texts by their edit distance."""

    def __init__(self, kind: Ctc) -> None:
        self._kind = kind
        self._texts: list[tuple[np.ndarray, np.ndarray]] = []
        self._divergences: list[float] = []

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        kind, name = self._kind, self._kind.outputs[0]
        self._texts.append((kind.text(ours), kind.text(theirs)))
        self._divergences.append(kind.scores.divergence(ours[name], theirs[name]))

    def result(self, held_out: np.ndarray) -> Comparison:
        ours, theirs = zip(*self._texts, strict=True)
        edits = np.array(list(map(edit_distance, ours, theirs, strict=True)), float)
        lengths = np.maximum(list(map(len, ours)), list(map(len, theirs)))
        # Unrelated texts share some characters by chance, and those earn nothing.
        by_chance = sum(map(edit_distance, ours, [*theirs[1:], theirs[0]], strict=True))
        varied = any(not np.array_equal(text, theirs[0]) for text in theirs)
        share = min(by_chance / lengths.sum(), 1) if varied else 1
        divergence = float(np.array(self._divergences)[held_out].mean())
        return Comparison(single_part(edits, share * lengths), divergence, lacking=None if varied else ONE_TEXT)


@dataclass(frozen=True)
class Ctc(OutputKind):
    """Text, judged by the share of its characters that are kept, whichever frames they fall on."""

    name = "ctc"
    outputs: tuple[str, ...]
    scores: Scores
    blank: int

    @classmethod
    def detect(cls, output: Output, context: Context, stated: bool = False) -> Self | None:
        wide = [axis for axis, size in enumerate(output.shape) if size > 1]
        if not output.is_real or len(wide) != 2:
            return None
        axes = wide[::-1] if output.decision_axis is None else [output.decision_axis]
        reads_tokens = next(iter(context.feed.values())).dtype.kind in "iu" and context.image_size is None
        scored = output.decision_axis is not None or output.from_linear_layer
        if not stated and (reads_tokens or not scored or context.labelled_axis(output) is not None):
            return None
        for axis in axes:
            frames = [example.argmax(axis).ravel() for example in output.examples]
            counts = np.bincount(np.concatenate(frames))
            blank = int(counts.argmax())
            symbols = np.concatenate([_collapsed(choices, blank) for choices in frames])
            peaky = counts.sum() - counts[blank] <= LONGEST_PEAK * len(symbols)
            spaced = blank in (0, output.shape[axis] - 1) and counts[blank] >= LEAST_BLANK_SHARE * counts.sum()
            rich = len(frames[0]) >= FEWEST_FRAMES and len(np.unique(symbols)) >= FEWEST_SYMBOLS
            scores = Scores.of(output, axis, context.sample_count)
            if (peaky and spaced and rich and scores.temperature > 1) or (stated and axis == axes[-1]):
                return cls((output.name,), scores, blank)
        return None

    def text(self, outputs: Outputs) -> np.ndarray:
        return _collapsed(self.scores.choices(outputs[self.outputs[0]]).ravel(), self.blank)

    def symbols(self, alphabet: Sequence[str], outputs: Outputs) -> list[str] | None:
        """The text of each class, if the alphabet fits. It may leave out the blank and, as PaddleOCR's do, a space."""
        count = outputs[self.outputs[0]].shape[self.scores.axis]
        symbols = [symbol.replace(WORD_START, " ") for symbol in alphabet]
        if len(symbols) == count - 2:
            symbols.append(" ")
        if len(symbols) == count - 1:
            symbols.insert(self.blank, "")
        return symbols if len(symbols) == count else None

    def tally(self) -> Tally:
        return _TextTally(self)

    def head(self, matched: Output) -> Head:
        head = self.scores.head(matched, self.name)
        # Matching the scores of thousands of unseen characters would take the steps that the seen ones need.
        return replace(head, decisions_per_class=np.inf, blank=self.blank) if isinstance(head, ScoresHead) else head

    def metric(self, label: np.ndarray) -> TaskMetric | None:
        return TaskMetric(CHARACTER_ACCURACY) if label.dtype.kind in "iu" and label.ndim == 2 else None

    def against_label(self, outputs: Outputs, label: np.ndarray) -> tuple[float, float]:
        truth = label[(label >= 0) & (label != self.blank)]  # Either may be the padding.
        return edit_distance(self.text(outputs), truth), len(truth)

    @property
    def class_count(self) -> float:
        return np.inf

    def classes_in(self, outputs: Outputs) -> set[object]:
        return set(self.text(outputs).tolist())
