"""What a compression hands back, and the output folder that it goes into."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
from filelock import FileLock

from compressnas.devices.base import Engine
from compressnas.errors import InputError, first_line
from compressnas.files import cache_folder, content_key
from compressnas.graph import nodes
from compressnas.reporting.page import render

if TYPE_CHECKING:
    from torch import nn

TOOL = "compressnas"
# A model leaves first and arrives last.
_FILES = ("model.engine", "model.onnx", "closest.onnx", "report.html", "report.json")
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", ".gitignore")
_STAGING = ".compressnas-"


@dataclass
class Result:
    report: dict[str, Any]
    content: bytes = field(repr=False)  # The ONNX file; after a miss, the closest candidate's.
    float_model: ir.Model | None = field(repr=False)  # None, with no content, where only reports came of a search.
    built: Engine | None = field(default=None, repr=False)
    baked_batch: int | None = None  # The model's fixed batch size, where the module need not keep to it.
    folder: Path | None = None

    @property
    def engine(self) -> bytes | None:
        return None if self.built is None else self.built.content

    @property
    def status(self) -> str:
        return self.report["status"]

    @property
    def latency_ms(self) -> float | None:
        return self.report["latency_ms"]

    @property
    def speedup(self) -> float:
        return self.report["speedup"]

    @property
    def fidelity(self) -> float:
        return self.report["fidelity"]

    @property
    def path(self) -> Path | None:
        """Of `model.onnx`. A miss has none."""
        return (
            None if self.folder is None or self.status == "missed" or not self.content else self.folder / "model.onnx"
        )

    def module(self) -> "nn.Module":
        """The result as a trainable PyTorch module, in float32 whatever its precision."""
        from compressnas.execution.network import Network

        if self.float_model is None:
            raise InputError("This result has no model; search with epochs of 1 or more.")
        return Network(nodes.copy(self.float_model), baked_batch=self.baked_batch)


def _status(folder: Path) -> str | None:
    """None unless the folder has a report of ours."""
    try:
        report = json.loads((folder / "report.json").read_bytes())
        return report["status"] if report["tool"] == TOOL else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _foreign(folder: Path, retiring: bool = False) -> Path | None:
    """The first thing in a folder that no run of ours left there."""
    signed = retiring or _status(folder) is not None
    for entry in sorted(folder.iterdir()):
        if entry.name in _LITTER or entry.name.startswith(_STAGING) or (signed and entry.name in _FILES):
            continue
        nested = entry.is_dir() and not entry.is_symlink() and re.fullmatch(r"previous|[\d.e+-]+(x|ms)", entry.name)
        if stranger := _foreign(entry, signed and entry.name == "previous") if nested else entry:
            return stranger
    return None


def checked_folder(out: str | os.PathLike[str] | None, inputs: Sequence[Any]) -> Path | None:
    if out is None:
        return None
    folder = Path(out).expanduser()
    resolved = folder.resolve()
    for path in (Path(own).expanduser() for own in inputs if isinstance(own, str | os.PathLike)):
        if path.exists() and (
            path.resolve().is_relative_to(resolved) or path.parent.resolve().is_relative_to(resolved)
        ):
            raise InputError(f"The output folder {folder} holds the input {path}; choose another --out.")
    existing = next(own for own in (resolved, *resolved.parents) if own.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, so {folder} cannot be the output folder; choose another --out.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {existing}; choose another --out.")
    if folder.exists() and (stranger := _foreign(folder)):
        raise InputError(
            f"The output folder holds {stranger}, which is not a result of ours; choose a new or empty --out."
        )
    return folder


def _write_report(report: dict[str, Any], folder: Path) -> None:
    (folder / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    (folder / "report.html").write_bytes(render(report).encode(errors="replace"))


def _write(result: Result, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    files = {
        "closest.onnx" if result.status == "missed" else "model.onnx": result.content,
        "model.engine": result.engine,
    }
    for name, content in files.items():
        if content:
            (folder / name).write_bytes(content)
    _write_report(result.report, folder)


def _arrival(entry: Path) -> int:
    return -_FILES.index(entry.name) if entry.name in _FILES else -len(_FILES)


def publish(results: Sequence[Result], folder: Path, curve: dict[str, Any] | None = None) -> None:
    """Everything is written aside and then renamed into place, so a model never stands beside another's report."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_folder("locks") / content_key(folder.resolve())):
            for abandoned in folder.glob(f"{_STAGING}*"):
                shutil.rmtree(abandoned)
            with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as name:
                staging = Path(name, "new")
                staging.mkdir()
                for result in results:
                    place = result.report["goal"]["label"] if curve else ""
                    _write(result, staging / place)
                    result.folder = folder / place
                if curve:
                    _write_report(curve, staging)
                _retire(folder, Path(name, "discarded"))
                for entry in sorted(staging.iterdir(), key=_arrival):
                    entry.rename(folder / entry.name)
    except OSError as error:
        raise InputError(
            f"Cannot write the result into {folder} ({first_line(error)}); free it and run again."
        ) from error


def _retire(folder: Path, discarded: Path) -> None:
    previous = folder / "previous"
    earlier = [
        e for e in folder.iterdir() if e != previous and e.name not in _LITTER and not e.name.startswith(_STAGING)
    ]
    # The report moves last. Without one, `previous` holds the first part of this very result.
    if earlier and _status(previous) and _foreign(previous) is None:
        if _status(folder) == "met" and {entry.name for entry in earlier} <= {"report.json", "report.html"}:
            previous = discarded  # Reports whose model never arrived do not displace a whole result.
        else:
            previous.rename(discarded)
    for entry in sorted(earlier, key=_arrival, reverse=True):
        previous.mkdir(exist_ok=True)
        entry.rename(previous / entry.name)
