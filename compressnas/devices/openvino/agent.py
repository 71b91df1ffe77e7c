"""OpenVINO's slots. Like the agent that they extend, they also run on a board that has only NumPy and the runtime."""

import json
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compressnas.devices.agent import Slots

_UNKNOWN = re.compile(r"No conversion rule found for operations: ([\w.]+)")
_FAILED = re.compile(r"-- ([\w.]+)\S* with a message")


def import_openvino() -> Any:
    """Importing it reports to Intel, unless its telemetry package cannot be imported."""
    hidden = "openvino_telemetry" not in sys.modules
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]
    return openvino


@contextmanager
def _in_one_line() -> Iterator[None]:
    """OpenVINO's errors begin with lines that name its source files."""
    try:
        yield
    except Exception as error:  # Those of its front ends are not even RuntimeErrors.
        # Only the first failure counts: the nodes after it fail for want of its output.
        if match := _UNKNOWN.search(str(error)) or _FAILED.search(str(error)):
            raise RuntimeError(
                f"OpenVINO cannot convert the operator {match[1]}; export the model without it, or use another runtime."
            ) from error
        raise RuntimeError(str(error).strip().rpartition("\n")[2]) from error


class OpenVinoSlots(Slots):
    """The slots of OpenVINO, each a converted model and a request to run it."""

    def __init__(self, threads: int, provider: str) -> None:
        super().__init__(threads, provider)
        self._runtime = import_openvino()
        self._core = self._runtime.Core()
        self._first_runs: dict[int, dict[str, float]] = {}
        self.version = self._runtime.__version__.partition("-")[0]

    def _compile(self, slot: int, model: Any, profiled: bool) -> None:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # Left alone, it takes bf16 or fp16 where the processor has them.
            "INFERENCE_NUM_THREADS": self._threads,
            "ENABLE_CPU_PINNING": False,
            "PERF_COUNT": profiled,
        }
        self.close(slot)
        self._models[slot] = model, self._core.compile_model(model, "CPU", settings).create_infer_request(), profiled

    def open(self, slot: int, model: bytes, profiled: bool) -> None:
        with _in_one_line():
            self._compile(slot, self._core.read_model(model), profiled)

    def run(self, slot: int, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        model, request, profiled = self._models[slot]
        read = {name for port in model.inputs for name in port.get_names()}  # It drops inputs that nothing reads.
        with _in_one_line():
            request.infer({name: array for name, array in feed.items() if name in read}, share_outputs=True)
        self._repeats[slot] = partial(request.infer, share_outputs=True)
        if profiled:
            self._first_runs[slot] = {node.node_name: node.real_time.total_seconds() for node in request.profiling_info}
        return [tensor.data.copy() for tensor in request.output_tensors]

    def end_profile(self, slot: int) -> bytes:
        """For each kernel its mean over all runs, which is all that OpenVINO keeps, and its first run."""
        model, request, _ = self._models[slot]
        first = self._first_runs.pop(slot)
        outputs = {name for port in model.outputs for name in port.get_names()}
        kernels = [
            {
                "name": node.node_name,
                "type": node.node_type,
                "mean_s": node.real_time.total_seconds(),
                "first_s": first[node.node_name],
                "named_after_output": node.node_name.removesuffix("/WithoutBiases") in outputs,
            }
            for node in request.profiling_info
            if node.status == node.Status.EXECUTED
        ]
        return json.dumps(kernels).encode()

    def save(self, slot: int) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder, _in_one_line():
            self._runtime.save_model(self._models[slot][0], f"{folder}/model.xml", compress_to_fp16=False)
            files = {name: Path(folder, name).read_bytes() for name in ("model.xml", "model.bin")}
            self._compile(slot, self._core.read_model(files["model.xml"], files["model.bin"]), profiled=False)
        return files
