"""What a lever offers, and what it must be able to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
import onnx_ir as ir

from compressnas.channels.coupling import Coupling
from compressnas.graph.interface import Interface
from compressnas.graph.runtime import Feed, Trace
from compressnas.latency.layers import Layer
from compressnas.levers.effects import Effect
from compressnas.quality.kinds.base import OutputKind
from compressnas.recovery.probes import Probe, Watched
from compressnas.recovery.student import Student
from compressnas.training.augment import View
from compressnas.training.teacher import Teacher

type Findings = dict[str, np.ndarray]  # What the analysis learned. Plain arrays, so that it can be stored.
type Damage = list[np.ndarray]  # For each choice, the divergence that each of its levels would cause.


class Original(Protocol):
    """The parts of a loaded model that a lever reads."""

    interface: Interface
    feed: Feed

    @property
    def model(self) -> ir.Model: ...

    @property
    def seen(self) -> Trace: ...

    @property
    def layers(self) -> list[Layer]: ...

    @property
    def coupling(self) -> Coupling: ...

    @property
    def resized_feeds(self) -> Sequence[Feed]: ...

    @property
    def kinds(self) -> Mapping[str, OutputKind]: ...


@dataclass(frozen=True)
class Hardware:
    """The facts about the target that shape the levers' choices."""

    width_steps: Mapping[str, int] = field(default_factory=dict)
    precision: str | None = None  # The low precision on offer.
    symmetric: bool = False  # Whether its int8 has no zero points.


@dataclass(frozen=True)
class Choice:
    """One decision of a plan, which picks one of the levels."""

    name: str
    levels: tuple[int, ...]  # From the original to the cheapest, in the lever's unit.
    nodes: frozenset[str] = frozenset()  # Once all of these are gone, the choice no longer matters.
    depends_on: int | None = None  # The lever's choice that must leave its first level for this one to matter.
    searched_alone: bool = False  # It changes every layer at once, so each of its levels gets a search of its own.
    nested_from: int | None = None  # From this level on, a later level's weights are slices of an earlier one's.


class Lever:
    """One way to make a model faster: its choices, their effects on the layers, their prices, and the edit itself.

    The analysis shows a lever two disjoint sets of probes: one to learn from, then one to price its levels on.
    """

    name: ClassVar[str]
    variants: ClassVar[int] = 0  # How many more models must be timed for a table to cover its choices.
    lasting: ClassVar[float] = 1.0  # How much of its priced damage recovery leaves, beside other levers'.
    lasting_in_detectors: ClassVar[float | None] = None  # If it differs: few images teach a detector little.
    coarse: ClassVar[bool] = False  # One choice can overshoot a goal by far, so such a plan must win a trial.
    learns: ClassVar[bool] = False  # It has `observe` and `conclude`.
    priced_by_running: ClassVar[bool] = False  # Its changes are too large for probes.
    reshapes: ClassVar[bool] = True  # It leaves something for the refit and distillation to recover.

    def __init__(self, original: Original, hardware: Hardware) -> None:
        """A lever that does not apply to the model, or to the target, has no choices."""
        self.choices: list[Choice] = []

    def effects(self) -> Sequence[Effect]:
        """What each choice does to the layers."""
        return []

    def variant(self, number: int, spread: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Its levels in the numbered model that is timed for the table. `spread` has levels near that model's size."""
        return np.zeros_like(spread)

    def watched(self) -> list[Watched]:
        return []

    def forget(self) -> None:
        """Start gathering statistics afresh."""

    def observe(self, probe: Probe) -> None:
        """Gather statistics."""

    def conclude(self) -> Findings:
        return {}

    def price(self, probe: Probe) -> Damage:
        """Summed over the probe's samples."""
        return [np.zeros(len(choice.levels)) for choice in self.choices]

    def price_by_running(self, teacher: Teacher, view: View, seconds: float, findings: Findings) -> Damage:
        """A mean over the samples that there was time for. What it learns on the way goes into `findings`."""
        return [np.zeros(len(choice.levels)) for choice in self.choices]

    def apply(self, student: Student, amounts: Sequence[int], findings: Findings | None) -> None:
        """Edit the student. Without findings only its shape counts: it is built to be timed."""

    def changes(self, levels: Mapping[int, int]) -> list[dict[str, Any]]:
        """The report's entries, given the level of each choice that matters."""
        moved = [(self.choices[index], level) for index, level in levels.items() if level]
        return [
            {"lever": self.name, "at": choice.name, "from": choice.levels[0] or None, "to": choice.levels[level]}
            for choice, level in moved
        ]
