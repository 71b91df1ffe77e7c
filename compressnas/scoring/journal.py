"""Each evaluation as a line of JSON, on disk before the next. Searches that score alike share one journal."""

import json
import os
import threading
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, TypeAdapter

from compressnas.errors import InputError
from compressnas.files import cache_folder, trim

FORMAT = 1
MAX_BYTES = 500e6

_Seconds = Annotated[FiniteFloat, Field(ge=0)]


class _Scored(BaseModel):
    """The entry of a candidate that has a score."""

    score: FiniteFloat
    seconds: _Seconds


class _Failed(BaseModel):
    """The entry of a candidate that failed."""

    score: None
    error: str
    seconds: _Seconds


class _Run(BaseModel):
    """The entry of one search, by which it resumes the same way."""

    seconds: _Seconds
    batch: PositiveInt


_Probes = tuple[list[list[NonNegativeInt]], list[Annotated[FiniteFloat, Field(gt=0)]]]  # Plans, and their times.
# By the first word of the key.
_SHAPES: dict[str, TypeAdapter[Any]] = {
    "format": TypeAdapter(PositiveInt),
    "score": TypeAdapter(_Scored | _Failed),
    "run": TypeAdapter(_Run),
    "latency": TypeAdapter(_Probes),
}


def _entry(line: bytes) -> tuple[str, Any]:
    """Raises if the line is damaged, as by a kill or an editor."""
    entry = json.loads(line)
    key, value = entry["key"], entry["value"]
    _SHAPES[key.partition(" ")[0]].validate_json(json.dumps(value), strict=True)
    return key, value


class Journal:
    """A mapping that only grows, kept in a file of the cache. A damaged line is skipped, and its work done again."""

    def __init__(self, key: str) -> None:
        trim(cache_folder("journals"), MAX_BYTES)
        self.path = cache_folder("journals") / f"{key}.jsonl"
        self._entries: dict[str, Any] = {}
        self._lock = threading.Lock()
        self.path.touch()
        for line in self.path.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
                self._entries.setdefault(*_entry(line))
        if self._entries.get("format", FORMAT) != FORMAT:
            raise InputError(f"{self.path} was written by a later version of compressnas; upgrade, or delete it.")
        if "format" not in self._entries:
            self["format"] = FORMAT

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def forget_if_fruitless(self) -> None:
        """If nothing ever worked, the cause may be mended outside all that the journal's name depends on."""
        if all(outcome["score"] is None for key, outcome in self._entries.items() if key.startswith("score")):
            self.path.unlink(missing_ok=True)

    def __setitem__(self, key: str, value: Any) -> None:
        with self._lock, self.path.open("ab", buffering=0) as file:
            self._entries[key] = value
            file.write(b"\n" + json.dumps({"key": key, "value": value}).encode())  # It starts a line of its own.
            os.fsync(file.fileno())
