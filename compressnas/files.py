"""Where things are stored, and how they are written so that nobody sees half a file."""

import hashlib
import os
import uuid
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("COMPRESSNAS_CACHE") or user_cache_path("compressnas")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def shipped_folder(name: str) -> Path:
    """`targets` or `latency_tables`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "data" / name if (package / "data").is_dir() else package.parent / name


def content_key(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest())
    return digest.hexdigest()[:24]


def write_whole(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
