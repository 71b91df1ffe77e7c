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
from compressnas.reporting.page import Pictures, render

if TYPE_CHECKING:
    from compressnas.execution.module import GraphModule

TOOL = "compressnas"
_ENGINE_FILES = ("model.engine", "model.xml", "model.param", "model.bin")
# A model leaves first and arrives last.
_FILES = (*_ENGINE_FILES, "model.onnx", "closest.onnx", "report.html", "report.json")
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", ".gitignore")
_STAGING = ".compressnas-"


@dataclass
class Result:
    """A result holds a command's model and report, and the folder that they were written to."""

    report: dict[str, Any]
    content: bytes = field(repr=False)  # The ONNX file; after a miss, the closest candidate's.
    float_model: ir.Model | None = field(repr=False)  # None, with no content, where only reports came of a search.
    built: Engine | None = field(default=None, repr=False)
    baked_batch: int | None = None  # The model's fixed batch size, where the module need not keep to it.
    folder: Path | None = None
    pictures: Sequence[Pictures] = field(default=(), repr=False)  # For each of the report's `differences`.

    @property
    def engine(self) -> bytes | None:
        return None if self.built is None else self.built.files.get("model.engine")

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
        if self.folder is None or self.status == "missed" or not self.content:
            return None
        return self.folder / "model.onnx"

    def module(self) -> GraphModule:
        """The result as a trainable PyTorch module, in float32 whatever its precision."""
        from compressnas.execution.module import GraphModule

        if self.float_model is None:
            raise InputError("This result has no model; search with epochs of 1 or more.")
        return GraphModule(nodes.copy(self.float_model), baked_batch=self.baked_batch)


def _report(folder: Path) -> dict[str, Any]:
    """Empty unless the folder has a report of ours."""
    try:
        report = json.loads((folder / "report.json").read_bytes())
        return report if report["tool"] == TOOL else {}
    except OSError, ValueError, KeyError, TypeError:
        return {}


def _status(folder: Path) -> str | None:
    return _report(folder).get("status")


def _is_folder(entry: Path) -> bool:
    return entry.is_dir() and not entry.is_symlink()


def _is_goal(entry: Path) -> bool:
    return _is_folder(entry) and bool(re.fullmatch(r"[\d.e+-]+(x|ms)", entry.name))


def _foreign(folder: Path, retiring: bool = False) -> Path | None:
    """The first thing in a folder that no run of ours left there."""
    signed = retiring or _status(folder) is not None
    for entry in sorted(folder.iterdir()):
        if entry.name in _LITTER or entry.name.startswith(_STAGING) or (signed and entry.name in _FILES):
            continue
        is_previous = entry.name == "previous" and _is_folder(entry)
        if not is_previous and not _is_goal(entry):
            return entry
        if stranger := _foreign(entry, signed and is_previous):
            return stranger
    return None


def checked_folder(out: str | os.PathLike[str] | None, inputs: Sequence[Any]) -> Path | None:
    if out is None:
        return None
    folder = Path(out).expanduser()
    resolved = folder.resolve()
    for path in (Path(given).expanduser() for given in inputs if isinstance(given, str | os.PathLike)):
        if path.exists() and (
            path.resolve().is_relative_to(resolved) or path.parent.resolve().is_relative_to(resolved)
        ):
            raise InputError(f"The output folder {folder} holds the input {path}; choose another --out.")
    existing = next(path for path in (resolved, *resolved.parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, so {folder} cannot be the output folder; choose another --out.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {existing}; choose another --out.")
    if folder.exists() and (stranger := _foreign(folder)):
        raise InputError(
            f"The output folder holds {stranger}, which is not a result of ours; choose a new or empty --out."
        )
    return folder


def _write_report(report: dict[str, Any], folder: Path, pictures: Sequence[Pictures] = ()) -> None:
    (folder / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    (folder / "report.html").write_bytes(render(report, pictures).encode(errors="replace"))


def _write(result: Result, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    files = {"closest.onnx" if result.status == "missed" else "model.onnx": result.content}
    if result.built is not None:
        files |= result.built.files
    for name, content in files.items():
        if content:
            (folder / name).write_bytes(content)
    _write_report(result.report, folder, result.pictures)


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
                _retire(folder, Path(name))
                for entry in sorted(staging.iterdir(), key=_arrival):
                    entry.rename(folder / entry.name)
    except OSError as error:
        raise InputError(
            f"Cannot write the result into {folder} ({first_line(error)}); free it and run again."
        ) from error


def _parts(folder: Path) -> list[Path]:
    """The files and goal folders of the result in a folder, in the order in which they leave it."""
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted((entry for entry in entries if entry.name in _FILES or _is_goal(entry)), key=_arrival, reverse=True)


def _has_model(folder: Path) -> bool:
    return (folder / "model.onnx").is_file()


def _is_whole(folder: Path) -> bool:
    """Whether every goal of the result in a folder has its model."""
    goals = [folder / point["folder"] for point in _report(folder).get("curve", ())]
    return all(map(_has_model, goals or [folder]))


def _discard(entries: Sequence[Path], trash: Path) -> None:
    for entry in entries:
        if entry.is_file() or (entry.is_dir() and _foreign(entry) is None):
            entry.rename(Path(tempfile.mkdtemp(dir=trash), entry.name))


def _retire(folder: Path, trash: Path) -> None:
    """Move the folder's result to `previous`, where a model gives way only to a later model.

    A whole result replaces all that was there. Of any other, only the goals that have a model do.
    """
    previous = folder / "previous"
    earlier = _parts(folder)
    older = _parts(previous)
    if not earlier:
        return
    # The report moves last, so files without one are the first part of a move that was cut short.
    moved = {entry.name for entry in older if entry.is_file()}
    resuming = moved and _status(previous) is None and moved.isdisjoint(entry.name for entry in earlier)
    if resuming:
        kept = earlier
    elif _is_whole(folder) or not any(map(_has_model, [previous, *older])):
        kept = earlier
        _discard(older, trash)
    else:
        kept = [entry for entry in earlier if entry.is_dir() and (_has_model(entry) or _foreign(entry))]
        if kept and not _has_model(previous):
            _discard([entry for entry in older if entry.is_file()], trash)  # A summary of goals that are changing.
        _discard([entry for entry in earlier if entry not in kept], trash)
    previous.mkdir(exist_ok=True)
    for entry in kept:
        _discard([previous / entry.name], trash)
        entry.rename(previous / entry.name)
