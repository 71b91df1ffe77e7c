"""Shrink a deployed CNN or RNN to a latency budget measured on its target."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.

from compressnas.errors import CompressnasError, InputError, TargetError  # noqa: E402

if TYPE_CHECKING:
    from compressnas.commands.compare import compare
    from compressnas.commands.compress import compress
    from compressnas.commands.export import export
    from compressnas.commands.inspect import inspect
    from compressnas.commands.measure import measure
    from compressnas.commands.predict import predict
    from compressnas.commands.profile import profile
    from compressnas.commands.search import search
    from compressnas.commands.targets import targets
    from compressnas.core.result import Result
    from compressnas.spaces.family import Choices, Task
    from compressnas.spaces.widths import Widths

_COMMANDS = ("compare", "compress", "export", "inspect", "measure", "predict", "profile", "search", "targets")

__all__ = ["Choices", "CompressnasError", "InputError", "Result", "TargetError", "Task", "Widths"]
__all__ += ["compare", "compress", "export", "inspect", "measure", "predict", "profile", "search", "targets"]

# Imported on first use, so that a command pays for torch only if it needs it.
_HOMES = {name: f"commands.{name}" for name in _COMMANDS}
_HOMES |= {"Result": "core.result", "Choices": "spaces.family", "Task": "spaces.family", "Widths": "spaces.widths"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'compressnas' has no attribute '{name}'")
    return getattr(import_module(f"compressnas.{_HOMES[name]}"), name)
