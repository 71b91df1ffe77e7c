"""From raw times to a figure with an interval."""

from dataclasses import dataclass, replace

import numpy as np

from compressnas.devices.base import Device
from compressnas.graph.runtime import Feed

DISTURBED = 1.5  # A round this much slower than the quick ones shared the processor with something.
TAIL_RUNS = 5


@dataclass(frozen=True)
class Estimate:
    """A median, or another percentile, with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    original_ms: Estimate
    latency_ms: Estimate
    speedup: Estimate

    @property
    def at_worst(self) -> "Comparison":
        ms, speedup = self.latency_ms, self.speedup
        return replace(self, latency_ms=replace(ms, value=ms.high), speedup=replace(speedup, value=speedup.low))


def _median(loads: list[np.ndarray]) -> Estimate:
    """The interval covers both the spread of the rounds and the shift from one load of the model to the next."""
    ordered = np.sort(np.concatenate(loads))
    reach = 0.98 * np.sqrt(len(ordered))
    ranks = np.clip([int(len(ordered) / 2 - reach), int(len(ordered) / 2 + reach)], 0, len(ordered) - 1)
    value, medians = float(np.median(ordered)), [np.median(load) for load in loads]
    shift = float(np.std(medians) / np.sqrt(len(loads))) * 2
    return Estimate(value, min(float(ordered[ranks[0]]), value - shift), max(float(ordered[ranks[1]]), value + shift))


def quiet_rounds(rounds: np.ndarray) -> np.ndarray:
    totals = rounds.sum(axis=1)
    return rounds[totals <= DISTURBED * np.quantile(totals, 0.25)]


def _loads(device: Device, models: list[bytes], feed: Feed, seconds: float, count: int) -> list[np.ndarray]:
    """Where the weights land in memory shifts a time, so the models are loaded several times."""
    loads = []
    for _ in range(count):
        rounds = device.time([(model, feed) for model in models], seconds / count)
        if len(quiet_rounds(rounds)) < 0.7 * len(rounds):
            rounds = np.concatenate([rounds, device.time([(model, feed) for model in models], seconds / count)])
        loads.append(quiet_rounds(rounds))
    return loads


def measure(device: Device, model: bytes, feed: Feed, seconds: float = 1.5, loads: int = 3) -> Estimate:
    return _median([load[:, 0] for load in _loads(device, [model], feed, seconds, loads)])


def tail(device: Device, model: bytes, feed: Feed, percentile: float) -> Estimate:
    """No run is dropped here, and there are enough of them for several to lie beyond the percentile."""
    share, times = percentile / 100, device.time([(model, feed)], 0.5)[:, 0]
    while (lacking := TAIL_RUNS / (1 - share) - len(times)) > 0:
        seconds = float(np.clip(lacking * times.mean() / 1000, 0.2, 10))
        times = np.append(times, device.time([(model, feed)], seconds)[:, 0])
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
