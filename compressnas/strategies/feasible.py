"""Draw plans that meet a budget: by rejection, and where they are too rare for that, by walking among them."""

from functools import cached_property

import numpy as np

from compressnas.strategies.space import Measure, Plan, Space

DRAWS = 2000
MAX_REJECTION_ROUNDS = 10
DESCENTS = 4
MAX_DESCENT_STEPS = 2000
WALK_STEPS_PER_CHOICE = 6
MAX_WALK_STEPS = 200


class Feasible:
    """The feasible set holds a space's valid plans whose latency is within a budget."""

    def __init__(self, space: Space, latency: Measure | None = None, budget: float = np.inf) -> None:
        self.space = space
        self.latency = latency
        self.budget = budget
        self._walkers: np.ndarray | None = None

    def times(self, plans: np.ndarray) -> np.ndarray:
        """Infinite for invalid plans. Without a latency, all others take no time."""
        valid = self.space.valid(plans)
        times = np.full(len(plans), np.inf)
        times[valid] = self.latency(plans[valid]) if self.latency and valid.any() else 0
        return times

    def fits(self, plans: np.ndarray) -> np.ndarray:
        times = self.times(plans)
        return np.isfinite(times) & (times <= self.budget)

    def _descend(self, plan: Plan) -> Plan:
        for _ in range(MAX_DESCENT_STEPS):
            plans = np.vstack([plan, self.space.everything.neighbours(plan)])
            best = self.times(plans).argmin()
            if best == 0:
                break
            plan = plans[best]
        return plan

    @cached_property
    def fastest(self) -> Plan:
        """The least latency that descents from the quickest of many draws reach."""
        plans = np.vstack([self.space.everything.last, self.space.sample(np.random.default_rng(0), 10 * DRAWS)])
        found = np.array([self._descend(plan) for plan in plans[self.times(plans).argsort()[:DESCENTS]]])
        return found[self.times(found).argmin()]

    def draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        """`count` plans, which may repeat; none if no plan fits."""
        found = np.zeros((0, len(self.space.sizes)), int)
        for _ in range(MAX_REJECTION_ROUNDS if self._walkers is None else 0):
            plans = self.space.sample(random, max(DRAWS, count) if len(found) or self.latency else count)
            found = np.vstack([found, plans[self.fits(plans)]])
            if len(found) >= count:
                return found[:count]
        if self._walkers is None:
            self._walkers = found if len(found) else self.fastest[None][self.fits(self.fastest[None])]
        if not len(self._walkers):
            return self._walkers
        plans = self._walkers[random.integers(len(self._walkers), size=count)]
        for _ in range(min(WALK_STEPS_PER_CHOICE * len(self.space.sizes), MAX_WALK_STEPS)):
            moved = self.space.mutate(plans, random)
            plans = np.where(self.fits(moved)[:, None], moved, plans)
        self._walkers = np.vstack([plans, self._walkers])[:DRAWS]
        return plans
