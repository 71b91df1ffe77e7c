"""Latency tables: measured times of layers on one device, as versioned JSON."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock
from pydantic import BaseModel, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from compressnas.devices.base import Identity
from compressnas.devices.targets import describe_invalid
from compressnas.errors import InputError
from compressnas.files import cache_folder, content_key, shipped_folder, write_whole


class Signature(NamedTuple):
    kind: str
    precision: str
    positions_in: PositiveInt  # Pixels or time steps, times the batch size.
    positions: PositiveInt
    inputs: PositiveInt  # Channels, for each group.
    outputs: PositiveInt


class Entry(NamedTuple):
    signature: Signature
    ms: NonNegativeFloat
    spread_ms: NonNegativeFloat  # The standard deviation of its measurements.
    measurements: PositiveInt


class Table(BaseModel):
    format: Literal[1] = 1
    identity: Identity
    reference_ms: PositiveFloat | None = None  # A fixed small network's time; entries are scaled to it against drift.
    width_steps: dict[str, PositiveInt] = {}
    variants: dict[str, int] = {}  # How many variants of each model were timed, by a key of its layers.
    entries: list[Entry] = []

    def add(self, measured: Iterable[tuple[Signature, float]]) -> None:
        known = {entry.signature: entry for entry in self.entries}
        for signature, ms in measured:
            _, mean, spread, count = known.get(signature, (signature, ms, 0.0, 0))
            updated = mean + (ms - mean) / (count + 1)
            variance = (count * spread**2 + (ms - mean) * (ms - updated)) / (count + 1)
            known[signature] = Entry(signature, round(updated, 6), round(abs(variance) ** 0.5, 6), count + 1)
        self.entries = list(known.values())


def read_table(path: Path) -> Table:
    shipped = shipped_folder("latency_tables") / f"{path.name}.json"
    path = shipped if not path.exists() and shipped.is_file() else path
    if not path.is_file():
        raise InputError(f"There is no latency table at {path}; make one with `compressnas profile MODEL --out`.")
    try:
        return Table.model_validate_json(path.read_text("utf-8-sig", errors="replace"))
    except ValidationError as error:
        raise InputError(f"{path} is not a latency table ({describe_invalid(error)}); profile again.") from error


def write_table(table: Table, path: Path) -> None:
    header = json.dumps(table.model_dump(exclude={"entries"}), indent=1).removesuffix("\n}")
    rows = ",\n".join(f"  {json.dumps(entry)}" for entry in table.entries)
    write_whole(path, f'{header},\n "entries": [\n{rows}\n ]\n}}\n'.encode())


class TableFile:
    """A table that several runs may extend at once. Every change is on disk before the next measurement."""

    def __init__(self, identity: Identity, path: Path | None = None) -> None:
        self.path = path or cache_folder("tables") / f"{content_key(identity.model_dump())}.json"
        self._identity = identity
        self._lock = FileLock(cache_folder("locks") / content_key(self.path.resolve()))
        self.table = self._read()

    def _read(self) -> Table:
        table = read_table(self.path) if self.path.exists() else Table(identity=self._identity)
        if table.identity != self._identity:
            raise InputError(
                f"{self.path} was measured on {table.identity.describe()}, not on {self._identity.describe()}; "
                "name another file."
            )
        return table

    def __enter__(self) -> Table:
        self._lock.acquire()
        self.table = self._read()
        return self.table

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                write_table(self.table, self.path)
        finally:
            self._lock.release()
