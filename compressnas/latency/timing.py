"""From raw times to a figure with an interval."""

from dataclasses import dataclass, replace

import numpy as np

from compressnas.devices.base import Device, Rounds
from compressnas.graph.runtime import Feed

DISTURBED = 1.5  # A round this much slower than the quick ones shared the processor with something.
UNINTERRUPTED = 0.9  # The least share of a run's time that it spent on the processor.
TAIL_RUNS = 5


@dataclass(frozen=True)
class Estimate:
    """A median, or another percentile, with its 95% interval."""

    value: float
    low: float
    high: float


def exactly(value: float) -> Estimate:
    return Estimate(value, value, value)


@dataclass(frozen=True)
class Comparison:
    """The times of the original and of a candidate, and their ratio."""

    original_ms: Estimate
    latency_ms: Estimate
    speedup: Estimate

    @property
    def at_worst(self) -> Comparison:
        ms = self.latency_ms
        speedup = self.speedup
        return replace(self, latency_ms=replace(ms, value=ms.high), speedup=replace(speedup, value=speedup.low))


def _median(loads: list[np.ndarray]) -> Estimate:
    """The interval covers both the spread of the rounds and the shift from one load of the model to the next."""
    ordered = np.sort(np.concatenate(loads))
    reach = 0.98 * np.sqrt(len(ordered))
    ranks = np.clip([int(len(ordered) / 2 - reach), int(len(ordered) / 2 + reach)], 0, len(ordered) - 1)
    value = float(np.median(ordered))
    medians = [np.median(load) for load in loads]
    shift = float(np.std(medians) / np.sqrt(len(loads))) * 2
    return Estimate(value, min(float(ordered[ranks[0]]), value - shift), max(float(ordered[ranks[1]]), value + shift))


def uninterrupted_ms(rounds: Rounds) -> np.ndarray:
    """The times with a busy neighbour's turns on the core taken out. They suit a median, never a tail.

    Such a neighbour interrupts long runs and spares short ones, which would inflate every speed-up.
    """
    wall = rounds.wall_ms
    processor = rounds.processor_ms
    if processor is None or not processor.all() or processor.sum() >= UNINTERRUPTED * wall.sum():
        return wall
    # An interrupted run also pays to refill the caches, so it counts as one of its model's quickest.
    return np.where(processor < UNINTERRUPTED * wall, np.quantile(processor, 0.1, axis=0), wall)


def _quiet_rounds(ms: np.ndarray) -> np.ndarray:
    totals = ms.sum(axis=1)
    return ms[totals <= DISTURBED * np.quantile(totals, 0.25)]


def median_ms(rounds: Rounds) -> np.ndarray:
    """Each job's median over the rounds that nothing disturbed."""
    return np.median(_quiet_rounds(uninterrupted_ms(rounds)), axis=0)


def _loads(device: Device, models: list[bytes], feed: Feed, seconds: float, count: int) -> list[np.ndarray]:
    """Where the weights land in memory shifts a time, so the models are loaded several times."""

    def take() -> np.ndarray:
        return uninterrupted_ms(device.time([(model, feed) for model in models], seconds / count))

    loads = []
    for _ in range(count):
        ms = take()
        if len(_quiet_rounds(ms)) < 0.7 * len(ms):
            ms = np.concatenate([ms, take()])
        loads.append(_quiet_rounds(ms))
    return loads


def measure(device: Device, model: bytes, feed: Feed, seconds: float = 1.5, loads: int = 3) -> Estimate:
    return _median([load[:, 0] for load in _loads(device, [model], feed, seconds, loads)])


def tail(device: Device, model: bytes, feed: Feed, percentile: float) -> Estimate:
    """No run is dropped or corrected here, and there are enough for several to lie beyond the percentile."""
    share = percentile / 100
    times = device.time([(model, feed)], 0.5).wall_ms[:, 0]
    while (lacking := TAIL_RUNS / (1 - share) - len(times)) > 0:
        seconds = float(np.clip(lacking * times.mean() / 1000, 0.2, 10))
        times = np.append(times, device.time([(model, feed)], seconds).wall_ms[:, 0])
    reach = 1.96 * np.sqrt(share * (1 - share) / len(times))
    return Estimate(*np.quantile(times, np.clip([share, share - reach, share + reach], 0, 1)).tolist())


def compare_tails(original: Estimate, candidate: Estimate) -> Comparison:
    ratio = Estimate(original.value / candidate.value, original.low / candidate.high, original.high / candidate.low)
    return Comparison(original, candidate, ratio)


def compare(device: Device, original: bytes, candidate: bytes, feed: Feed, seconds: float, loads: int) -> Comparison:
    taken = _loads(device, [original, candidate], feed, seconds, loads)
    return Comparison(
        original_ms=_median([load[:, 0] for load in taken]),
        latency_ms=_median([load[:, 1] for load in taken]),
        speedup=_median([load[:, 0] / load[:, 1] for load in taken]),
    )
