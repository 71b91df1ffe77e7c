"""Ask and tell. A strategy is a generator that yields plans and is sent their scores, higher being better.

A `Search` stands between it and the caller: it scores nothing twice, keeps to the limits, and remembers the trials. Its
course depends only on the seed and on what it is told, so telling it a journal again replays it.
"""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compressnas.strategies.feasible import Feasible
from compressnas.strategies.space import Plan

type Steps = Generator[np.ndarray, np.ndarray, Any]
FAILED = -np.inf
BATCH = 8
MAX_IDLE = 20_000  # Requests in a row that hold nothing new.


@dataclass(frozen=True)
class Options:
    """The options limit a search and tune its strategy."""

    evaluations: int = 1000
    seconds: float = np.inf  # Of scoring, summed over the trials.
    batch: int = BATCH
    seed: int = 0
    min_score: float | None = None  # Then the fastest plan with this score wins.
    encoding: str = "exponential"
    surrogate: bool = False
    trees: int = 30


@dataclass(frozen=True)
class Trial:
    """A trial is one scored plan."""

    plan: Plan
    score: float
    latency: float
    fits: bool
    seconds: float


class Search:
    """A search runs a strategy: it asks for plans' scores, is told them, and ranks the trials."""

    def __init__(
        self,
        strategy: Callable[[Search], Steps],
        feasible: Feasible,
        options: Options,
        starts: Sequence[Plan] = (),
    ) -> None:
        self.space = feasible.space
        self.feasible = feasible
        self.options = options
        self.random = np.random.default_rng(options.seed)
        self.trials: dict[Hashable, Trial] = {}
        self.mode: Plan | None = None  # Of the best plans, if a strategy made one, and it fits and is good.
        self.confirmed: list[Plan] = []  # The leaders, in the order that a costlier score gave them.
        self.notes: dict[str, Any] = {}
        self._seconds = 0.0
        self._steps = self._begin(strategy, starts)
        self._request: np.ndarray | None = next(self._steps)

    def _begin(self, strategy: Callable[[Search], Steps], starts: Sequence[Plan]) -> Steps:
        yield np.array(starts, int).reshape(len(starts), len(self.space.sizes))
        yield from strategy(self)

    @property
    def left(self) -> int:
        """The evaluations that the limits still allow."""
        by_time = (self.options.seconds - self._seconds) * max(len(self.trials), 1) / max(self._seconds, 1e-9)
        return max(int(min(self.options.evaluations - len(self.trials), by_time)), 0)

    def new(self, plans: np.ndarray, most: int) -> np.ndarray:
        """The first few that are not scored yet, and differ from each other."""
        found: dict[Hashable, Plan] = {}
        for plan in plans:
            if len(found) >= most:
                break
            if (key := self.space.key(plan)) not in self.trials:
                found.setdefault(key, plan)
        return np.array(list(found.values()), int).reshape(len(found), len(self.space.sizes))

    def draw(self, count: int) -> np.ndarray:
        """New plans within the budget. Fewer or none once the space runs out."""
        plans = self.new(self.feasible.draw(self.random, 4 * count), count)
        if len(plans) == count:
            return plans
        return self.new(np.vstack([plans, self.feasible.draw(self.random, 2000)]), count)

    def ask(self) -> list[Plan]:
        """Plans to score side by side; none at the end."""
        for _ in range(MAX_IDLE):
            if self._request is None:
                break
            if len(self.new(self._request, 1)):
                return list(self.new(self._request, min(self.options.batch, self.left)))
            scores = np.array([self.trials[self.space.key(plan)].score for plan in self._request])
            try:
                self._request = self._steps.send(scores)
            except StopIteration:
                self._request = None
        return []

    def tell(self, plans: Sequence[Plan], scores: Sequence[float], seconds: Sequence[float]) -> None:
        times = self.feasible.times(np.array(plans))
        fits = self.feasible.fits(np.array(plans))
        for plan, score, time, fit, spent in zip(plans, scores, times.tolist(), fits.tolist(), seconds, strict=True):
            recorded = float(score) if np.isfinite(score) else FAILED
            self.trials[self.space.key(plan)] = Trial(plan, recorded, time, fit, spent)
            self._seconds += spent

    def run(self, score: Callable[[Plan], float]) -> Search:
        """For scores that are cheap to get."""
        while plans := self.ask():
            self.tell(plans, [score(plan) for plan in plans], [0.0] * len(plans))
        return self

    def ranking(self, by_mode: bool = False) -> list[Trial]:
        """The trials that meet the goal, the best first, or `by_mode` the mode first."""
        least = self.options.min_score
        found = [trial for trial in self.trials.values() if trial.fits and trial.score > FAILED]
        if least is not None:
            return sorted((trial for trial in found if trial.score >= least), key=lambda trial: trial.latency)
        favourites = [self.mode] if by_mode and self.mode is not None else self.confirmed
        places = {self.space.key(plan): place for place, plan in enumerate(favourites)}

        def order(trial: Trial) -> tuple[float, float, float]:
            return places.get(self.space.key(trial.plan), np.inf), -trial.score, trial.latency

        return sorted(found, key=order)
