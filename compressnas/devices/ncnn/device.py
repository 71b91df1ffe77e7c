"""ncnn as a device. Each model is converted once, and its outputs are checked before anything relies on it."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from compressnas.devices.base import TOLERANCES, Engine, Identity, Job, Kernel, relative_error
from compressnas.devices.board import Board
from compressnas.devices.capabilities import Capabilities
from compressnas.devices.ncnn.agent import NcnnSlots, fingerprint
from compressnas.devices.ncnn.conversion import Converted, convert, find_pnnx
from compressnas.devices.sessions import LOADED, SessionDevice
from compressnas.errors import ModelRefused
from compressnas.files import content_key
from compressnas.graph.interface import interface
from compressnas.graph.runtime import RUNTIME_ERRORS, Feed, evaluate, open_session
from compressnas.graph.storage import from_bytes

KEPT_MODELS = 8
NO_BATCH_AXIS = 233  # As ncnn writes it.
SAME_TENSOR = 0.01  # The most by which two fingerprints differ, relative to the sum of magnitudes.


@dataclass(frozen=True)
class _Checked:
    """A converted model, with the ONNX file's outputs on one feed and how far ncnn's were from them."""

    converted: Converted
    batch_axes: dict[str, int]  # Of the inputs whose batch size is dynamic.
    expected: list[np.ndarray]
    error: float


class Ncnn(SessionDevice):
    """A CPU on which ncnn runs in float32. A bad conversion can crash it, so it always gets a process to itself."""

    def __init__(self, board: Board, batch: int) -> None:
        find_pnnx()
        super().__init__(board, NcnnSlots, isolated=True)
        self.identity = Identity.of(board, f"ncnn {self._sessions.version}", batch)
        self._checked: dict[str, _Checked] = {}
        self._current: _Checked  # The model whose outputs are wanted.

    @property
    def capabilities(self) -> Capabilities:
        """pnnx converts no quantised graph, and ncnn's own quantiser is not in its package."""
        return Capabilities(precisions=())

    def _resized(self, model: bytes, feed: Feed) -> Feed | None:
        """A feed that is twice as long on the dynamic axes besides the batch, if the model runs on it."""
        resized = dict(feed)
        for spec in interface(from_bytes(model)).inputs:
            repeats = [2 if size is None and axis != spec.batch_axis else 1 for axis, size in enumerate(spec.dims)]
            resized[spec.name] = np.tile(feed[spec.name], repeats)
        if any(resized[name].shape != feed[name].shape for name in feed):
            with suppress(*RUNTIME_ERRORS):
                open_session(model, optimise=False).run(None, resized)
                return resized
        return None

    def _convert_and_check(self, slot: int, model: bytes, feed: Feed) -> _Checked:
        resized = self._resized(model, feed)
        start = time.monotonic()
        try:
            converted = convert(model, feed, resized, self._target.build_timeout_s)
        finally:
            self.build_seconds += time.monotonic() - start
        super()._open(slot, (converted.zipped(), feed))
        session = open_session(model, optimise=False)
        for inputs in (resized, feed) if resized else (feed,):
            expected = session.run(None, inputs)
            with self._failing("run the model", ModelRefused):
                error = relative_error(self._sessions.run(slot, inputs), expected)
            if not error <= TOLERANCES["fp32"]:
                raise ModelRefused(
                    "pnnx converts the model wrongly, so that ncnn's outputs differ; use another runtime."
                )
        return _Checked(converted, _dynamic_batch_axes(model), expected, error)

    def _open_checked(self, slot: int, job: Job) -> _Checked:
        model, feed = job
        key = content_key(model, {name: array.shape for name, array in feed.items()})
        if checked := self._checked.pop(key, None):
            super()._open(slot, (checked.converted.zipped(), feed))
        else:
            checked = self._convert_and_check(slot, model, feed)
        self._checked[key] = checked
        if len(self._checked) > KEPT_MODELS:
            del self._checked[next(iter(self._checked))]
        return checked

    def _open(self, slot: int, job: Job, profiled: bool = False) -> None:
        checked = self._open_checked(slot, job)
        if slot == LOADED:
            self._current = checked

    def _outputs(self, job: Job, feed: Feed) -> list[np.ndarray]:
        """The files may hold the batch size that they were converted at, so a larger batch goes in pieces."""
        self._keep_loaded(job)
        axes = self._current.batch_axes
        step = min((job[1][name].shape[axis] for name, axis in axes.items()), default=1)
        count = min((feed[name].shape[axis] for name, axis in axes.items()), default=1)
        pieces = []
        for start in range(0, count, step):
            chosen = range(start, min(start + step, count))
            piece = feed | {name: feed[name].take(chosen, axis) for name, axis in axes.items()}
            pieces.append(list(map(_shaped_like, super()._outputs(job, piece), self._current.expected, strict=True)))
        output_axes = [
            0 if axis == NO_BATCH_AXIS else axis for _, axis in self._current.converted.interface["outputs"].values()
        ]
        return [np.concatenate(parts, axis) for axis, *parts in zip(output_axes, *pieces, strict=True)]

    def _kernels(self, profile: bytes, runs: int, job: Job) -> list[Kernel]:
        """pnnx keeps no names, so each kernel is named after the first free node that computes the same tensor."""
        model = from_bytes(job[0])
        free = {node.outputs[0].name: node.name for node in model.graph if node.outputs[0].name}
        values = evaluate(model, list(model.graph), job[1], list(free))
        known = {name: fingerprint(value) for name, value in values.items() if isinstance(value, np.ndarray)}
        kernels = []
        for seconds, found in json.loads(profile):
            distances = {name: _distance(found, known[name]) for name in known if name in free}
            nearest = min(distances, key=distances.__getitem__, default="")
            name = free.pop(nearest) if distances.get(nearest, np.inf) <= SAME_TENSOR else ""
            kernels.append(Kernel(name, 1000 * seconds))
        return kernels

    def engine(self, model: bytes, feed: Feed) -> Engine:
        self._keep_loaded((model, feed))
        converted = self._current.converted
        blobs = {
            side: {
                name: {"blob": blob, "batch_axis": None if axis == NO_BATCH_AXIS else axis}
                for name, (blob, axis) in ends.items()
            }
            for side, ends in converted.interface.items()
        }
        record = {"ncnn": self._sessions.version, "precision": "fp32", "relative_error": self._current.error}
        return Engine(converted.files, record | blobs)


def _dynamic_batch_axes(model: bytes) -> dict[str, int]:
    inputs = interface(from_bytes(model)).inputs
    return {
        spec.name: spec.batch_axis for spec in inputs if spec.batch_axis is not None and not spec.dims[spec.batch_axis]
    }


def _shaped_like(found: np.ndarray, like: np.ndarray) -> np.ndarray:
    """ncnn has only float32 outputs, and drops the axes that a global pooling leaves."""
    return (found if found.ndim == like.ndim else found.reshape(-1, *like.shape[1:])).astype(like.dtype)


def _distance(found: list[float], known: list[float]) -> float:
    """Between two fingerprints. It is rounded, so that a tensor and its rearrangements tie."""
    if found[0] != known[0]:
        return np.inf
    return round((abs(found[1] - known[1]) + abs(found[2] - known[2])) / (known[2] + 1e-30), 6)


def open_on(board: Board, batch: int) -> Ncnn:
    return Ncnn(board, batch)
