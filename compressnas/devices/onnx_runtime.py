"""ONNX Runtime with any provider, here or on another device."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np

from compressnas.devices.agent import Sessions
from compressnas.devices.base import Device, Identity, Job, Kernel, Runner
from compressnas.devices.board import Board
from compressnas.devices.capabilities import Capabilities, usual_precisions
from compressnas.devices.remote import RemoteSessions
from compressnas.devices.saturation import probe_saturation
from compressnas.errors import InputError, ModelRefused, TargetError, first_line
from compressnas.graph.runtime import RUNTIME_ERRORS, Feed

CPU = "CPUExecutionProvider"
PROFILED_SECONDS = 0.03
UNINTERRUPTED = 0.9
LOADED = 0  # The slot of the model whose outputs are wanted. Those being timed follow it.


class OnnxRuntime(Device):
    def __init__(self, board: Board, batch: int) -> None:
        self.board, target = board, board.transport.target
        with self._failing("start"):
            local = target.transport == "local"
            self._sessions = Sessions(target.threads, target.provider) if local else RemoteSessions(board)
        self._loaded: bytes | None = None
        self._one_core = target.provider == CPU and target.threads == 1
        self.identity = Identity(
            device=board.name,
            runtime=f"onnxruntime {self._sessions.version}" + f" {target.provider}" * (target.provider != CPU),
            threads=target.threads,
            batch=batch,
            power_mode=board.state.first("power_mode") or None,
        )

    @cached_property
    def capabilities(self) -> Capabilities:
        target = self.board.transport.target
        usual = usual_precisions(target.provider, self.board.machine)
        return Capabilities(
            precisions=usual if target.precisions is None else tuple(target.precisions),
            # Another provider would leave the probe to the CPU, and tell nothing about its own kernels.
            saturates=probe_saturation(self) if target.provider == CPU else None,
        )

    @contextmanager
    def _failing(self, action: str, kind: type[TargetError] = TargetError) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except RUNTIME_ERRORS as error:
            raise kind(f"{self.board.transport.name} could not {action}: {first_line(error)}") from error

    def _open(self, slot: int, model: bytes, profiled: bool = False) -> None:
        with self._failing("load the model", ModelRefused):
            self._sessions.open(slot, model, profiled)

    def _outputs(self, model: bytes, feed: Feed) -> list[np.ndarray]:
        if self._loaded is not model:
            self._loaded = None
            self._open(LOADED, model)
            self._loaded = model
        with self._failing("run the model"):
            return self._sessions.run(LOADED, feed)

    def load(self, model: bytes, feed: Feed) -> Runner:
        return partial(self._outputs, model)

    @contextmanager
    def _warmed(self, jobs: Sequence[Job], profiled: bool = False) -> Iterator[list[int]]:
        slots = [LOADED + 1 + index for index in range(len(jobs))]
        with self._failing("run the model"):
            for slot, (model, feed) in zip(slots, jobs, strict=True):
                self._open(slot, model, profiled and slot == slots[0])
                self._sessions.run(slot, feed)
            yield slots
            for slot in slots:
                self._sessions.close(slot)

    def _rounds(self, slots: list[int], seconds: float) -> np.ndarray:
        wall, processor = self._sessions.rounds(slots, seconds).reshape(-1, len(slots), 2).transpose(2, 0, 1) / 1e6
        # A busy neighbour interrupts long runs and spares short ones, which would inflate every speed-up.
        if not (self._one_core and processor.all() and processor.sum() < UNINTERRUPTED * wall.sum()):
            return wall
        # An interrupted run also pays to refill the caches, so it counts as one of its model's quickest.
        return np.where(processor < UNINTERRUPTED * wall, np.quantile(processor, 0.1, axis=0), wall)

    def time(self, jobs: Sequence[Job], seconds: float) -> np.ndarray:
        with self._warmed(jobs) as slots:
            return self.board.steadily(lambda: self._rounds(slots, seconds))

    def profile(self, job: Job, reference: Job) -> tuple[list[Kernel], list[np.ndarray]]:
        def take() -> tuple[list[Kernel], list[np.ndarray]]:
            with self._warmed([job, reference], profiled=True) as slots:
                runs = len(self._rounds(slots[:1], 0))
                kernels = _kernels(self._sessions.end_profile(slots[0]), runs)
                return kernels, [self._rounds([slot], PROFILED_SECONDS)[:, 0] for slot in slots]

        return self.board.steadily(take)


def _kernels(profile: bytes, runs: int) -> list[Kernel]:
    """The medians over the runs after the first."""
    events = [own for own in json.loads(profile) if own["cat"] == "Node" and own["name"].endswith("_kernel_time")]
    events = events[len(events) - runs * (len(events) // (1 + runs)) :]
    micros = np.median(np.reshape([event["dur"] for event in events], (runs, -1)), axis=0)
    return [Kernel(own["name"], own["args"]["op_name"], us / 1000) for own, us in zip(events, micros, strict=False)]
