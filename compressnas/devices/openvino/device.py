"""OpenVINO as a device: its capabilities, its profile, and the files that ship for it."""

import json
from functools import cached_property

from compressnas.devices.base import Engine, Identity, Job, Kernel
from compressnas.devices.board import Board
from compressnas.devices.capabilities import Capabilities
from compressnas.devices.openvino.agent import OpenVinoSlots
from compressnas.devices.sessions import SessionDevice
from compressnas.graph.runtime import Feed

_CONVERSIONS = ("Reorder", "Convert", "FakeQuantize")


class OpenVino(SessionDevice):
    """A CPU on which OpenVINO converts the ONNX file and runs it."""

    def __init__(self, board: Board, batch: int) -> None:
        super().__init__(board, OpenVinoSlots)
        self.identity = Identity.of(board, f"openvino {self._sessions.version}", batch)

    @cached_property
    def capabilities(self) -> Capabilities:
        """Unsigned activations fuse into its convolutions with the sums after them. Symmetric ones do not."""
        precisions = self._target.precisions_or(("int8",))
        return Capabilities(precisions=precisions, int8_form="asymmetric", saturates=self._saturates())

    def _kernels(self, profile: bytes, runs: int, job: Job) -> list[Kernel]:
        return [
            Kernel(
                kernel["name"],
                1000 * max((1 + runs) * kernel["mean_s"] - kernel["first_s"], 0) / runs,
                conversion=kernel["type"] in _CONVERSIONS,
                serves_next=kernel["type"] == "Reorder",
                region=kernel["named_after_output"],
            )
            for kernel in json.loads(profile)
        ]

    def engine(self, model: bytes, feed: Feed) -> Engine:
        return self._saved_engine(model, feed)


def open_on(board: Board, batch: int) -> OpenVino:
    return OpenVino(board, batch)
