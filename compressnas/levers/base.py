"""What a lever offers, and what it must be able to do."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compressnas.recovery.probes import Probe, Watched
from compressnas.recovery.student import Student

Findings = dict[str, np.ndarray]  # What the analysis learned. Plain arrays, so that it can be stored.


@dataclass(frozen=True)
class Choice:
    name: str
    levels: tuple[int, ...]  # From the original to the cheapest, in the lever's own unit.
    nodes: frozenset[str] = frozenset()  # Once all of these are gone, the choice no longer matters.


class Lever:
    """The analysis shows a lever two disjoint sets of probes: one to learn from, then one to price its levels on."""

    name: str
    choices: list[Choice]

    def watched(self) -> list[Watched]:
        return []

    def observe(self, probe: Probe) -> None:
        """Gather statistics."""

    def conclude(self) -> Findings:
        return {}

    def damage(self, probe: Probe) -> list[np.ndarray]:
        """For each choice and level, the divergence that it would cause, summed over the probe's samples."""
        return [np.zeros(len(choice.levels)) for choice in self.choices]

    def apply(self, student: Student, amounts: Sequence[int], findings: Findings | None) -> None:
        """Edit the student. Without findings only its shape counts: it is built to be timed."""
