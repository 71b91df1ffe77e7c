"""The `tensorrt` Python package on this machine's GPU, driven through NVIDIA's Polygraphy."""

import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from compressnas.devices.agent import MIN_ROUNDS
from compressnas.devices.tensorrt import Build
from compressnas.errors import TargetError, first_line
from compressnas.graph.runtime import Feed

PROFILED_RUNS = 20


@contextmanager
def _polygraphy() -> Iterator[Any]:
    from polygraphy.backend import trt
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    try:
        with G_LOGGER.verbosity(G_LOGGER.ERROR):
            yield trt
    except PolygraphyException as error:
        raise TargetError(f"TensorRT failed: {first_line(error)}") from error


def build_engine(build: Build, timing_cache: Path) -> bytes:
    """Strongly typed, so the graph's own types set the precision."""
    with _polygraphy() as backend:
        profile = backend.Profile()
        for name, shapes in build.profile.items():
            profile.add(name, *shapes)
        config = backend.CreateConfig(profiles=[profile], load_timing_cache=str(timing_cache))
        network = backend.NetworkFromOnnxBytes(build.model, strongly_typed=True)
        return bytes(backend.engine_bytes_from_network(network, config, save_timing_cache=str(timing_cache)))


def _first_gpu() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()[0].split(", ")
    except (OSError, IndexError, subprocess.CalledProcessError) as error:
        raise TargetError("This machine has no NVIDIA GPU that answers; check `nvidia-smi`.") from error


class TensorRtPackage:
    def __init__(self) -> None:
        self.gpu, capability = _first_gpu()
        if not (find_spec("tensorrt") and find_spec("polygraphy")):
            raise TargetError("TensorRT is not installed; install compressnas with its `tensorrt` extra.")
        import tensorrt

        self.version = tuple(map(int, tensorrt.__version__.split(".")[:3]))
        self.capability = tuple(map(int, capability.split(".")))
        self._engines: dict[str, bytes] = {}

    def build(self, build: Build, timing_cache: Path) -> None:
        self._engines[build.name] = build_engine(build, timing_cache)

    @contextmanager
    def _runner(self, build: Build) -> Iterator[Any]:
        with _polygraphy() as backend, backend.TrtRunner(backend.EngineFromBytes(self.fetch(build))) as runner:
            yield runner

    def times(self, build: Build, feed: Feed, seconds: float) -> np.ndarray:
        times: list[float] = []
        with self._runner(build) as runner:
            runner.infer(feed)
            while len(times) < 2 * MIN_ROUNDS or sum(times) < seconds:
                start = time.perf_counter()
                runner.infer(feed, check_inputs=False)
                times.append(time.perf_counter() - start)
        return 1000 * np.array(times[len(times) // 4 :])  # The GPU's clocks rise during the first ones.

    def layers(self, build: Build, feed: Feed) -> list[tuple[str, float]]:
        import tensorrt

        times = defaultdict(list)

        class Profiler(tensorrt.IProfiler):
            def report_layer_time(self, name: str, ms: float) -> None:
                times[name].append(ms)

        with self._runner(build) as runner:
            runner.context.profiler = Profiler()
            for _ in range(PROFILED_RUNS):
                runner.infer(feed)
        return [(name, float(np.median(own))) for name, own in times.items()]

    def outputs(self, build: Build, feed: Feed) -> dict[str, np.ndarray]:
        with self._runner(build) as runner:
            return {name: np.array(output) for name, output in runner.infer(feed).items()}

    def fetch(self, build: Build) -> bytes:
        return self._engines[build.name]

    def discard(self, build: Build) -> None:
        del self._engines[build.name]
