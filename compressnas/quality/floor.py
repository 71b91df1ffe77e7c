"""The least quality that a result may have, and whether the samples show that it has it."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compressnas.quality.judge import OutputQuality, Quality

DEFAULT_CONFIDENCE = 0.9
VERIFYING_SHARE, VERIFYING_SCALE = 0.6, 9.5  # Of few samples this share verifies; of many, this times their root.
FEWEST_VERIFYING = 22  # Fewer cannot show the default floor.
LEAST_CEILING = 0.5  # A metric that hardly notices a rare class does not excuse losing it.
MORE_SAMPLES = (1.25, 1.5, 2, 3, 4, 6, 10, 20, 50, 100)


def verifying_count(independent: int) -> int:
    """How many of so many independent samples are set aside to verify, where a floor must be shown."""
    return max(int(min(VERIFYING_SHARE * independent, VERIFYING_SCALE * independent**0.5)), FEWEST_VERIFYING)


@dataclass(frozen=True)
class Floor:
    """The least fidelity of every output, the most points that may be lost, and how sure of both a verdict must be."""

    min_fidelity: float
    max_drop: float | None
    confidence: float = DEFAULT_CONFIDENCE

    @property
    def needs_evidence(self) -> bool:
        return self.min_fidelity > 0 or self.max_drop is not None

    def least_fidelity(self, output: OutputQuality, quality: Quality) -> float:
        """Where no metric speaks of an output, the points that may be lost are those of its fidelity."""
        if self.max_drop is None or (quality.metric and output.outputs[0] in quality.metric.outputs):
            return self.min_fidelity
        return max(self.min_fidelity, 1 - self.max_drop / 100)

    def _allows(self, quality: Quality, fidelities: list[float], drop: float) -> bool:
        pairs = zip(quality.outputs, fidelities, strict=True)
        if any(fidelity < self.least_fidelity(output, quality) - 1e-9 for output, fidelity in pairs):
            return False
        if self.max_drop is None or quality.metric is None:
            return True
        keeps_classes = min(output.ceiling for output in quality.outputs) >= LEAST_CEILING
        return (keeps_classes or quality.metric.is_the_users) and drop <= self.max_drop + 1e-9

    def looks_met(self, quality: Quality, slack: float = 0.0) -> bool:
        """By the point estimates, with `slack` of fidelity to spare. Enough to choose by, never to grant a verdict."""
        fidelities = [max(min(output.fidelity, output.elsewhere) - slack, 0) for output in quality.outputs]
        return self._allows(quality, fidelities, quality.metric.drop + 100 * slack if quality.metric else 0)

    def is_shown(self, quality: Quality, repeats: float = 1) -> bool:
        """Whether the bounds clear the floor. With `repeats`, whether they would on that many times the samples."""
        fidelities = [
            output.bound(self.confidence, repeats) if self.least_fidelity(output, quality) > 0 else 0
            for output in quality.outputs
        ]
        bounded = quality.metric if self.max_drop is not None else None
        return self._allows(quality, fidelities, bounded.drop_bound(self.confidence, repeats) if bounded else 0)

    def samples_needed(self, quality: Quality) -> int | None:
        """Independent samples in all, with which the same result would be shown. None if no likely number would."""
        allowed = min(1 - self.min_fidelity, 1 if self.max_drop is None else self.max_drop / 100)
        if quality.independent:
            repeats = next((more for more in MORE_SAMPLES if self.is_shown(quality, more)), None)
            verifying = repeats and repeats * quality.independent
        else:  # Twice what a perfect result would need.
            verifying = 2 * math.log(1 - self.confidence) / math.log(1 - allowed) if 0 < allowed < 1 else None
        if verifying is None:
            return None
        total = max(verifying / VERIFYING_SHARE, (verifying / VERIFYING_SCALE) ** 2)
        step = 10 ** max(int(math.log10(total)) - 1, 1)
        return math.ceil(total / step) * step
