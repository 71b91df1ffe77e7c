"""The `tensorrt` Python package on this machine's GPU, driven through NVIDIA's Polygraphy."""

import ctypes
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from compressnas.devices.agent import MIN_ROUNDS
from compressnas.devices.dialect import Version
from compressnas.devices.tensorrt import Build
from compressnas.errors import TargetError, first_line
from compressnas.graph.runtime import Feed

PROFILED_RUNS = 20
CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_MAJOR = 75  # Two of CUDA's device attributes.
_CAPABILITY_MINOR = 76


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
        # TensorRT and trtexec leave TF32 on. Without it the original would be slower than its users know it.
        config = backend.CreateConfig(tf32=True, profiles=[profile], load_timing_cache=str(timing_cache))
        network = backend.NetworkFromOnnxBytes(build.model, strongly_typed=True)
        return bytes(backend.engine_bytes_from_network(network, config, save_timing_cache=str(timing_cache)))


def current_gpu() -> tuple[str, Version]:
    """The name and compute capability of CUDA's device 0, which follows CUDA_VISIBLE_DEVICES as nvidia-smi does not."""
    device = ctypes.c_int()
    major = ctypes.c_int()
    minor = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    try:
        driver = ctypes.CDLL(CUDA_DRIVER)
    except OSError as error:
        raise TargetError("This machine has no CUDA driver; check `nvidia-smi`.") from error
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    )
    if status:
        raise TargetError(f"CUDA finds no GPU (error {status}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
    return name.value.decode(), (major.value, minor.value)


def _bare_run(runner: Any, feed: Feed) -> Callable[[], None]:
    """The copies and the run alone. Polygraphy's `infer` also sets up every tensor, which is done only once here."""
    from polygraphy import cuda

    outputs = runner.infer(feed)
    inputs = {name: np.ascontiguousarray(feed[name]) for name in runner.device_input_buffers}
    uploads = [(runner.device_input_buffers[name].ptr, array.ctypes, array.nbytes) for name, array in inputs.items()]
    downloads = [
        (array.ctypes, runner.output_allocator.buffers[name].ptr, array.nbytes) for name, array in outputs.items()
    ]
    copy = cuda.wrapper().memcpy
    stream = runner.stream

    def run() -> None:
        for on_gpu, on_host, size in uploads:
            copy(on_gpu, on_host.data, size, cuda.MemcpyKind.HostToDevice, stream.ptr)
        if not runner.context.execute_async_v3(stream.ptr):
            raise TargetError("TensorRT could not run the engine; check that the GPU has free memory.")
        for on_host, on_gpu, size in downloads:
            copy(on_host.data, on_gpu, size, cuda.MemcpyKind.DeviceToHost, stream.ptr)
        stream.synchronize()

    return run


class TensorRtPackage:
    """Builds and runs engines in this process."""

    def __init__(self) -> None:
        self.gpu, self.capability = current_gpu()
        import tensorrt

        self.version = tuple(map(int, tensorrt.__version__.split(".")[:3]))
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
            run = _bare_run(runner, feed)
            while len(times) < 2 * MIN_ROUNDS or sum(times) < seconds:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
        return 1000 * np.array(times[len(times) // 4 :])  # The GPU's clocks rise during the first ones.

    def layers(self, build: Build, feed: Feed) -> list[tuple[str, float]]:
        import tensorrt

        times = defaultdict(list)

        class Profiler(tensorrt.IProfiler):
            """Collects the time of each layer in each run."""

            def report_layer_time(self, name: str, ms: float) -> None:
                times[name].append(ms)

        with self._runner(build) as runner:
            runner.context.profiler = Profiler()
            for _ in range(PROFILED_RUNS):
                runner.infer(feed)
        return [(name, float(np.median(runs))) for name, runs in times.items()]

    def outputs(self, build: Build, feed: Feed) -> dict[str, np.ndarray]:
        with self._runner(build) as runner:
            return {name: np.array(output) for name, output in runner.infer(feed).items()}

    def fetch(self, build: Build) -> bytes:
        return self._engines[build.name]

    def discard(self, build: Build) -> None:
        del self._engines[build.name]
