"""Choose the range of one value: a narrower one has finer steps, and clips more."""

import math
from collections import Counter

import torch
from torch import Tensor

DRAWS = 30_000
LIMITS_PER_OCTAVE = 8
LEAST_LIMIT = 0.4  # Of the highest peak. A gradient says little about a change that is larger.
CLIPPING_WEIGHT = 4  # Few samples show few of the peaks that matter.
_CLIPPED_SHARES = torch.linspace(0.7, 0, 15)


def _sample_bounds(x: Tensor) -> Tensor:
    """[sample, (least, greatest)]"""
    x = x.reshape(1, -1) if x.ndim < 2 else x
    within = tuple(range(1, x.ndim))
    return torch.stack([x.amin(within), x.amax(within)], 1).cpu()


def _limits(peaks: Tensor) -> Tensor:
    """Where to consider clipping, given each sample's peak.

    What comes off is a share of the usual peak, not of the highest: a sample that peaks far above the rest may be
    the only one of a rare class, and the draws seldom catch its few large values.
    """
    peaks = peaks.clamp(min=0)
    return peaks.max() - _CLIPPED_SHARES * peaks.median()


def _flat(x: Tensor) -> Tensor:
    return (x.movedim(1, -1) if x.ndim == 4 else x).flatten()


class _Tail:
    """The divergence that clipping one side of a value would cause, at limits that are powers of one ratio."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._peak = 0.0
        self._damage: Counter[int] = Counter()

    def _powers(self, top: float) -> range:
        if top <= 0 or not 0 < self._peak < math.inf:
            return range(0)
        first, last = (math.ceil(LIMITS_PER_OCTAVE * math.log2(x)) for x in (LEAST_LIMIT * self._peak, top))
        return range(first, last)

    def add(self, x: Tensor, gradient: Tensor, peak: float) -> None:
        self._peak = max(self._peak, peak)
        if powers := self._powers(peak):
            limits = 2 ** (x.new_tensor(powers) / LIMITS_PER_OCTAVE)
            beyond = (x > limits[0] if self._sign > 0 else x < -limits[0]).nonzero()[:, 0]
            effects = (self._sign * x[beyond] - limits[:, None]).clamp(min=0) @ gradient[beyond]
            self._damage.update(dict(zip(powers, effects.square().tolist(), strict=True)))

    def best(self, limit: float, other_side: float, sensitivity: float) -> float:
        """At most `limit`. `sensitivity` is the divergence that noise of unit variance causes."""
        costs = {2 ** (power / LIMITS_PER_OCTAVE): self._damage[power] for power in self._powers(limit)}
        costs[limit] = 0
        return min(costs, key=lambda x: sensitivity * ((x + other_side) / 255) ** 2 / 12 + CLIPPING_WEIGHT * costs[x])


class Spread:
    """Gathers what the samples show of one value, of which only the `useful` part needs steps."""

    def __init__(self, useful: tuple[float, float]) -> None:
        self._useful = useful
        self._random = torch.Generator().manual_seed(0)
        self._bounds: list[Tensor] = []
        self._draws: list[Tensor] = []
        self._sensitivity = 0.0
        self._below, self._above = _Tail(-1), _Tail(1)

    @property
    def draws(self) -> Tensor:
        return torch.cat(self._draws)

    def add(self, x: Tensor, gradient: Tensor | None = None) -> None:
        """`gradient` is that of a probe of the outputs."""
        bounds, flat = _sample_bounds(x).clamp(*self._useful), _flat(x)
        self._bounds.append(bounds)
        self._draws.append(flat[torch.randint(len(flat), (DRAWS,), generator=self._random)].cpu().clamp(*self._useful))
        if gradient is not None:
            slopes = _flat(gradient)
            self._sensitivity += float(slopes @ slopes)
            self._above.add(flat, slopes, float(bounds.max()))
            if self._useful[0] == -math.inf:  # Else it is cut where its activation flattens, and much lies there.
                self._below.add(flat, slopes, -float(bounds.min()))

    def _least_squares_range(self) -> tuple[float, float]:
        bounds, draws = torch.cat(self._bounds), self.draws
        low, high = -_limits(-bounds[:, 0]), _limits(bounds[:, 1])
        tails = draws[(draws < low[0]) | (draws > high[0])]
        clipping = (tails - tails.clamp(low[:, None], high[:, None])).square().sum(1) / len(draws)
        # A clipped peak is a strong feature, and its error is a bias, so it counts for more than rounding noise.
        best = int((((high - low) / 255) ** 2 / 12 * (draws != 0).float().mean() + 8 * clipping).argmin())
        return float(low[best]), float(high[best])

    def best_range(self) -> tuple[float, float]:
        """The one that changes the value least, narrowed as far as the outputs gain by it."""
        low, high = self._least_squares_range()
        if 0 < self._sensitivity < math.inf:
            high = self._above.best(high, -low, self._sensitivity)
            low = -self._below.best(-low, high, self._sensitivity)
        return low, high
