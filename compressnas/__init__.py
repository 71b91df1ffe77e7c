"""Shrink a deployed CNN or RNN to a latency budget measured on its target."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.

from compressnas.errors import CompressnasError, InputError, TargetError  # noqa: E402

if TYPE_CHECKING:
    from compressnas.pipeline.compress import compress
    from compressnas.pipeline.inspection import inspect
    from compressnas.pipeline.profile import profile
    from compressnas.pipeline.result import Result
    from compressnas.pipeline.times import measure, predict

__all__ = [
    "CompressnasError",
    "InputError",
    "Result",
    "TargetError",
    "compress",
    "inspect",
    "measure",
    "predict",
    "profile",
]

# Imported on first use, so that a command pays for torch only if it needs it.
_HOMES = {
    "compress": "compress",
    "inspect": "inspection",
    "profile": "profile",
    "measure": "times",
    "predict": "times",
    "Result": "result",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'compressnas' has no attribute '{name}'")
    return getattr(import_module(f"compressnas.pipeline.{_HOMES[name]}"), name)
