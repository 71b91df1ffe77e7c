"""A table of architectures with recorded metrics. A search stays within its rows, and reads only named columns."""

import csv
import gzip
import io
import zlib
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from compressnas.errors import InputError, first_line
from compressnas.spaces.family import Family
from compressnas.strategies.space import Plan, Space

MAX_BYTES = 500_000_000


def _rows(path: Path) -> tuple[list[list[str]], str]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is over 500 MB, the limit for a benchmark; leave out some columns.")
        text = content.decode("utf-8-sig")
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)), delimiter
    except (OSError, EOFError, UnicodeError, zlib.error, csv.Error) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}); save it as CSV in UTF-8.") from error


class Benchmark(Space):
    """A benchmark is the space of the architectures that a table lists, with their recorded metrics."""

    def __init__(self, path: Path, family: Family, needed: Sequence[str], optional: Sequence[str] = ()) -> None:
        """A row counts if it has every needed column. Others are NaN where they are blank."""
        super().__init__(family.sizes)
        self.family = family
        self._path = path
        self.ordered = family.ordered
        self.anchors = family.anchors
        self.links = family.links
        rows, self._delimiter = _rows(path)
        self._header = [name.strip().lower() for name in (rows or [[]])[0]]
        lines = {number: row for number, row in enumerate(rows[1:], 2) if any(map(str.strip, row))}
        if short := next((number for number, row in lines.items() if len(row) != len(self._header)), None):
            raise InputError(
                f"Line {short} of {path} has {len(lines[short])} cells, and the header {len(self._header)}."
            )
        columns = {name: self._numbers(name, lines) for name in (*needed, *optional)}
        whole = np.all([np.ones(len(lines), bool), *(np.isfinite(columns[name]) for name in needed)], axis=0)
        if not whole.any():
            raise InputError(f"{path} has no row with {' and '.join(needed) or 'an architecture'}.")
        self.plans = self._architectures(lines)[whole]
        self.columns = {name: column[whole] for name, column in columns.items()}
        self._by_plan = {plan.tobytes(): row for row, plan in reversed(list(enumerate(self.plans)))}
        self._by_key: dict[Hashable, int] = {}

    def _position(self, *names: str) -> int:
        for name in (given.strip().lower() for given in names):
            if self._header.count(name) > 1:
                raise InputError(f"{self._path} has two columns named '{name}'; rename one.")
            if name in self._header:
                return self._header.index(name)
        shown = ", ".join(self._header[:12])
        if len(self._header) > 12:
            shown += ", ..."
        raise InputError(f"{self._path} has no column '{names[0]}'; it has {shown[:300] or 'none'}.")

    def _numbers(self, name: str, lines: dict[int, list[str]]) -> np.ndarray:
        position = self._position(name)
        numbers = []
        for number, row in lines.items():
            text = row[position].strip().removesuffix("%")
            try:  # Spreadsheets that write semicolons write decimal commas.
                numbers.append(float((text.replace(",", ".") if self._delimiter == ";" else text) or "nan"))
            except ValueError:
                raise InputError(
                    f"Line {number} of {self._path} has '{text[:40]}' for {name}; give a number."
                ) from None
        return np.array(numbers)

    def _architectures(self, lines: dict[int, list[str]]) -> np.ndarray:
        whole = {"arch", "architecture"} & set(self._header)
        positions = [self._position(name) for name in (sorted(whole)[:1] or self.family.columns)]
        plans = []
        for number, row in lines.items():
            text = " ".join(row[position].strip() for position in positions)
            try:
                plans.append(self.family.parse(text))
            except ValueError:
                raise InputError(
                    f"Line {number} of {self._path} has the unknown architecture '{text[:200]}'."
                ) from None
        valid = self.family.valid(np.array(plans, int))
        if not valid.all():
            raise InputError(f"Line {list(lines)[valid.argmin()]} of {self._path} has an invalid architecture.")
        return np.array(plans, int)

    def rows(self, plans: np.ndarray) -> np.ndarray:
        """-1 where the table has neither the plan nor another that makes the same network."""
        found = np.array([self._by_plan.get(plan.tobytes(), -1) for plan in plans], int)
        absent = np.flatnonzero(found < 0)
        for index in absent[self.family.valid(plans[absent])]:
            self._by_key = self._by_key or {self.family.key(plan): row for row, plan in enumerate(self.plans)}
            found[index] = self._by_key.get(self.family.key(plans[index]), -1)
        return found

    def look_up(self, name: str, plans: np.ndarray) -> np.ndarray:
        return np.append(self.columns[name], np.nan)[self.rows(plans)]

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        return self.plans[random.integers(len(self.plans), size=count)]

    def valid(self, plans: np.ndarray) -> np.ndarray:
        return self.rows(plans) >= 0

    def key(self, plan: Plan) -> Hashable:
        """Each row has its own records, so no two are the same."""
        return self.rows(plan[None])[0]

    def coordinates(self, plans: np.ndarray) -> np.ndarray:
        return self.family.coordinates(plans)

    def mode(self, plans: np.ndarray) -> Plan:
        return self.family.mode(plans)
