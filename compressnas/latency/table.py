"""Latency tables: measured times of layers on one device, as versioned JSON."""

import json
import re
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from filelock import FileLock
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from compressnas.devices.base import Device, Identity
from compressnas.devices.capabilities import Capabilities, implied_capabilities
from compressnas.devices.targets import describe_invalid
from compressnas.errors import InputError
from compressnas.files import cache_folder, content_key, read_small, shipped_folder, trim, write_whole

MAX_TABLE_BYTES = 100_000_000
MAX_CACHED_ENTRIES = 500_000  # In one cached table.
MAX_CACHED_BYTES = 500e6  # In all of them.
_WINDOW = re.compile(r"Conv\w* ([\dx]+)/")
PositiveInt = Annotated[int, Field(gt=0, lt=2**40)]


class Signature(NamedTuple):
    """What a layer's time depends on: its kind, its precision and its sizes."""

    kind: str
    precision: str
    positions_in: PositiveInt  # Pixels or time steps, times the batch size.
    positions: PositiveInt
    inputs: PositiveInt  # Channels, for each group.
    outputs: PositiveInt

    @property
    def work(self) -> float:
        """The layer's multiplications, or its elements if it has no weights."""
        window = _WINDOW.match(self.kind)
        taps = prod(map(int, window[1].split("x"))) if window else 1
        return float(taps * self.positions * self.inputs * self.outputs)


class Entry(NamedTuple):
    """The pooled measurements of one signature."""

    signature: Signature
    ms: NonNegativeFloat
    spread_ms: NonNegativeFloat  # The standard deviation of its measurements.
    measurements: PositiveInt

    def scaled(self, factor: float) -> Entry:
        return self._replace(ms=round(self.ms * factor, 6), spread_ms=round(self.spread_ms * factor, 6))


class Table(BaseModel):
    """The measured times of layers on one device, with what is known about that device."""

    model_config = ConfigDict(allow_inf_nan=False)

    format: Literal[1] = 1
    identity: Identity
    capabilities: Capabilities = Capabilities(precisions=())  # If not given, what the identity implies.
    reference_ms: PositiveFloat | None = None  # A fixed small network's time; entries are scaled to it against drift.
    width_steps: dict[str, PositiveInt] = {}
    staircase: dict[PositiveInt, PositiveFloat] = {}  # The time of a few convolutions, at each width.
    state: dict[str, Any] = {}  # The device's clocks and temperatures at the last measurement.
    variants: dict[str, NonNegativeInt] = {}  # How many variants of each model were timed, by a key of its layers.
    entries: list[Entry] = []

    @model_validator(mode="after")
    def _imply_capabilities(self) -> Self:
        if "capabilities" not in self.model_fields_set:
            implied = implied_capabilities(self.identity.device, self.identity.runtime)
            # A target file may have asked for a precision that is not usual on its device.
            measured = sorted({entry.signature.precision for entry in self.entries} & {"int8", "fp16"})
            precisions = tuple(dict.fromkeys([*implied.precisions, *measured]))
            self.capabilities = implied.model_copy(update={"precisions": precisions})
        return self

    def add(self, measured: Iterable[tuple[Signature, float]]) -> None:
        self._pool(Entry(signature, ms, 0.0, 1) for signature, ms in measured)

    def merge(self, other: Table) -> None:
        known_saturation = other.capabilities.saturates is not None and self.capabilities.saturates is None
        if known_saturation or not self.entries:
            self.capabilities = other.capabilities
        self.reference_ms = self.reference_ms or other.reference_ms
        scale = self.reference_ms / other.reference_ms if self.reference_ms and other.reference_ms else 1
        known = set(self.entries)  # Merging a table twice must not count its measurements twice.
        self._pool(scaled for entry in other.entries if (scaled := entry.scaled(scale)) not in known)
        self.width_steps = other.width_steps | self.width_steps
        self.staircase = self.staircase or other.staircase
        self.variants |= {key: max(count, self.variants.get(key, 0)) for key, count in other.variants.items()}

    def _pool(self, entries: Iterable[Entry]) -> None:
        known = {entry.signature: entry for entry in self.entries}
        for signature, ms, added_spread, added in entries:
            _, mean, spread, count = known.get(signature, (signature, ms, 0.0, 0))
            total = count + added
            pooled = mean + (ms - mean) * added / total
            variance = (count * spread**2 + added * (added_spread**2 + (ms - mean) * (ms - pooled))) / total
            known[signature] = Entry(signature, round(pooled, 6), round(abs(variance) ** 0.5, 6), total)
        self.entries = list(known.values())


def read_table(path: Path) -> Table:
    shipped = shipped_folder("latency_tables") / f"{path.name}.json"
    path = shipped if not path.exists() and shipped.is_file() else path
    if not path.is_file():
        raise InputError(f"There is no latency table at {path}; make one with `compressnas profile MODEL --out`.")
    try:
        return Table.model_validate_json(read_small(path, MAX_TABLE_BYTES).decode("utf-8-sig", "replace"))
    except ValidationError as error:
        raise InputError(f"{path} is not a latency table ({describe_invalid(error)}); profile again.") from error


def write_table(table: Table, path: Path) -> None:
    header = json.dumps(table.model_dump(exclude={"entries"}, exclude_none=True), indent=1).removesuffix("\n}")
    rows = "  " + json.dumps(table.entries)[1:-1].replace("], [[", "],\n  [[")
    write_whole(path, f'{header},\n "entries": [\n{rows}\n ]\n}}\n'.encode())


class TableFile:
    """A table that several runs may extend at once. Every change is on disk before the next measurement."""

    def __init__(self, identity: Identity, path: Path | None = None, capabilities: Capabilities | None = None) -> None:
        self.path = path or cache_folder("tables") / f"{content_key(identity.model_dump(exclude_defaults=True))}.json"
        self._identity = identity
        self._capabilities = capabilities
        self._cached = path is None
        self._lock = FileLock(cache_folder("locks") / content_key(self.path.resolve()))
        self._seen = self._stamp()
        self.table = self._read()

    @classmethod
    def for_device(cls, device: Device, path: Path | None = None) -> Self:
        """The table of a device that is here, which also records the device's capabilities."""
        return cls(device.identity, path, device.capabilities)

    def _stamp(self) -> tuple[int, int] | None:
        return (self.path.stat().st_ino, self.path.stat().st_mtime_ns) if self.path.exists() else None

    def _read(self) -> Table:
        table = read_table(self.path) if self.path.exists() else Table(identity=self._identity)
        if table.identity != self._identity:
            raise InputError(
                f"{self.path} was measured on {table.identity.describe()}, not on {self._identity.describe()}; "
                "name another file."
            )
        table.capabilities = self._capabilities or table.capabilities
        return table

    def __enter__(self) -> Table:
        self._lock.acquire()
        if self._seen != self._stamp():
            self.table = self._read()
        return self.table

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                if self._cached and len(self.table.entries) > MAX_CACHED_ENTRIES:
                    self.table.entries = self.table.entries[-MAX_CACHED_ENTRIES // 2 :]
                    self.table.variants = {}
                write_table(self.table, self.path)
                self._seen = self._stamp()
                trim(cache_folder("tables"), MAX_CACHED_BYTES)
        finally:
            self._lock.release()
