"""TensorRT: each model is built into an engine on the target, once."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from compressnas.devices.base import Device, Engine, Identity, Job, Kernel, Rounds, precision_of
from compressnas.devices.board import Board
from compressnas.devices.capabilities import Capabilities, tensorrt_capabilities
from compressnas.devices.dialect import Version, for_tensorrt
from compressnas.devices.targets import Target
from compressnas.errors import InputError
from compressnas.files import cache_folder, content_key
from compressnas.graph.interface import interface
from compressnas.graph.runtime import Feed, Runner
from compressnas.graph.storage import from_bytes

KEPT_ENGINES = 16
PROFILED_SECONDS = 0.3

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Build:
    """A model as TensorRT is given it."""

    name: str
    model: bytes
    precision: str
    profile: dict[str, tuple[Shape, Shape, Shape]]  # For the dynamic inputs: the least, usual and greatest shape.
    outputs: dict[str, np.dtype]


class Builder(Protocol):
    """A way to build engines and run them: the `trtexec` program, or the Python package."""

    version: Version
    gpu: str
    capability: Version

    def build(self, build: Build, timing_cache: Path) -> None: ...

    def times(self, build: Build, feed: Feed, seconds: float) -> np.ndarray: ...

    def layers(self, build: Build, feed: Feed) -> list[tuple[str, float]]: ...

    def outputs(self, build: Build, feed: Feed) -> dict[str, np.ndarray]: ...

    def fetch(self, build: Build) -> bytes: ...

    def discard(self, build: Build) -> None: ...


class TensorRt(Device):
    """A GPU on which each model must be built into an engine before it runs."""

    def __init__(self, board: Board, builder: Builder, batch: int) -> None:
        self.board = board
        self._builder = builder
        self._target = board.transport.target
        identity = Identity.of(board, f"tensorrt {'.'.join(map(str, builder.version))}", batch)
        self.identity = identity.model_copy(update={"device": f"{builder.gpu} in {board.name}", "threads": 1})
        self.most_checked = self._target.checked_samples if self._target.transport != "local" else None
        self._timing_cache = cache_folder("timing") / content_key(self.identity.describe())
        self._built: dict[str, Build] = {}

    @property
    def capabilities(self) -> Capabilities:
        has_int8 = self._builder.capability >= (6, 1) and self._builder.capability != (6, 2)
        return tensorrt_capabilities(self._target.precisions_or(("fp16", "int8") if has_int8 else ("fp16",)))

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
            build = Build(name, adapted, precision_of(model), self._profile(model, feed), outputs)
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

    def time(self, jobs: Sequence[Job], seconds: float) -> Rounds:
        builds = [(self._build(model, feed), feed) for model, feed in jobs]
        share = seconds / len(jobs)
        times = self.board.steadily(lambda: [self._builder.times(build, feed, share) for build, feed in builds])
        count = min(map(len, times))
        return Rounds(np.stack([runs[np.linspace(0, len(runs) - 1, count).astype(int)] for runs in times], axis=1))

    def profile(self, job: Job, reference: Job) -> tuple[list[Kernel], list[Rounds]]:
        build = self._build(*job)
        layers = self.board.steadily(lambda: self._builder.layers(build, job[1]))
        rounds = self.time([job, reference], PROFILED_SECONDS)
        return [kernel_of(name, ms) for name, ms in layers], [rounds.of_job(0), rounds.of_job(1)]

    def engine(self, model: bytes, feed: Feed) -> Engine:
        build = self._build(model, feed)
        error = self._engine_error(model, feed, build.precision)
        record: dict[str, Any] = {
            "tensorrt": self.identity.runtime.split()[1],
            "gpu": self._builder.gpu,
            "compute_capability": ".".join(map(str, self._builder.capability)),
            "platform": " ".join(filter(None, [self.board.machine, self.board.state.first("system")])),
            "precision": build.precision,
            "shapes": {
                name: dict(zip(("min", "opt", "max"), shapes, strict=True)) for name, shapes in build.profile.items()
            },
            "relative_error": error,
        }
        return Engine({"model.engine": self._builder.fetch(build)}, record)


def kernel_of(name: str, ms: float) -> Kernel:
    """A line of TensorRT's profile. Its compiler names a fused stretch by its ends, or since 10 not at all."""
    reformats = name.startswith("Reformatting")
    region = "ForeignNode[" in name or bool(re.search(r"^__my[le]|_myl\d", name))
    return Kernel(name, ms, conversion=reformats, serves_next=reformats and "Output Tensor" not in name, region=region)


def open_on(board: Board, batch: int) -> TensorRt:
    # Both builders import this module.
    from compressnas.devices.tensorrt_package import TensorRtPackage
    from compressnas.devices.trtexec import Trtexec

    builder = TensorRtPackage() if board.transport.target.uses_our_python else Trtexec(board.transport)
    return TensorRt(board, builder, batch)


def _stated(target: Target, name: str, dims: tuple[int | None, ...]) -> list[Shape]:
    shapes = [tuple(bounds[name]) for bounds in (target.min_shapes, target.max_shapes) if name in bounds]
    for shape in shapes:
        if len(shape) != len(dims) or any(fixed not in (None, size) for fixed, size in zip(dims, shape, strict=True)):
            raise InputError(f"The target's shape {list(shape)} does not fit the input '{name}'; correct it.")
    return shapes
