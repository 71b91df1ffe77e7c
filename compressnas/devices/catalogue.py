"""The runtimes that a target can name. Each one's module is imported only when it is used."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec


@dataclass(frozen=True)
class Runtime:
    """Where a runtime's `open_on(board, batch)` is, and what it needs to run in this Python."""

    module: str
    packages: tuple[str, ...] = ()  # The extra that has the runtime's name installs them.
    needs_gpu: bool = False


RUNTIMES = {
    "onnxruntime": Runtime("compressnas.devices.onnx_runtime"),
    "tensorrt": Runtime("compressnas.devices.tensorrt", ("tensorrt", "polygraphy"), needs_gpu=True),
    "openvino": Runtime("compressnas.devices.openvino.device", ("openvino",)),
    "ncnn": Runtime("compressnas.devices.ncnn.device", ("ncnn", "pnnx")),
}


def missing_here(name: str) -> str | None:
    """What keeps a runtime from running in this Python, as far as can be seen without loading it."""
    runtime = RUNTIMES[name]
    if runtime.needs_gpu and not shutil.which("nvidia-smi"):
        return "there is no NVIDIA driver here"
    if not all(map(find_spec, runtime.packages)):
        return f"install compressnas with its `{name}` extra"
    return None
