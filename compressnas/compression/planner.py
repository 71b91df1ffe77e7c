"""Select plans under T(α), and correct T by timing them on the target."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from compressnas.compression.plan_latency import PlanLatency
from compressnas.core.goals import Goal
from compressnas.devices.base import Device
from compressnas.latency.timing import Comparison, Estimate, compare
from compressnas.strategies import greedy
from compressnas.strategies.space import Measure, Plan, Region
from compressnas.strategies.summed import Summed

# The load to aim at: close to the budget, with room for the noise of the final measurement.
LOWEST_LOAD, AIM, HIGHEST_LOAD = 0.945, 0.965, 0.98
MAX_CORRECTIONS = 10
# A dropped branch is priced whole, with the change of scale that the refit undoes; other levers' prices leave that out.
LASTING = {"depth": 0.6}
TILT = 3.0
LAVISH = 0.85


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    region: Region
    tilt: Mapping[str, float] = field(default_factory=dict)  # Factors on some levers' damage.
    timing: Comparison | None = None
    settled: bool = False  # Chosen by another strategy, or already recovered: it is only trimmed, if it misses.

    def fits(self, goal: Goal) -> bool:
        return self.timing is not None and goal.load(self.timing) <= 1


class Planner:
    def __init__(self, latency: PlanLatency, damage: np.ndarray, device: Device | None, original_ms: float) -> None:
        self.latency, self.plans = latency, latency.layers.plans
        self._damage, self._device, self._original_ms = damage, device, original_ms
        self._unit = latency.one(self.plans.original)
        self._timed: dict[bytes, Comparison] = {}

    def damage(self, tilt: Mapping[str, float]) -> Measure:
        table = self._damage.copy()
        for lever in self.plans.levers:
            table[self.plans.span(lever.name)] *= LASTING.get(lever.name, 1) * tilt.get(lever.name, 1)
        return Summed(lambda plans: table[np.arange(len(table)), plans] * self.plans.matters(plans), self.plans.reach)

    def estimate(self, plan: Plan) -> float:
        return float(self.damage({})(plan[None])[0])

    def predicted_ms(self, plan: Plan) -> float:
        return self.latency.one(plan) / self._unit * self._original_ms

    def time(self, plan: Plan) -> Comparison:
        """The plan's time beside the original's: measured, or by the table alone where there is no device."""
        if self._device is None:
            ms = self.predicted_ms(plan)
            return Comparison(*(Estimate(x, x, x) for x in (self._original_ms, ms, self._original_ms / ms)))
        loaded = self.plans.loaded
        if plan.tobytes() not in self._timed:
            self._timed[plan.tobytes()] = compare(
                self._device, loaded.content, self.plans.skeleton(plan), loaded.feed, 0.8, loads=2
            )
        return self._timed[plan.tobytes()]

    def _regions(self) -> list[Region]:
        """Resolution and the precision switch change every layer at once, so each setting is searched alone."""
        regions, plans = [self.plans.everything], self.plans
        if switch := plans.span("precision")[:1]:
            regions = [regions[0].pin(switch, 1), regions[0].pin(plans.span("precision"), 0)]
        for choice in plans.span("resolution"):
            regions = [region.pin([choice], level) for region in regions for level in range(region.last[choice] + 1)]
        return regions

    @cached_property
    def cheapest(self) -> Proposal:
        floors = [Proposal(greedy.cheapest(region, self.latency), region) for region in self._regions()]
        return min(floors, key=lambda proposal: self.latency.one(proposal.plan))

    def _budget(self, goal: Goal) -> float:
        return AIM * goal.share(self._original_ms) * self._unit

    def _propose(
        self, region: Region, tilt: Mapping[str, float], budget: float, start: Plan | None = None
    ) -> list[Proposal]:
        plan = greedy.select(region, self.damage(tilt), self.latency, budget, start)
        return [] if plan is None else [Proposal(plan, region, tilt)]

    def proposals(self, goal: Goal, count: int) -> list[Proposal]:
        """Different plans for one goal, the most promising first. Damage does not add up exactly, so trials decide."""
        budget = self._budget(goal)
        found: list[Proposal] = []
        for region in self._regions():
            if self.estimate(region.first) < TILT * min((self.estimate(own.plan) for own in found), default=np.inf):
                found += self._propose(region, {}, budget, region.first)
        found.sort(key=lambda proposal: self.estimate(proposal.plan))
        if not found:
            return []
        best = min(found[0], *self._propose(found[0].region, {}, budget), key=lambda own: self.estimate(own.plan))
        if self.latency.one(best.plan) < LAVISH * budget and best.plan[self.plans.span("depth")].any():
            # One large branch overshoots the goal. Its price is the least certain, so it must win a trial.
            return [*self._propose(best.region.pin(self.plans.span("depth"), 0), {}, budget), best]
        others: list[Proposal] = []
        if count > 1:
            shaping = [name for name in ("width", "depth", "rank") if self.plans.span(name)]
            for name in shaping if len(shaping) > 1 else ():
                others += self._propose(best.region, {name: 1 / TILT}, budget, best.plan)
            for lever in self.plans.levers if len(self.plans.levers) > 1 else ():
                rest = [i for other in self.plans.levers if other is not lever for i in self.plans.span(other.name)]
                others += self._propose(self.plans.everything.pin(rest, 0), {}, budget)
        ranked = [best, *found[1:3], *sorted(others, key=lambda own: self.estimate(own.plan))]
        distinct = {(own.plan * self.plans.matters(own.plan[None])[0]).tobytes(): own for own in reversed(ranked)}
        ranked = [own for own in ranked if any(own is kept for kept in distinct.values())]
        return [own for own in ranked if self.estimate(own.plan) <= TILT * self.estimate(best.plan)][:count]

    def corrected(self, proposal: Proposal, goal: Goal, attempts: int, margin: float = 1.0) -> Proposal:
        """Time the plan; if it misses or leaves budget unused, correct T by that measurement and select again.

        After `attempts` it settles for any plan that fits. If none does, the fastest one comes back.
        """
        fitting: list[tuple[float, Proposal]] = []
        missing: list[tuple[float, Proposal]] = []
        budget, timed = self.latency.one(proposal.plan), len(self._timed)
        under, over = 0.0, np.inf  # Budgets for T that gave a plan which fitted, and one which missed.
        if proposal.settled or (self._device and self._device.identity.builds_engines):
            attempts = min(attempts, 0 if proposal.settled else 2)
        for _ in range(MAX_CORRECTIONS):
            timing = self.time(proposal.plan)
            load = goal.load(timing) * margin
            (fitting if load <= HIGHEST_LOAD else missing).append((load, replace(proposal, timing=timing)))
            if LOWEST_LOAD <= load <= HIGHEST_LOAD or (fitting and len(self._timed) - timed >= attempts):
                break
            if load <= HIGHEST_LOAD:
                under = budget
                budget *= AIM / load
            else:
                over = self.latency.one(proposal.plan)
                budget = over * AIM / load
            if 0 < under < over < np.inf:
                budget = float(np.clip(budget, under + (over - under) / 4, over - (over - under) / 4))
            if proposal.settled:
                trimmed = greedy.shrink(proposal.plan, proposal.region, self.damage({}), self.latency, budget)
                proposal = replace(proposal, plan=trimmed)
            else:
                proposal = (self._propose(proposal.region, proposal.tilt, budget, proposal.plan) or [self.cheapest])[0]
        if not fitting:
            return min(missing, key=lambda item: item[0])[1]
        # Within the budget the least damage wins, but a plan that is far faster than asked was selected by a wrong T.
        snug = [own for load, own in fitting if load >= 0.93] or [max(fitting, key=lambda item: item[0])[1]]
        return min(snug, key=lambda own: float(self.damage(own.tilt)(own.plan[None])[0]))
