"""Shrink a deployed CNN or RNN to a latency budget measured on its target."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.

from compressnas.errors import CompressnasError, InputError, TargetError  # noqa: E402

if TYPE_CHECKING:
    from compressnas.pipeline.compress import compress
    from compressnas.pipeline.export import export
    from compressnas.pipeline.inspection import inspect
    from compressnas.pipeline.profile import profile
    from compressnas.pipeline.result import Result
    from compressnas.pipeline.search import search
    from compressnas.pipeline.targets import targets
    from compressnas.pipeline.times import measure, predict
    from compressnas.spaces.family import Choices, Task
    from compressnas.spaces.widths import Widths

__all__ = ["Choices", "CompressnasError", "InputError", "Result", "TargetError", "Task", "Widths"]
__all__ += ["compress", "export", "inspect", "measure", "predict", "profile", "search", "targets"]

# Imported on first use, so that a command pays for torch only if it needs it.
_HOMES = {name: f"pipeline.{name}" for name in ("compress", "export", "profile", "search", "targets")}
_HOMES |= {"inspect": "pipeline.inspection", "measure": "pipeline.times", "predict": "pipeline.times"}
_HOMES |= {"Result": "pipeline.result", "Choices": "spaces.family", "Task": "spaces.family", "Widths": "spaces.widths"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'compressnas' has no attribute '{name}'")
    return getattr(import_module(f"compressnas.{_HOMES[name]}"), name)
