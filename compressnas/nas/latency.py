"""T for a space of architectures. A few of its networks go through the latency table, and a regression on the space's
features carries their times to all the others, fast enough for rejection sampling."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.optimize import nnls

from compressnas.core.measuring import Measurer
from compressnas.core.model import LoadedModel
from compressnas.core.prediction import predicted
from compressnas.errors import InputError, first_line
from compressnas.files import content_key
from compressnas.latency import profiling
from compressnas.latency.predictor import Predictor
from compressnas.nas.dataset import SearchDataset
from compressnas.nas.export import exported
from compressnas.scoring.journal import Journal
from compressnas.spaces.family import Family
from compressnas.strategies.feasible import Feasible
from compressnas.strategies.space import Plan, Space

FEWEST_PROBES = 8
PROBES_PER_FEATURE = 2
MOST_PROBES = 80
AIM, DOUBT = 0.95, 1.2  # Shares of the budget.
REFITS, SUSPECT = 3, 0.1
NEAR_BUDGET = 0.35  # The share of the probes that are drawn within the budget, where errors matter.


def _are_probes(space: Space, plans: list[list[int]], times: list[float]) -> bool:
    """Whether a journal's entry holds plans of this space, each with a time."""
    paired = len(plans) == len(times) > 0 and all(len(plan) == len(space.sizes) for plan in plans)
    return paired and bool((np.array(plans) < space.sizes).all())


class SpaceLatency:
    """Predicts the milliseconds of a space's plans, from the times of those that it was shown."""

    def __init__(self, family: Family, dataset: SearchDataset, measurer: Measurer) -> None:
        self._family = family
        self._dataset = dataset
        self._measurer = measurer
        self.plans: list[list[int]] = []
        self.times: list[float] = []
        self._weights = np.zeros(0)
        self._refusal = ""

    @property
    def key(self) -> str:
        """Of what the times depend on, besides the space."""
        return content_key(self._measurer.identity, self._dataset.shapes, self._measurer.given)

    def _design(self, plans: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(plans)), self._family.features(plans)])

    def __call__(self, plans: np.ndarray) -> np.ndarray:
        return self._design(plans) @ self._weights

    def learn(self, plans: list[list[int]], times: list[float]) -> None:
        self.plans, self.times = self.plans + plans, self.times + times
        design = self._design(np.array(self.plans)) / np.array(self.times)[:, None]  # Relative errors.
        scale = np.linalg.norm(design, axis=0) + 1e-30
        trust = np.ones(len(design))
        for _ in range(REFITS):
            # A little ridge spreads the time over the features that the probes cannot tell apart.
            stacked = np.vstack([trust[:, None] * design / scale, 0.02 * np.eye(len(scale))])
            self._weights = nnls(stacked, np.append(trust, np.zeros(len(scale))))[0] / scale
            # A disturbance only ever adds time, so a probe far above the fit counts for less.
            trust = np.sqrt(SUSPECT / np.maximum(1 - design @ self._weights, SUSPECT))

    def untrained(self, plan: Plan) -> LoadedModel | None:
        """None if it cannot be built."""
        try:
            return exported(self._dataset, self._family, self._family.build(plan, self._dataset.task))
        except Exception as error:  # Users' code runs here.
            self._refusal = first_line(error)
            return None

    def by_table(self, loaded: LoadedModel) -> float:
        """A device's own table gains the network's layers first."""
        measurer = self._measurer
        if measurer.given is not None or measurer.device is None:
            return predicted(loaded, Predictor(measurer.table)).ms
        take = partial(profiling.profile_model, measurer.device, loaded.model, loaded.layers, loaded.feed)
        taken = profiling.undisturbed(take, measurer.table)
        with measurer.file as table:
            return profiling.record(table, *taken)

    def _next_probe(self, space: Space, budget: float | None, random: np.random.Generator) -> Plan:
        """Given a budget, the fastest plan by the fit so far, or one that it lets through. Otherwise any."""
        if budget is not None:
            near = Feasible(space, self, budget)
            if near.fastest.tolist() not in self.plans and random.random() < 0.5:
                return near.fastest
            if len(plans := near.draw(random, 1)):
                return plans[0]
        return Feasible(space).draw(random, 1)[0]

    def _probe(self, space: Space, budget: float, seconds: float, advance: Callable[[float], None]) -> None:
        random = np.random.default_rng(0)
        start = time.monotonic()
        features = self._design(self._next_probe(space, None, random)[None]).shape[1]
        wanted = int(np.clip(PROBES_PER_FEATURE * features, FEWEST_PROBES, MOST_PROBES))
        for _ in range(3 * wanted):
            count = len(self.plans)
            done = max(count / wanted, min((time.monotonic() - start) / seconds, count / FEWEST_PROBES))
            if done >= 1:
                break
            advance(done)
            plan = self._next_probe(space, budget if done > 1 - NEAR_BUDGET else None, random)
            if loaded := self.untrained(plan):
                self.learn([plan.tolist()], [self.by_table(loaded)])
        if not self.plans:
            raise InputError(f"No network of the space can be built and exported ({self._refusal}); check it.")

    def feasible(
        self, space: Space, budget: float, seconds: float, journal: Journal, advance: Callable[[float], None]
    ) -> Feasible:
        """A search that resumes must draw what it drew before, so the probes are journalled."""
        key = f"latency {content_key(budget, self.key)}"
        if (stored := journal.get(key)) and _are_probes(space, *stored):
            self.learn(*stored)
        else:
            self._probe(space, budget, seconds, advance)
            journal[key] = self.plans, self.times
        # Where the fastest plan is within the regression's error of the budget, the target gets to decide.
        least = self(Feasible(space, self).fastest[None])[0]
        return Feasible(space, self, max(AIM * budget, min(least * 1.001, DOUBT * budget)))
