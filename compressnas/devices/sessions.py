"""What the runtimes share that keep models loaded in an agent's slots, in this process or on another device."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from compressnas.devices.agent import Slots
from compressnas.devices.base import Device, Engine, Job, Kernel, Rounds, precision_of
from compressnas.devices.board import Board
from compressnas.devices.remote import RemoteSessions
from compressnas.errors import InputError, ModelRefused, TargetError, first_line
from compressnas.graph.builder import Builder
from compressnas.graph.runtime import RUNTIME_ERRORS, Feed, Runner
from compressnas.graph.storage import from_bytes

PROFILED_SECONDS = 0.03
PROBE_WIDTH = 32
LOADED = 0  # The slot of the model whose outputs are wanted. Those being timed follow it.


class SessionDevice(Device):
    """A device whose runtime loads a model in moments, so that several models can be timed in turns."""

    def __init__(self, board: Board, slots: type[Slots], on_cpu: bool = True, isolated: bool = False) -> None:
        self.board = board
        self._target = board.transport.target
        self._on_one_core = on_cpu and self._target.threads == 1
        self._loaded: bytes | None = None
        self._sessions: Slots | RemoteSessions
        with self._failing("start"):
            if self._target.transport == "local" and not isolated:
                self._sessions = slots(self._target.threads, self._target.provider)
            else:
                self._sessions = RemoteSessions(board, slots)

    @abstractmethod
    def _kernels(self, profile: bytes, runs: int, job: Job) -> list[Kernel]:
        """Read the runtime's profile of a job, which covers a first run and then so many more."""

    @contextmanager
    def _failing(self, action: str, kind: type[TargetError] = TargetError) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except RUNTIME_ERRORS as error:
            raise kind(f"{self.board.transport.name} could not {action}: {first_line(error)}") from error

    def _open(self, slot: int, job: Job, profiled: bool = False) -> None:
        with self._failing("load the model", ModelRefused):
            self._sessions.open(slot, job[0], profiled)

    def _keep_loaded(self, job: Job) -> None:
        if self._loaded is not job[0]:
            self._loaded = None
            self._open(LOADED, job)
            self._loaded = job[0]

    def _outputs(self, job: Job, feed: Feed) -> list[np.ndarray]:
        self._keep_loaded(job)
        with self._failing("run the model"):
            return self._sessions.run(LOADED, feed)

    def load(self, model: bytes, feed: Feed) -> Runner:
        return partial(self._outputs, (model, feed))

    @contextmanager
    def _warmed(self, jobs: Sequence[Job], profiled: bool = False) -> Iterator[list[int]]:
        slots = [LOADED + 1 + index for index in range(len(jobs))]
        with self._failing("run the model"):
            for slot, job in zip(slots, jobs, strict=True):
                self._open(slot, job, profiled and slot == slots[0])
                self._sessions.run(slot, job[1])
            yield slots
            for slot in slots:
                self._sessions.close(slot)

    def _rounds(self, slots: list[int], seconds: float) -> Rounds:
        ms = self._sessions.rounds(slots, seconds).reshape(-1, len(slots), 2) / 1e6
        return Rounds(wall_ms=ms[..., 0], processor_ms=ms[..., 1] if self._on_one_core else None)

    def time(self, jobs: Sequence[Job], seconds: float) -> Rounds:
        with self._warmed(jobs) as slots:
            return self.board.steadily(lambda: self._rounds(slots, seconds))

    def profile(self, job: Job, reference: Job) -> tuple[list[Kernel], list[Rounds]]:
        def take() -> tuple[list[Kernel], list[Rounds]]:
            with self._warmed([job, reference], profiled=True) as slots:
                runs = len(self._rounds(slots[:1], 0).wall_ms)
                kernels = self._kernels(self._sessions.end_profile(slots[0]), runs, job)
                return kernels, [self._rounds([slot], PROFILED_SECONDS) for slot in slots]

        return self.board.steadily(take)

    def _saturates(self) -> bool:
        """x86 without VNNI adds pairs of products in 16 bits, which the largest inputs and weights overflow."""
        add = Builder()
        zero = np.uint8(0)

        def rounded(value: str, scale: float) -> str:
            return add("DequantizeLinear", add("QuantizeLinear", value, scale, zero), scale, zero)

        inputs = add.input(np.full((1, PROBE_WIDTH, 8, 8), 255, np.float32))
        weights = add("DequantizeLinear", np.full((PROBE_WIDTH, PROBE_WIDTH, 1, 1), 127, np.int8), 1.0, np.int8(0))
        exact = 255 * 127 * PROBE_WIDTH
        sums = rounded(add("Conv", rounded(inputs, 1.0), weights), exact / 200)
        (found,) = self.load(add.model(sums).SerializeToString(), add.feed)(add.feed)
        return bool(found.min() < 0.9 * exact)

    def _saved_engine(self, model: bytes, feed: Feed) -> Engine:
        """The runtime's files for a model, once they have been loaded again and their outputs checked."""
        self._keep_loaded((model, feed))
        with self._failing("save the model"):
            files = self._sessions.save(LOADED)
        precision = precision_of(from_bytes(model))
        record = {
            self._target.runtime: self._sessions.version,
            "precision": precision,
            "relative_error": self._engine_error(model, feed, precision),
        }
        return Engine(files, record)
