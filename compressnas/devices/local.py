"""This machine's CPU, through ONNX Runtime."""

import json
import platform
import tempfile
import time
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

from compressnas.devices.base import Identity, Kernel, Runner
from compressnas.errors import TargetError, first_line
from compressnas.files import content_key
from compressnas.graph.runtime import RUNTIME_ERRORS, Feed, session_options

MIN_ROUNDS = 3
PROFILED_RUNS = 3


@cache
def _processor() -> str:
    """Virtual machines give many processors one name, so the instruction sets count too."""
    listing = Path("/proc/cpuinfo")
    first = listing.read_text().split("\n\n")[0] if listing.exists() else ""
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}
    features = facts.get("flags") or facts.get("Features") or platform.node()
    name = facts.get("model name") or platform.processor() or "CPU"
    return f"{name} ({platform.machine()}, {content_key(features, facts.get('CPU part'))[:6]})"


class LocalCpu:
    def __init__(self, threads: int) -> None:
        self.identity = Identity(device=_processor(), runtime=f"onnxruntime {ort.__version__}", threads=threads)
        self.precisions: tuple[str, ...] = (
            ("int8", "fp16") if platform.machine().lower() in ("arm64", "aarch64") else ("int8",)
        )

    def _session(self, model: bytes, profile_into: str | None = None) -> ort.InferenceSession:
        options = session_options(self.identity.threads)
        # Idle threads of one session would otherwise spin through the next one's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if profile_into:
            options.enable_profiling, options.profile_file_prefix = True, f"{profile_into}/run"
        try:
            return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except RUNTIME_ERRORS as error:
            raise TargetError(f"ONNX Runtime could not load the model: {first_line(error)}") from error

    def load(self, model: bytes) -> Runner:
        return partial(_run, self._session(model))

    def time(self, jobs: Sequence[tuple[bytes, Feed]], seconds: float) -> np.ndarray:
        return _rounds([(self._session(model), feed) for model, feed in jobs], seconds)

    def profile(self, job: tuple[bytes, Feed], reference: tuple[bytes, Feed]) -> tuple[list[Kernel], np.ndarray]:
        with tempfile.TemporaryDirectory() as folder:
            session = self._session(job[0], folder)
            for _ in range(1 + PROFILED_RUNS):
                _run(session, job[1])
            events = json.loads(Path(session.end_profiling()).read_text())
        events = [event for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]
        events = events[-PROFILED_RUNS * (len(events) // (1 + PROFILED_RUNS)) :]
        micros = np.median(np.reshape([event["dur"] for event in events], (PROFILED_RUNS, -1)), axis=0)
        kernels = [
            Kernel(event["name"], event["args"]["op_name"], own / 1000)
            for event, own in zip(events, micros, strict=False)
        ]
        return kernels, _rounds([(session, job[1]), (self._session(reference[0]), reference[1])], 0.03)


def _run(session: ort.InferenceSession, feed: Feed) -> list[np.ndarray]:
    try:
        return session.run(None, feed)
    except RUNTIME_ERRORS as error:
        raise TargetError(f"ONNX Runtime could not run the model: {first_line(error)}") from error


def _rounds(jobs: Sequence[tuple[ort.InferenceSession, Feed]], seconds: float) -> np.ndarray:
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < MIN_ROUNDS or time.perf_counter() < deadline:
        rounds.append([])
        for session, feed in jobs:
            _run(session, feed)  # The other job has just emptied the caches.
            start = time.perf_counter()
            session.run(None, feed)
            rounds[-1].append((time.perf_counter() - start) * 1000)
    return np.array(rounds)
