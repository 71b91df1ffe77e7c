"""Each evaluation as a line of JSON, on disk before the next. Searches that score alike share one journal."""

import json
import os
import threading
from contextlib import suppress
from typing import Any

from compressnas.errors import InputError
from compressnas.files import cache_folder, trim

FORMAT = 1
MAX_BYTES = 500e6


class Journal:
    def __init__(self, key: str) -> None:
        trim(cache_folder("journals"), MAX_BYTES)
        self.path = cache_folder("journals") / f"{key}.jsonl"
        self._entries: dict[str, Any] = {}
        self._lock = threading.Lock()
        self.path.touch()
        for line in self.path.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # A kill may leave half a line.
                entry = json.loads(line)
                self._entries.setdefault(entry["key"], entry["value"])
        if self._entries.get("format", FORMAT) != FORMAT:
            raise InputError(f"{self.path} was written by a later version of compressnas; upgrade, or delete it.")
        if "format" not in self._entries:
            self["format"] = FORMAT

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def forget_if_fruitless(self) -> None:
        """If nothing ever worked, the cause may be mended outside all that the journal's name depends on."""
        if all(own["score"] is None for key, own in self._entries.items() if key.startswith("score")):
            self.path.unlink(missing_ok=True)

    def __setitem__(self, key: str, value: Any) -> None:
        with self._lock, self.path.open("ab", buffering=0) as file:
            self._entries[key] = value
            file.write(b"\n" + json.dumps({"key": key, "value": value}).encode())  # It starts a line of its own.
            os.fsync(file.fileno())
