"""ONNX Runtime with any provider, here or on another device."""

import json
from functools import cached_property

import numpy as np

from compressnas.devices.agent import Sessions
from compressnas.devices.base import Identity, Job, Kernel
from compressnas.devices.board import Board
from compressnas.devices.capabilities import Capabilities, usual_precisions
from compressnas.devices.sessions import SessionDevice

CPU = "CPUExecutionProvider"
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Cast", "ReorderInput", "ReorderOutput")


class OnnxRuntime(SessionDevice):
    """A device that runs the ONNX file itself."""

    def __init__(self, board: Board, batch: int) -> None:
        provider = board.transport.target.provider
        super().__init__(board, Sessions, on_cpu=provider == CPU)
        runtime = f"onnxruntime {self._sessions.version}"
        self.identity = Identity.of(board, runtime if provider == CPU else f"{runtime} {provider}", batch)

    @cached_property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            precisions=self._target.precisions_or(usual_precisions(self._target.provider, self.board.machine)),
            # Another provider would leave the probe to the CPU, and tell nothing about its own kernels.
            saturates=self._saturates() if self._target.provider == CPU else None,
        )

    def _kernels(self, profile: bytes, runs: int, job: Job) -> list[Kernel]:
        events = [event for event in json.loads(profile) if event["cat"] == "Node"]
        events = [event for event in events if event["name"].endswith("_kernel_time")]
        events = events[len(events) - runs * (len(events) // (1 + runs)) :]
        microseconds = np.median(np.reshape([event["dur"] for event in events], (runs, -1)), axis=0)
        return [
            Kernel(
                event["name"],
                duration / 1000,
                conversion=event["args"]["op_name"] in _CONVERSIONS,
                serves_next=event["args"]["op_name"] == "ReorderInput",
            )
            for event, duration in zip(events, microseconds, strict=False)
        ]


def open_on(board: Board, batch: int) -> OnnxRuntime:
    return OnnxRuntime(board, batch)
