"""What every target offers. Devices return raw times; the statistics are in `latency`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from pydantic import BaseModel, ConfigDict

from compressnas.graph.runtime import Feed

Runner = Callable[[Feed], list[np.ndarray]]


class Identity(BaseModel):
    """Everything that a measured time depends on, besides the model."""

    model_config = ConfigDict(frozen=True)

    device: str
    runtime: str
    threads: int

    def describe(self) -> str:
        return f"{self.device}, {self.runtime}, {self.threads} thread{'s' * (self.threads > 1)}"


@dataclass(frozen=True)
class Kernel:
    """One kernel of a run, after the runtime's own fusions."""

    name: str
    operator: str
    ms: float


class Device(Protocol):
    identity: Identity
    precisions: tuple[str, ...]  # Below float32, those for which the runtime has kernels here.

    def load(self, model: bytes) -> Runner: ...

    def time(self, jobs: Sequence[tuple[bytes, Feed]], seconds: float) -> np.ndarray:
        """Milliseconds as [round, job]. The jobs take turns, so that drift touches them alike."""

    def profile(self, job: tuple[bytes, Feed], reference: tuple[bytes, Feed]) -> tuple[list[Kernel], np.ndarray]:
        """The job's kernels in order, and a few rounds of `time` for the job and the reference."""
