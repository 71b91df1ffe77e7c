"""The verifying samples on which a result differs most from the original."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from compressnas.core.answers import Backdrop, Contrast, Names, contrast
from compressnas.core.model import LoadedModel
from compressnas.graph.interface import Interface
from compressnas.graph.runtime import Feed, Runner
from compressnas.quality.judge import OutputQuality, Quality
from compressnas.quality.reference import Rollout
from compressnas.reporting import pictures
from compressnas.samples.annotations.transcripts import alphabet
from compressnas.samples.dataset import Samples
from compressnas.samples.preprocess import class_numbers

SHOWN = 4
SECONDS = 0.7  # For running samples again. The first one always runs.
MOST_GROUPS, FIRST_OF_A_GROUP = 32, 3
CHANNELS = (1, 3, 4)
LEAST_SIDE = 4
LONGEST_TEXT = 500


@dataclass(frozen=True)
class Difference:
    """One sample with both models' answers: the entry of `report.json`, and JPEG files by their captions."""

    record: dict[str, Any]
    pictures: dict[str, bytes] = field(repr=False)


@dataclass(frozen=True)
class _Finding:
    """A sample that was run again, and on which the answers differ."""

    index: int
    output: OutputQuality
    loss: float  # Of its group, by the judge.
    contrast: Contrast


def _names(loaded: LoadedModel, samples: Samples) -> Names:
    metadata = loaded.original.metadata_props
    stated = {number: name for name, number in class_numbers(metadata).items()}
    assumed = samples.class_names or map(repr, samples.vocabulary or "")
    characters = samples.alphabet or alphabet(metadata, None) or ()
    return Names(stated or dict(enumerate(assumed)), characters)


def _backdrop(feed: Feed, interface: Interface) -> Backdrop | None:
    """From the first input that has the shape of a picture."""
    for spec in interface.inputs:
        array = feed[spec.name]
        if array.ndim == 4:
            array = array.take(0, spec.batch_axis or 0)
        if array.ndim != 3 or spec.name in interface.states or not {array.shape[0], array.shape[2]} & {*CHANNELS}:
            continue
        channels_last = array.shape[0] not in CHANNELS
        pixels = array if channels_last else array.transpose(1, 2, 0)
        height, width = pixels.shape[:2]
        if min(height, width) >= LEAST_SIDE:
            return Backdrop(pictures.thumbnail(pixels), width, height, channels_last)
    return None


def _text(samples: Samples, index: int, feed: Feed) -> str | None:
    if samples.sentences:
        return samples.sentences[index][:LONGEST_TEXT]
    if not samples.vocabulary:
        return None
    tokens = next(array for name, array in feed.items() if name not in samples.interface.states)
    return "".join(samples.vocabulary[token] for token in tokens.ravel()[:LONGEST_TEXT])


class DifferenceFinder:
    """Runs the samples that the judge found worst again, since keeping every output would take gigabytes."""

    def __init__(self, loaded: LoadedModel, runner: Runner, held_out: np.ndarray, unseen: np.ndarray) -> None:
        """The arguments are those that the judge had."""
        assert loaded.samples is not None
        self._loaded = loaded
        self._samples = samples = loaded.samples
        self._runner = runner
        self._held_out = held_out
        self._names = _names(loaded, samples)
        # The judge's errors have a row for each group that steered nothing, in this order.
        steering = np.setdiff1d([*samples.fit, *samples.choose], [*held_out, *unseen])
        self._groups = np.setdiff1d(samples.groups[held_out], samples.groups[steering])

    def _suspects(self, output: OutputQuality) -> dict[int, float]:
        """Samples with their groups' losses, the worst first. A stream must run in its order, from its start."""
        if self._samples.interface.states or not len(self._groups):
            return dict.fromkeys(self._held_out.tolist(), 0.0)
        errors = output.errors
        losses = (errors.lost.clip(max=1e30) / errors.stake.sum(0).clip(min=1e-30)).max(1)
        first: dict[int, float] = {}
        later: dict[int, float] = {}  # So that one long recording cannot take all the time.
        for row in np.argsort(-losses, kind="stable")[: min(MOST_GROUPS, np.sum(losses > 0))]:
            members = self._held_out[self._samples.groups[self._held_out] == self._groups[row]].tolist()
            first |= dict.fromkeys(members[:FIRST_OF_A_GROUP], float(losses[row]))
            later |= dict.fromkeys(members[FIRST_OF_A_GROUP:], float(losses[row]))
        return first | later

    def _findings(self, output: OutputQuality, deadline: float) -> Iterator[_Finding]:
        kind, suspects = self._loaded.kinds[output.outputs[0]], self._suspects(output)
        rollout = Rollout(self._runner, self._samples.interface)
        losses: dict[int, float] = {}  # Of the groups that have a finding.

        def may_be_shown(index: int) -> bool:
            return len(losses) < SHOWN or suspects[index] >= sorted(losses.values())[-SHOWN]

        for batch, originals in self._loaded.reference.over(filter(may_be_shown, suspects)):
            for index, original, result in zip(batch.indices, originals, rollout(batch), strict=True):
                if found := contrast(kind, (original, result), self._names):
                    losses[self._samples.groups[index]] = suspects[index]
                    yield _Finding(index, output, suspects[index], found)
            if time.monotonic() > deadline:
                return

    def _shown(self, finding: _Finding) -> Difference:
        feed, found = self._samples.one(finding.index)[0], finding.contrast
        record = {
            "index": finding.index,
            "name": self._samples.names[finding.index] if self._samples.names else f"sample {finding.index}",
            "text": _text(self._samples, finding.index, feed),
            "output": ", ".join(finding.output.outputs),
            "kind": finding.output.kind,
            "original": found.words[0][:LONGEST_TEXT],
            "result": found.words[1][:LONGEST_TEXT],
        }
        if (backdrop := _backdrop(feed, self._samples.interface)) is None:
            return Difference(record, {})
        drawn = found.draw(backdrop) if found.draw else {"Sample": backdrop.image}
        return Difference(record, {caption: pictures.jpeg(image) for caption, image in drawn.items()})

    def worst(self, quality: Quality) -> list[Difference]:
        """Those of the worst output come first, and each group of alike samples gives one at most."""
        if self._loaded.reference.is_random:  # It differs even from itself.
            return []
        deadline = time.monotonic() + SECONDS
        chosen: dict[int, _Finding] = {}
        for output in sorted(quality.outputs, key=lambda output: output.fidelity):
            findings = self._findings(output, deadline)
            for finding in sorted(findings, key=lambda found: (found.loss, found.contrast.gap), reverse=True):
                chosen.setdefault(self._samples.groups[finding.index], finding)
            if len(chosen) >= SHOWN or time.monotonic() > deadline:
                break
        return [self._shown(finding) for finding in list(chosen.values())[:SHOWN]]
