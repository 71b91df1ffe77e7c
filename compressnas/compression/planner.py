"""Select plans under T(α), and correct T by timing them on the target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from compressnas.compression.plan_latency import PlanLatency
from compressnas.compression.plans import LeverDropped
from compressnas.core.goals import Goal
from compressnas.devices.base import Device
from compressnas.files import content_key
from compressnas.latency.timing import Comparison, compare, exactly
from compressnas.strategies import greedy
from compressnas.strategies.repricing import price_factors
from compressnas.strategies.space import Measure, Plan, Region
from compressnas.strategies.summed import Summed

# The load to aim at: close to the budget, with room for the noise of the final measurement.
LOWEST_LOAD = 0.945
AIM = 0.965
HIGHEST_LOAD = 0.98
HIGHEST_CONFIRMED_LOAD = 0.99
MAX_CORRECTIONS, MAX_CONFIRMATIONS = 10, 2
TIMING_SECONDS = 0.8  # For one plan, where the time limit allows.
TILT = 3.0
WORTH_A_TRIAL = 0.93  # Of the best trial's damage.
LAVISH = 0.85
DOUBLING_DAMAGE = 0.6  # A sum of probed prices at which the whole plan turns out to lose twice as much.
SCARCE_FROM_BYTES = 12_000  # Of the model, for each sample.


@dataclass(frozen=True)
class Proposal:
    """A plan, with the search that gave it and, once it has been timed, its time."""

    plan: Plan
    region: Region
    tilt: Mapping[str, float] = field(default_factory=dict)  # Factors on some levers' damage.
    timing: Comparison | None = None
    settled: bool = False  # Chosen by another strategy, or already recovered: it is only trimmed, if it misses.

    def fits(self, goal: Goal) -> bool:
        return self.timing is not None and goal.load(self.timing) <= 1


class Planner:
    """Selects the least damaging plans that fit a goal, and checks their times on the target."""

    def __init__(
        self,
        latency: PlanLatency,
        damage: np.ndarray,
        device: Device | None,
        original_ms: float,
        timing_seconds: float = TIMING_SECONDS,
    ) -> None:
        self._timing_seconds = timing_seconds
        self.latency = latency
        self.plans = latency.layers.plans
        self._damage = damage
        self._device = device
        self._original_ms = original_ms
        self._unit = latency.one(self.plans.original)
        self._timed: dict[bytes, Comparison] = {}

    @property
    def key(self) -> str:
        """It changes with the plans on offer, and with the analysis that priced them."""
        levers = [lever.name for lever in self.plans.levers]
        return content_key(levers, self.plans.amounts.tobytes(), self._damage.tobytes())

    def damage(self, tilt: Mapping[str, float]) -> Measure:
        table = self._damage.copy()
        for lever in self.plans.levers:
            lasting = lever.lasting_in_detectors if self.plans.loaded.detects else None
            table[self.plans.span(lever.name)] *= (lasting or lever.lasting) * tilt.get(lever.name, 1)
        return Summed(lambda plans: table[np.arange(len(table)), plans] * self.plans.matters(plans), self.plans.reach)

    def estimate(self, plan: Plan, tilt: Mapping[str, float] | None = None) -> float:
        return float(self.damage(tilt or {})(plan[None])[0])

    def predicted_ms(self, plan: Plan) -> float:
        return self.latency.one(plan) / self._unit * self._original_ms

    def time(self, plan: Plan) -> Comparison:
        """The plan's time beside the original's: measured, or by the table alone where there is no device."""
        if self._device is None:
            ms = self.predicted_ms(plan)
            return Comparison(exactly(self._original_ms), exactly(ms), exactly(self._original_ms / ms))
        if plan.tobytes() not in self._timed:
            self._measure(plan, self._timing_seconds, loads=2)
        return self._timed[plan.tobytes()]

    def _measure(self, plan: Plan, seconds: float, loads: int) -> None:
        assert self._device is not None
        loaded = self.plans.loaded
        skeleton = self.plans.skeleton(plan)
        self._timed[plan.tobytes()] = compare(self._device, loaded.content, skeleton, loaded.feed, seconds, loads)

    def confirmed(self, proposal: Proposal, goal: Goal, seconds: float, margin: float = 1.0) -> Proposal:
        """A plan that fits after a longer look. Short timings favour lucky plans, and a late miss costs far more."""
        if self._device is None or seconds < 2 * self._timing_seconds:
            return proposal
        for _ in range(MAX_CONFIRMATIONS):
            self._measure(proposal.plan, seconds, loads=4)
            timing = self.time(proposal.plan)
            if goal.load(timing) * margin <= HIGHEST_CONFIRMED_LOAD:
                return replace(proposal, timing=timing)
            faster = self.corrected(proposal, goal, attempts=0, margin=margin)
            if not faster.fits(goal):
                break
            proposal = faster
        return proposal

    def _regions(self) -> list[Region]:
        """One for each setting of the choices that are searched alone. Those likely to cost least come first."""
        plans = self.plans
        regions = [plans.everything]
        alone = [index for index, choice in enumerate(plans.choices) if choice.searched_alone]
        for choice in reversed(alone):
            last = plans.everything.last[choice]
            if dependants := plans.dependants(choice):  # A switch does no damage by itself.
                switched_on = [region.pin([choice], level) for region in regions for level in range(1, last + 1)]
                regions = switched_on + [region.pin([choice, *dependants], 0) for region in regions]
            else:
                regions = [region.pin([choice], level) for region in regions for level in range(last + 1)]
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

    @cached_property
    def _scarcity(self) -> float:
        """Up to 1, as the samples get too few to teach the model's weights anything new."""
        loaded = self.plans.loaded
        samples = len(loaded.samples.fit) if loaded.samples else 1
        return min(len(loaded.content) / samples / SCARCE_FROM_BYTES, 1)

    def _damage_of(self, proposal: Proposal) -> float:
        """Probes price each change alone. With few samples, many large changes leave more harm than their sum."""
        measured = self.estimate(proposal.plan, {lever.name: lever.priced_by_running for lever in self.plans.levers})
        probed = self.estimate(proposal.plan) - measured
        return measured + probed * (1 + self._scarcity * probed / DOUBLING_DAMAGE)

    def _alternatives(self, best: Proposal, budget: float) -> list[Proposal]:
        """Plans that favour one lever, and plans of one lever alone."""
        plans = self.plans
        found: list[Proposal] = []
        gradual = [lever for lever in plans.levers if not any(choice.searched_alone for choice in lever.choices)]
        if len(gradual) > 1:
            for lever in gradual:
                found += self._propose(best.region, {lever.name: 1 / TILT}, budget, best.plan)
        if len(plans.levers) > 1:
            for lever in plans.levers:
                rest = [index for other in plans.levers if other is not lever for index in plans.span(other.name)]
                found += self._propose(plans.everything.pin(rest, 0), {}, budget)
        return sorted(found, key=self._damage_of)

    def _by_region(self, tilt: Mapping[str, float], budget: float) -> list[Proposal]:
        """The best plan of each region that can compete, the least damaging first."""
        found: list[tuple[float, Proposal]] = []
        for region in self._regions():
            if self.estimate(region.first, tilt) < TILT * min((damage for damage, _ in found), default=np.inf):
                found += [(self.estimate(x.plan, tilt), x) for x in self._propose(region, tilt, budget, region.first)]
        return [proposal for _, proposal in sorted(found, key=lambda item: item[0])]

    def proposals(self, goal: Goal, count: int) -> list[Proposal]:
        """Different plans for one goal, the most promising first. Damage does not add up exactly, so trials decide."""
        plans = self.plans
        budget = self._budget(goal)
        found = sorted(self._by_region({}, budget), key=self._damage_of)
        if not found:
            return []
        best = min([found[0], *self._propose(found[0].region, {}, budget)], key=self._damage_of)
        coarse = [index for lever in plans.levers if lever.coarse for index in plans.span(lever.name)]
        if self.latency.one(best.plan) < LAVISH * budget and best.plan[coarse].any():
            # One large step overshoots the goal. Its price is the least certain, so it must win a trial.
            return [*self._propose(best.region.pin(coarse, 0), {}, budget), best]
        alternatives = self._alternatives(best, budget) if count > 1 else []
        distinct: dict[bytes, Proposal] = {}
        for proposal in (best, *found[1:3], *alternatives):
            if self._damage_of(proposal) <= TILT * self._damage_of(best):
                distinct.setdefault(plans.effective(proposal.plan).tobytes(), proposal)
        return list(distinct.values())[:count]

    def repriced(self, goal: Goal, trials: Sequence[tuple[Plan, float]]) -> Proposal | None:
        """The best plan by prices that agree with these plans' divergences, if it promises to beat them."""
        plans = self.plans
        names = [lever.name for lever in plans.levers]
        alone = [self.damage({other: other == name for other in names}) for name in names]
        priced = np.stack([damage(np.array([plan for plan, _ in trials])) for damage in alone], 1)
        measured = np.array([lever.priced_by_running for lever in plans.levers])
        factors = price_factors(priced, np.array([divergence for _, divergence in trials]), measured)
        tilt = dict(zip(names, factors.tolist(), strict=True))
        best = self._by_region(tilt, self._budget(goal))[:1]
        promises = best and self.estimate(best[0].plan, tilt) < WORTH_A_TRIAL * (priced @ factors).min()
        return best[0] if promises else None

    def corrected(self, proposal: Proposal, goal: Goal, attempts: int, margin: float = 1.0) -> Proposal:
        """Time the plan; if it misses or leaves budget unused, correct T by that measurement and select again.

        After `attempts` it settles for any plan that fits. If none does, the fastest one comes back.
        """
        try:
            return self._corrected(proposal, goal, attempts, margin)
        except LeverDropped:
            self.__dict__.pop("cheapest", None)
            return self.corrected((self.proposals(goal, 1) or [self.cheapest])[0], goal, attempts, margin)

    def _corrected(self, proposal: Proposal, goal: Goal, attempts: int, margin: float) -> Proposal:
        proposal = self._without_dropped(proposal)
        fitting: list[tuple[float, Proposal]] = []
        missing: list[tuple[float, Proposal]] = []
        budget = self.latency.one(proposal.plan)
        timed = len(self._timed)
        under, over = 0.0, np.inf  # Budgets for T that gave a plan which fitted, and one which missed.
        if proposal.settled or (self._device and self._device.capabilities.slow_builds):
            attempts = min(attempts, 0 if proposal.settled else 2)
        for _ in range(MAX_CORRECTIONS):
            timing = self.plans.attempt(self.time, proposal.plan, "building")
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
        snug = [fit for load, fit in fitting if load >= 0.93] or [max(fitting, key=lambda item: item[0])[1]]
        return min(snug, key=lambda fit: self.estimate(fit.plan, fit.tilt))

    def _without_dropped(self, proposal: Proposal) -> Proposal:
        """A lever may have been dropped since the proposal was made."""
        last, region = self.plans.everything.last, proposal.region
        allowed = Region(np.minimum(region.first, last), np.minimum(region.last, last))
        return replace(proposal, plan=np.minimum(proposal.plan, last), region=allowed)
