"""A training's state on disk, so that the same command goes on after it was killed."""

import io
import pickle
import time
from contextlib import suppress
from typing import Any

import torch

from compressnas.files import cache_folder, trim, write_whole

FORMAT = 1
MAX_BYTES = 5e9  # Of all the checkpoints in the cache.
LEAST_INTERVAL = 30.0  # Seconds.
SAVING_SHARE = 0.01  # Of the training's time, at most.


class Checkpoint:
    """The file of one training. Its key must change with whatever would make the saved state another training's."""

    def __init__(self, key: str) -> None:
        self.path = cache_folder("checkpoints") / f"{key}-{FORMAT}.pt"
        self._due = time.monotonic() + LEAST_INTERVAL

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def load(self) -> dict[str, Any] | None:
        """None if there is none, or it is damaged."""
        try:
            return torch.load(self.path, "cpu", weights_only=True)
        except OSError, EOFError, RuntimeError, pickle.UnpicklingError:
            return None

    def save(self, state: dict[str, Any]) -> None:
        start = time.monotonic()
        content = io.BytesIO()
        torch.save(state, content)
        with suppress(OSError):  # A full disk must not end the training that a checkpoint is there to protect.
            trim(self.path.parent, MAX_BYTES)
            write_whole(self.path, content.getvalue())
        self._due = time.monotonic() + max(LEAST_INTERVAL, (time.monotonic() - start) / SAVING_SHARE)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
