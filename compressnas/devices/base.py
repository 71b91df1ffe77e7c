"""What every target offers. Devices return raw times; the statistics are in `latency`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from compressnas.devices.board import Board
from compressnas.devices.capabilities import Capabilities
from compressnas.graph.runtime import Feed

Runner = Callable[[Feed], list[np.ndarray]]
Job = tuple[bytes, Feed]
ShapeRanges = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]  # Each input's least and greatest shape.

# For the `relative_error` of a target's outputs against this machine's, for one file. Rounding differs between them.
TOLERANCES = {"fp32": 0.02, "fp16": 0.08, "int8": 0.3}


def relative_error(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    """Of the worst output."""

    def one(own: np.ndarray, expected: np.ndarray) -> float:
        if own.size != expected.size:
            return np.inf
        own, expected = (
            np.nan_to_num(x.astype(np.float64).ravel(), nan=1e30).clip(-1e30, 1e30) for x in (own, expected)
        )
        return float(np.linalg.norm(own - expected) / (np.linalg.norm(expected) + 1e-12))

    return max((one(*pair) for pair in zip(ours, theirs, strict=True) if isinstance(pair[1], np.ndarray)), default=0)


class Identity(BaseModel):
    """Everything that a measured time depends on, besides the model."""

    model_config = ConfigDict(frozen=True)

    device: str
    runtime: str
    threads: int
    batch: int = 1
    power_mode: str | None = None

    @property
    def builds_engines(self) -> bool:
        """Then each new model may take minutes before it runs, and int8 must be symmetric."""
        return self.runtime.startswith("tensorrt")

    @property
    def stated_batch(self) -> int | None:
        return self.batch if self.batch > 1 else None

    def describe(self) -> str:
        parts = [self.device, self.runtime, f"{self.threads} thread{'s' * (self.threads > 1)}"]
        parts += [f"batch {self.batch}"] * (self.batch > 1)
        return ", ".join(parts + [f"power mode {self.power_mode}"] * bool(self.power_mode))


@dataclass(frozen=True)
class Kernel:
    """One kernel of a run, after the runtime's own fusions."""

    name: str
    operator: str
    ms: float


@dataclass(frozen=True)
class Engine:
    """The files that a runtime loads in place of the ONNX file, by their names in the output folder."""

    files: dict[str, bytes]
    record: dict[str, Any]  # What it is tied to, and how closely it follows the ONNX file.

    @property
    def content(self) -> bytes:
        return self.files["model.engine"]


class Device(ABC):
    identity: Identity
    board: Board
    most_checked: int | None = None  # Samples, where each one costs seconds.
    build_seconds = 0.0  # Spent on engines so far.
    shape_ranges: ShapeRanges = {}  # Set by the caller, for runtimes that must know them in advance.

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities:
        """What the runtime can do here. The first look may run a tiny model on the device."""

    @property
    def precisions(self) -> tuple[str, ...]:
        return self.capabilities.precisions

    @abstractmethod
    def load(self, model: bytes, feed: Feed) -> Runner:
        """`feed` has the shapes to optimise for."""

    @abstractmethod
    def time(self, jobs: Sequence[Job], seconds: float) -> np.ndarray:
        """Milliseconds as [round, job]. The jobs take turns, so that drift touches them alike."""

    @abstractmethod
    def profile(self, job: Job, reference: Job) -> tuple[list[Kernel], list[np.ndarray]]:
        """The job's kernels in order, and some times of the job and of the reference, each running alone."""

    def engine(self, model: bytes, feed: Feed) -> Engine | None:
        """What ships beside the ONNX file."""
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.board.transport.close()
