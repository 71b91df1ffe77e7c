"""TensorRT: each model is built into an engine on the target, once."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from compressnas.devices.base import TOLERANCES, Device, Engine, Identity, Job, Kernel, Runner, relative_error
from compressnas.devices.board import Board
from compressnas.devices.capabilities import Capabilities, tensorrt_capabilities
from compressnas.devices.dialect import Version, for_tensorrt
from compressnas.devices.targets import Target
from compressnas.errors import InputError, TargetError
from compressnas.files import cache_folder, content_key
from compressnas.graph.interface import interface
from compressnas.graph.runtime import Feed, open_session
from compressnas.graph.storage import from_bytes

KEPT_ENGINES = 16
PROFILED_SECONDS = 0.3

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Build:
    """A model as TensorRT is given it."""

    name: str
    model: bytes
    precision: str
    profile: dict[str, tuple[Shape, Shape, Shape]]  # For the dynamic inputs: the least, usual and greatest shape.
    outputs: dict[str, np.dtype]


class Builder(Protocol):
    version: Version
    gpu: str
    capability: Version

    def build(self, build: Build, timing_cache: Path) -> None: ...

    def times(self, build: Build, feed: Feed, seconds: float) -> np.ndarray: ...

    def layers(self, build: Build, feed: Feed) -> list[tuple[str, float]]: ...

    def outputs(self, build: Build, feed: Feed) -> dict[str, np.ndarray]: ...

    def fetch(self, build: Build) -> bytes: ...

    def discard(self, build: Build) -> None: ...


def _precision(model: ir.Model) -> str:
    if any(node.op_type == "QuantizeLinear" for node in model.graph.all_nodes()):
        return "int8"
    return "fp16" if any(own.dtype == ir.DataType.FLOAT16 for own in model.graph.initializers.values()) else "fp32"


class TensorRt(Device):
    def __init__(self, board: Board, builder: Builder, batch: int) -> None:
        self.board, self._builder, self._target = board, builder, board.transport.target
        self.identity = Identity(
            device=f"{builder.gpu} in {board.name}",
            runtime=f"tensorrt {'.'.join(map(str, builder.version))}",
            threads=1,
            batch=batch,
            power_mode=board.state.first("power_mode") or None,
        )
        self.most_checked = self._target.checked_samples if self._target.transport != "local" else None
        self._timing_cache = cache_folder("timing") / content_key(self.identity.describe())
        self._built: dict[str, Build] = {}

    @property
    def capabilities(self) -> Capabilities:
        if self._target.precisions is not None:
            return tensorrt_capabilities(tuple(self._target.precisions))
        has_int8 = self._builder.capability >= (6, 1) and self._builder.capability != (6, 2)
        return tensorrt_capabilities(("fp16", "int8") if has_int8 else ("fp16",))

    def _profile(self, model: ir.Model, feed: Feed) -> dict[str, tuple[Shape, Shape, Shape]]:
        profile = {}
        for spec in interface(model).inputs:
            if None in spec.dims:
                usual = feed[spec.name].shape
                shapes = [usual, *self.shape_ranges.get(spec.name, ()), *_stated(self._target, spec.name, spec.dims)]
                profile[spec.name] = tuple(np.min(shapes, 0).tolist()), usual, tuple(np.max(shapes, 0).tolist())
        return profile

    def _build(self, content: bytes, feed: Feed) -> Build:
        name = content_key(content, {name: array.shape for name, array in feed.items()})
        build = self._built.pop(name, None)
        if build is None:
            model = from_bytes(content)
            outputs = {value.name: value.dtype.numpy() for value in model.graph.outputs}
            adapted = for_tensorrt(model, feed, self._builder.version)
            build = Build(name, adapted, _precision(model), self._profile(model, feed), outputs)
            start = time.monotonic()
            self._builder.build(build, self._timing_cache)
            self.build_seconds += time.monotonic() - start
        self._built[name] = build
        if len(self._built) > KEPT_ENGINES:
            self._builder.discard(self._built.pop(next(iter(self._built))))
        return build

    def _outputs(self, model: bytes, usual: Feed, feed: Feed) -> list[np.ndarray]:
        build = self._build(model, usual)
        found = self._builder.outputs(build, feed)
        return [found[name].astype(dtype) for name, dtype in build.outputs.items()]

    def load(self, model: bytes, feed: Feed) -> Runner:
        return partial(self._outputs, model, feed)

    def time(self, jobs: Sequence[Job], seconds: float) -> np.ndarray:
        builds = [(self._build(model, feed), feed) for model, feed in jobs]
        times = self.board.steadily(lambda: [self._builder.times(*own, seconds / len(jobs)) for own in builds])
        count = min(map(len, times))
        return np.stack([own[np.linspace(0, len(own) - 1, count).astype(int)] for own in times], axis=1)

    def profile(self, job: Job, reference: Job) -> tuple[list[Kernel], list[np.ndarray]]:
        build = self._build(*job)
        layers = self.board.steadily(lambda: self._builder.layers(build, job[1]))
        kernels = [Kernel(name, "ReorderInput" * name.startswith("Reformatting"), ms) for name, ms in layers]
        return kernels, list(self.time([job, reference], PROFILED_SECONDS).T)

    def engine(self, model: bytes, feed: Feed) -> Engine:
        build = self._build(model, feed)
        expected = open_session(model, optimise=False).run(None, feed)
        error = relative_error(self._outputs(model, feed, feed), expected)
        if not error <= TOLERANCES[build.precision]:
            raise TargetError(
                f"The {build.precision} engine's outputs are {error:.0%} off the ONNX file's, so it was not kept; "
                "use a higher precision, or another version of TensorRT."
            )
        record: dict[str, Any] = {
            "tensorrt": self.identity.runtime.split()[1],
            "gpu": self._builder.gpu,
            "compute_capability": ".".join(map(str, self._builder.capability)),
            "platform": " ".join(filter(None, [self.board.machine, self.board.state.first("system")])),
            "precision": build.precision,
            "shapes": {name: dict(zip(("min", "opt", "max"), own, strict=True)) for name, own in build.profile.items()},
            "relative_error": error,
        }
        return Engine({"model.engine": self._builder.fetch(build)}, record)


def _stated(target: Target, name: str, dims: tuple[int | None, ...]) -> list[Shape]:
    shapes = [tuple(own[name]) for own in (target.min_shapes, target.max_shapes) if name in own]
    for shape in shapes:
        if len(shape) != len(dims) or any(size not in (None, own) for size, own in zip(dims, shape, strict=True)):
            raise InputError(f"The target's shape {list(shape)} does not fit the input '{name}'; correct it.")
    return shapes
