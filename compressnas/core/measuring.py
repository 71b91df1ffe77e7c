"""Where times come from, and the final checks of a file there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from compressnas.core.goals import Goal
from compressnas.devices.base import Device, Identity
from compressnas.devices.capabilities import Capabilities
from compressnas.devices.opening import open_device
from compressnas.devices.targets import TargetName
from compressnas.errors import InputError
from compressnas.graph.runtime import Feed, Runner, open_session
from compressnas.latency import timing
from compressnas.latency.profiling import measure_steps
from compressnas.latency.table import Table, TableFile, read_table
from compressnas.latency.timing import Comparison, Estimate


def run_here(model: bytes, optimise: bool = True) -> Runner:
    return partial(open_session(model, optimise=optimise).run, None)


@dataclass(frozen=True)
class Measurer:
    """Gives models' times, from a device or else from a table. A given table is used as it is."""

    device: Device | None
    given: Table | None = None
    percentile: float | None = None

    @cached_property
    def file(self) -> TableFile:
        assert self.device is not None
        file = TableFile.for_device(self.device)
        measure_steps(self.device, file)
        return file

    @property
    def table(self) -> Table:
        return self.given or self.file.table

    @property
    def identity(self) -> Identity:
        return self.device.identity if self.device else self.table.identity

    @property
    def capabilities(self) -> Capabilities:
        return self.device.capabilities if self.device else self.table.capabilities

    def runner(self, model: bytes, feed: Feed, final: bool) -> Runner:
        """The target's own outputs. Before the final check, an engine is not worth its build."""
        if self.device is None:  # With a looked-up latency there is not even a table.
            return run_here(model, optimise=self.given is None or self.given.capabilities.int8_form != "symmetric")
        if final or not self.capabilities.slow_builds:
            return self.device.load(model, feed)
        return run_here(model, optimise=False)

    def measure(self, model: bytes, feed: Feed, seconds: float = 1.5) -> Estimate:
        assert self.device is not None
        if self.percentile:
            return timing.tail(self.device, model, feed, self.percentile)
        return timing.measure(self.device, model, feed, seconds)

    def compare(self, original: bytes, model: bytes, feed: Feed, goal: Goal, seconds: float) -> Comparison:
        assert self.device is not None
        if self.percentile:
            return timing.compare_tails(self.measure(original, feed), self.measure(model, feed))
        times = timing.compare(self.device, original, model, feed, seconds, loads=3)
        if 1 < goal.load(times) < 1.05 or goal.load(times) <= 1 < goal.load(times.at_worst) / 1.02:
            # Too close to call, or too unsteady: a longer look decides.
            times = timing.compare(self.device, original, model, feed, 2 * seconds, loads=5)
        return times


@contextmanager
def open_measurer(
    target: TargetName | None,
    table: TargetName | None,
    threads: int | None,
    batch: int | None,
    percentile: float | None,
    ort_library: TargetName | None,
) -> Iterator[Measurer]:
    """A table from elsewhere, with no target named, stands in for a device that is not here."""
    given = None if table is None else read_table(Path(table).expanduser())
    if given and not target:
        threads, batch = threads or given.identity.threads, batch or given.identity.stated_batch
    with open_device(target or "local", threads, batch, ort_library) as device:
        absent = given is not None and not target and given.identity != device.identity
        if absent and percentile:
            raise InputError("A table holds medians, so --percentile needs the device; name it with --target.")
        yield Measurer(None if absent else device, given, percentile)
