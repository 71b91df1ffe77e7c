"""Stage results, stored under a key made from the content of their inputs."""

import io
import zipfile

import numpy as np

from compressnas.files import cache_folder, trim, write_whole

MAX_BYTES = 2e9


def fetch(key: str) -> dict[str, np.ndarray] | None:
    path = cache_folder("stages") / f"{key}.npz"
    try:
        with np.load(path) as stored:
            arrays = dict(stored)
    except OSError, ValueError, EOFError, zipfile.BadZipFile:  # Absent or damaged: the stage runs again.
        return None
    path.touch()
    return arrays


def keep(key: str, arrays: dict[str, np.ndarray]) -> None:
    """Store a result, and forget the least recently used ones beyond the limit."""
    folder = cache_folder("stages")
    content = io.BytesIO()
    np.savez(content, **arrays)  # type: ignore[arg-type]
    write_whole(folder / f"{key}.npz", content.getvalue())
    trim(folder, MAX_BYTES)
