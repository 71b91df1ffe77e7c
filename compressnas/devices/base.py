"""What every target offers. Devices return raw times; the statistics are in `latency`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel, ConfigDict

from compressnas.devices.board import Board
from compressnas.devices.capabilities import Capabilities
from compressnas.errors import TargetError
from compressnas.graph.nodes import ancestors
from compressnas.graph.runtime import Feed, Runner, open_session
from compressnas.graph.storage import from_bytes

type Job = tuple[bytes, Feed]
type ShapeRanges = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]  # Each input's least and greatest shape.

# For the `relative_error` of a target's outputs against this machine's, for one file. Rounding differs between them.
TOLERANCES = {"fp32": 0.02, "fp16": 0.08, "int8": 0.3}


def relative_error(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    """How far the worst output is from the expected one, relative to its norm."""

    def finite(array: np.ndarray) -> np.ndarray:
        return np.nan_to_num(array.astype(np.float64).ravel(), nan=1e30).clip(-1e30, 1e30)

    def error(found: np.ndarray, expected: np.ndarray) -> float:
        if found.size != expected.size:
            return np.inf
        return float(np.linalg.norm(finite(found) - finite(expected)) / (np.linalg.norm(finite(expected)) + 1e-12))

    return max((error(*pair) for pair in zip(ours, theirs, strict=True) if isinstance(pair[1], np.ndarray)), default=0)


def precision_of(model: ir.Model) -> str:
    """The lowest precision in a model, as a key of `TOLERANCES`."""
    if any(node.op_type.endswith(("QuantizeLinear", "QuantizeLSTM")) for node in model.graph.all_nodes()):
        return "int8"
    return "fp16" if any(value.dtype == ir.DataType.FLOAT16 for value in model.graph.initializers.values()) else "fp32"


def _is_selected(output: ir.Value) -> bool:
    """Rounding may change which rows such an output has, and their order. Only samples can judge it."""
    return any(node.op_type in ("NonMaxSuppression", "NonZero", "TopK") for node in ancestors([output]))


class Identity(BaseModel):
    """Everything that a measured time depends on, besides the model."""

    model_config = ConfigDict(frozen=True)

    device: str
    runtime: str
    threads: int
    batch: int = 1
    power_mode: str | None = None

    @classmethod
    def of(cls, board: Board, runtime: str, batch: int) -> Self:
        threads = board.transport.target.threads
        power_mode = board.state.first("power_mode") or None
        return cls(device=board.name, runtime=runtime, threads=threads, batch=batch, power_mode=power_mode)

    @property
    def stated_batch(self) -> int | None:
        return self.batch if self.batch > 1 else None

    def describe(self) -> str:
        parts = [self.device, self.runtime, "1 thread" if self.threads == 1 else f"{self.threads} threads"]
        if self.batch > 1:
            parts.append(f"batch {self.batch}")
        if self.power_mode:
            parts.append(f"power mode {self.power_mode}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Rounds:
    """The times of several jobs that took turns, each array indexed by round and job."""

    wall_ms: np.ndarray
    processor_ms: np.ndarray | None = None  # Only where a run keeps one core busy, so that the rest was waiting.

    def of_job(self, index: int) -> Rounds:
        processor_ms = None if self.processor_ms is None else self.processor_ms[:, [index]]
        return Rounds(self.wall_ms[:, [index]], processor_ms)


@dataclass(frozen=True)
class Kernel:
    """One kernel of a run, after the runtime's own fusions."""

    name: str
    ms: float
    conversion: bool = False  # It changes a tensor's type or layout, and computes no layer.
    serves_next: bool = False  # The conversion is made for the kernel after it.
    region: bool = False  # It computes a stretch of the graph, of which its name gives at most the ends.


@dataclass(frozen=True)
class Engine:
    """The files that a runtime loads in place of the ONNX file, by their names in the output folder."""

    files: dict[str, bytes]
    record: dict[str, Any]  # What it is tied to, and how closely it follows the ONNX file.


class Device(ABC):
    """A runtime on a board, which runs, times and profiles ONNX files."""

    identity: Identity
    board: Board
    most_checked: int | None = None  # Samples, where each one costs seconds.
    build_seconds = 0.0  # Spent on engines so far.
    shape_ranges: ShapeRanges = {}  # Set by the caller, for runtimes that must know them in advance.

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities:
        """What the runtime can do here. The first look may run a tiny model on the device."""

    @abstractmethod
    def load(self, model: bytes, feed: Feed) -> Runner:
        """`feed` has the shapes to optimise for."""

    @abstractmethod
    def time(self, jobs: Sequence[Job], seconds: float) -> Rounds:
        """The jobs take turns, so that drift touches them alike."""

    @abstractmethod
    def profile(self, job: Job, reference: Job) -> tuple[list[Kernel], list[Rounds]]:
        """The job's kernels in order, and some times of the job and of the reference, each running alone."""

    def engine(self, model: bytes, feed: Feed) -> Engine | None:
        """What ships beside the ONNX file."""
        return None

    def _engine_error(self, model: bytes, feed: Feed, precision: str) -> float | None:
        """How far the outputs here are from the ONNX file's, where any can be compared. Too far is an error."""
        outputs = from_bytes(model).graph.outputs
        compared = [precision == "fp32" or not _is_selected(output) for output in outputs]
        if not any(compared):
            return None
        expected = open_session(model, optimise=False).run(None, feed)
        found = self.load(model, feed)(feed)
        error = relative_error(list(compress(found, compared)), list(compress(expected, compared)))
        if not error <= TOLERANCES[precision]:
            raise TargetError(
                f"The {precision} engine's outputs are {error:.0%} off the ONNX file's, so it was not kept; "
                f"use a higher precision, or another version than {self.identity.runtime}."
            )
        return error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.board.transport.close()
