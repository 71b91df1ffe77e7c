"""The time limit, and the progress bars that go with it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from compressnas.reporting.text import printable


class Clock:
    """A clock counts a run's seconds against its time limit, and shows its stages on standard error."""

    def __init__(self, limit: float, show: bool, started: float | None = None) -> None:
        self.limit = limit
        self.stages: dict[str, float] = {}
        self.uncounted: Callable[[], float] = lambda: 0.0  # Engine builds, which would leave no time for recovery.
        self._paused = 0.0
        self._said = ""
        self._started = started or time.monotonic()
        self._console = Console(stderr=True, quiet=not show, markup=False, emoji=False, highlight=False)

    @property
    def elapsed(self) -> float:
        return self.total - self.uncounted() - self._paused

    @property
    def total(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.limit - self.elapsed

    def summary(self) -> dict[str, float]:
        return {"total": round(self.total, 2), **self.stages}

    def say(self, message: str) -> None:
        self._said = message
        self._console.print(f"[{self.elapsed:5.0f} s] {printable(message)}", soft_wrap=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._paused += time.monotonic() - start

    @contextmanager
    def stage(self, name: str, announce: bool = True) -> Iterator[Callable[[float], None]]:
        """Yields a function that takes the share done. Without a terminal there is a line in place of the bar."""
        start = self.elapsed
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        drawn = self._console.is_terminal and not self._console.quiet
        if announce and not drawn and name != self._said:
            self.say(name)
        with Progress(*columns, console=self._console, disable=not drawn, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task(printable(name), total=1)
            yield lambda share: bar.update(task, completed=share)
        self.stages[name] = round(self.stages.get(name, 0) + self.elapsed - start, 2)
