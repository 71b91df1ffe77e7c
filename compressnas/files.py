"""Where things are stored, and how they are written so that nobody sees half a file."""

import hashlib
import os
import sys
import uuid
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from compressnas.errors import InputError


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("COMPRESSNAS_CACHE") or user_cache_path("compressnas")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def shipped_folder(name: str) -> Path:
    """`targets` or `latency_tables`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "data" / name if (package / "data").is_dir() else package.parent / name


def imported(name: str) -> Any:
    """`package.module:attribute`, found as `python -m` would find it."""
    module, _, attribute = name.partition(":")
    if os.fspath(Path.cwd()) not in sys.path:  # It stays there, for the workers that import the module again.
        sys.path.append(os.fspath(Path.cwd()))
    return getattr(import_module(module), attribute)


def content_key(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest())
    return digest.hexdigest()[:24]


def read_small(path: Path, most: int) -> bytes:
    if path.stat().st_size > most:
        raise InputError(f"{path} is over {most / 1e6:g} MB, the limit for such a file; check the path.")
    return path.read_bytes()


def trim(folder: Path, most_bytes: float) -> None:
    """Forget the least recently used files of a cache folder, beyond a limit."""
    found = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # Another run may be trimming too.
            found.append((path.stat(), path))
    for facts, path in sorted(found, key=lambda item: -item[0].st_mtime):
        most_bytes -= facts.st_size
        if most_bytes < 0:
            path.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
