"""What every kind of output must be able to do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from compressnas.quality.bounds import Errors
from compressnas.quality.heads import Head
from compressnas.quality.outputs import Context, Output, Outputs


@dataclass(frozen=True)
class Comparison:
    """How one model's output compared with the original's, with a row for each sample."""

    errors: Errors
    divergence: float  # Smoother than the errors, so it tells close candidates apart on few samples.
    members: Errors | None = None  # Each class or channel alone, so that losing one of many is noticed.
    ceiling: float = 1.0  # Fidelity is at most this, whatever the errors say.
    expected: Errors | None = None  # A steadier estimate of the errors, from margins, where it can be trusted.
    lacking: str | None = None  # Why these samples cannot show anything, however many there are.


class Tally(ABC):
    """Takes the outputs of two models sample by sample, and compares them."""

    @abstractmethod
    def add(self, ours: Outputs, theirs: Outputs) -> None: ...

    @abstractmethod
    def result(self, held_out: np.ndarray) -> Comparison:
        """`held_out` marks the samples that steered no choice."""


@dataclass(frozen=True)
class TaskMetric:
    """The task's own score: 100 less the percentage of what is at stake that is lost."""

    name: str
    classes: int | None = None  # That a label picks from, which gives the level of chance.


class OutputKind(ABC):
    """What one output means, or several that belong together, and so how it is judged, priced and distilled."""

    name: ClassVar[str]
    outputs: tuple[str, ...]

    @classmethod
    @abstractmethod
    def detect(cls, output: Output, context: Context, stated: bool = False) -> Self | None:
        """None unless the output is clearly of this kind or, if the user `stated` so, can be read as it."""

    @abstractmethod
    def tally(self) -> Tally | None:
        """None for an output that is judged through the others."""

    @abstractmethod
    def head(self, matched: Output) -> Head:
        """For one of its outputs as recovery sees it, which is before any final softmax."""

    def metric(self, label: np.ndarray) -> TaskMetric | None:
        """None unless labels like this one speak of this output."""
        return None

    def against_label(self, outputs: Outputs, label: np.ndarray) -> tuple[float, float]:
        """What one sample loses of the metric, and what it has at stake. Called only if there is a metric."""
        return 0.0, 0.0

    @property
    def class_count(self) -> float:
        """The most that `classes_in` can find."""
        return 0

    def classes_in(self, outputs: Outputs) -> set[object]:
        """The classes that the model finds in one sample."""
        return set()
