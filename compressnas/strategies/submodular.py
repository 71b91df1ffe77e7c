"""Width optimisation as a set function: a width is its minimum plus the weights of its chosen items.

After Jin et al. (2016); the double greedy is from Buchbinder et al. (2015). The bounds hold only as far as the quality
is submodular and the time supermodular, which noisy measurements cannot certify.
"""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import numpy as np

from compressnas.strategies import curvature
from compressnas.strategies.search import FAILED, Search, Steps

SWEEPS = 8
MAX_SURROGATE_ROUNDS = 50
PERSISTENCE = 4
NEARBY = 200
MAX_REGRESSION_POINTS = 300
STIFFNESS = 0.03  # With barely more points than terms, the surrogate would otherwise fit their noise.

type Sets = Generator[np.ndarray, np.ndarray, Any]  # Yields sets as [set, item] masks, and is sent their qualities.
type Cost = Callable[[np.ndarray], np.ndarray]


def item_weights(steps: int, encoding: str) -> list[int]:
    """Ones, or powers of two and what remains, the largest first. Either way they sum to `steps`."""
    if encoding == "linear":
        return [1] * steps
    powers = [1 << bit for bit in range((steps + 1).bit_length() - 1)]
    return sorted(filter(None, [*powers, steps - sum(powers)]), reverse=True)


def greedy(count: int, cost: Cost, budget: float, ratio: bool, batch: int = 1) -> Sets:
    """Add the item of the greatest gain, or gain for its cost, while one fits. Returns the set and its bound.

    Gains only fall as the set grows, so a stale one is scored again only when it leads (Minoux, 1978).
    """
    singles = np.eye(count, dtype=bool)
    chosen = np.zeros(count, bool)
    usable = cost(singles) <= budget
    gains = np.full(count, np.inf)
    (value,) = yield chosen[None]
    best_single = (value, chosen)
    unaffected = 0
    free = True
    while len(items := np.flatnonzero(usable & ~chosen)):
        sets = chosen | singles[items]
        costs = cost(sets)
        fresh = np.zeros(len(items), bool)
        free &= bool((costs <= budget).all())
        if not (costs <= budget).any():
            break
        scale = np.maximum(costs - cost(chosen[None]), 1e-9 * min(abs(budget), 1e9) + 1e-30) if ratio else 1.0
        while True:
            order = np.argsort(np.where(costs <= budget, -gains[items] / scale, np.inf), kind="stable")
            if fresh[order[0]]:
                break
            stale = order[~fresh[order] & (costs[order] <= budget)]
            stale = stale[: max(batch, np.isinf(gains[items[stale]]).sum())]
            gains[items[stale]] = (yield sets[stale]) - value
            fresh[stale] = True
        if not chosen.any():
            best_single = value + gains[items].max(), singles[items[gains[items].argmax()]]
        chosen = sets[order[0]]
        value = value + gains[items[order[0]]]
        unaffected = unaffected + free
    if ratio:
        last = cost(usable[None]) - cost(usable & ~singles[usable])
        curve = np.min(cost(singles[usable]) / np.maximum(last, 1e-30), initial=1)
        return (chosen if value >= best_single[0] else best_single[1]), (1 - np.exp(-max(curve, 0))) / 2
    most = max(int((np.sort(cost(singles[usable])).cumsum() <= budget).sum()), 1)
    return chosen, 1 - (1 - 1 / most) ** unaffected


def double_greedy(count: int, cost: Cost, price: float, random: np.random.Generator | None = None) -> Sets:
    """Maximise quality - price × cost, deciding each item from the empty and the full set at once. Returns the set."""
    low = np.zeros(count, bool)
    high = np.ones(count, bool)
    for item in np.eye(count, dtype=bool):
        sets = np.array([low | item, low, high & ~item, high])
        values = (yield sets) - price * cost(sets)
        adding = values[0] - values[1]
        removing = values[2] - values[3]
        if random is None:
            add = adding >= removing
        else:
            adding = max(adding, 0)
            removing = max(removing, 0)
            add = removing == 0 or random.random() < adding / (adding + removing)
        if add:
            low = sets[0]
        else:
            high = sets[2]
    return low


def price_sweep(count: int, cost: Cost, budget: float, random: np.random.Generator | None) -> Sets:
    """Bisect the price toward the budget. Returns the best set within it, and the bound for the priced problem."""
    ends = np.array([np.zeros(count, bool), np.ones(count, bool)])
    values = yield ends
    price = max(np.ptp(values), 1e-12) / max(np.ptp(cost(ends)), 1e-12)
    best = (values[0], ends[0])
    over = under = 0.0
    for _ in range(SWEEPS):
        found = yield from double_greedy(count, cost, price if np.isfinite(budget) else 0, random)
        if cost(found[None])[0] <= budget:
            (quality,) = yield found[None]
            if quality > best[0]:
                best = quality, found
            under = price
        else:
            over = price
        price = (over * under) ** 0.5 or (under / 4) or over * 4
    return best[1], 1 / 3 if random is None else 1 / 2


class _Problem:
    """A problem presents a search's plans as sets of items, with the quality and the time transformed."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._last = search.space.everything.last
        weights = [item_weights(int(steps), search.options.encoding) for steps in self._last]
        self.count = sum(map(len, weights))
        self._weights = np.zeros((self.count, len(weights)), np.float32)
        self._weights[np.arange(self.count), np.repeat(range(len(weights)), list(map(len, weights)))] = sum(weights, [])
        self.least_ms = search.feasible.times(self._last[None])[0]
        self.a = self.b = self._base = 0.0

    def plans(self, sets: np.ndarray) -> np.ndarray:
        return self._last - (sets @ self._weights).astype(int)

    def transformed(self, ms: Any) -> np.ndarray:
        return curvature.saturated(np.asarray(ms) - self.least_ms, -self.b)

    def cost(self, sets: np.ndarray) -> np.ndarray:
        return self.transformed(self._search.feasible.times(self.plans(sets)))

    def observations(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        trials = [trial for trial in self._search.trials.values() if trial.score > FAILED]
        plans = np.array([trial.plan for trial in trials], int).reshape(len(trials), len(self._last))
        scores = np.array([trial.score for trial in trials])
        times = np.array([trial.latency for trial in trials])
        return self._search.space.coordinates(plans), scores, times

    def estimate(self) -> bool:
        """The transforms' coefficients, if there are points enough."""
        x, scores, times = self.observations()
        self._base = scores.min(initial=np.inf) if len(scores) else 0.0
        if not curvature.points_needed(x.shape[1]) <= min(len(x), MAX_REGRESSION_POINTS):
            return False
        a, unsaturated = curvature.coefficient(x, scores)
        b, undiverging = curvature.coefficient(x, times, -1)
        self.a = float(np.clip(a, 0, curvature.STRONGEST / (np.ptp(scores) + 1e-30)))
        self.b = float(np.clip(b, 0, curvature.STRONGEST / (np.ptp(times) + 1e-30)))
        self._search.notes |= {
            "quality_curvature": {"share_not_submodular": unsaturated, "needs_a": a, "used_a": self.a},
            "time_curvature": {"share_not_supermodular": undiverging, "needs_b": b, "used_b": self.b},
        }
        return True

    def quality(self, scores: np.ndarray) -> np.ndarray:
        """A failure counts as worse than anything seen, but finite, so that differences stay numbers."""
        failure = self._base - 1 - abs(self._base)
        return curvature.saturated(np.where(scores > FAILED, scores, failure) - self._base, self.a)

    def solve(self, algorithm: Sets, guess: Callable[[np.ndarray], Sequence[float]] | None = None) -> Steps:
        """Run an algorithm on real scores, or on guessed ones. Returns its plan and bound."""
        try:
            sets = next(algorithm)
            while True:
                plans = self.plans(sets)
                sets = algorithm.send(self.quality(np.array(guess(plans)) if guess else (yield plans)))
        except StopIteration as end:
            return self.plans(end.value[0][None]), end.value[1]

    def guess(self) -> Callable[[np.ndarray], Sequence[float]]:
        """Scores saturate with width, so they are nearly quadratic only in its logarithm."""

        def logarithmic(x: np.ndarray) -> np.ndarray:
            return np.log1p(x * self._last) / np.log1p(np.maximum(self._last, 1))

        x, scores, _ = self.observations()
        space = self._search.space
        x = logarithmic(x)
        return lambda plans: [
            curvature.local_quadratic(x, scores, at, STIFFNESS)[0] for at in logarithmic(space.coordinates(plans))
        ]


def _polish(search: Search, problem: _Problem) -> Steps:
    """Items cannot be taken back, but the regression may know of better plans a few edits from the best.

    The first rounds go on even without promise, since scores are noisy and the leader may yet miss on the target.
    """
    least = search.options.min_score
    for number in range(MAX_SURROGATE_ROUNDS):
        fitting = [trial for trial in search.trials.values() if trial.fits and trial.score > FAILED]
        if not fitting:
            return
        best = (search.ranking() or [max(fitting, key=lambda trial: trial.score)])[0]
        plans = np.tile(best.plan, (NEARBY, 1))
        for _ in range(4):
            plans = np.vstack([search.space.mutate(plans[:NEARBY], search.random), plans])
        plans = search.new(plans[search.feasible.fits(plans)], 3 * NEARBY)
        here, *guesses = problem.guess()(np.vstack([best.plan, plans]))
        worth = np.array(guesses) - here
        if least is not None and best.score >= least:  # The fastest that may still reach it.
            worth = np.where(np.array(guesses) >= least, best.latency - search.feasible.times(plans), worth - 1e9)
        picks = [index for index in np.argsort(-worth)[:2] if worth[index] > 0 or number < PERSISTENCE]
        if not picks:
            return
        yield plans[picks]


def _optimise(make: Callable[[Search, _Problem, float], Sets], search: Search) -> Steps:
    problem = _Problem(search)
    options = search.options
    needed = curvature.points_needed(len(search.space.sizes))
    if needed <= min(search.left // 2, MAX_REGRESSION_POINTS):
        yield search.draw(needed + needed // 4 if options.surrogate else needed)
    regressing = problem.estimate()

    def within(budget: float) -> Steps:
        for _ in range(MAX_SURROGATE_ROUNDS if options.surrogate and regressing else 1):
            guess = problem.guess() if options.surrogate and regressing else None
            limit = problem.transformed(budget).item() if np.isfinite(budget) else np.inf
            plans, bound = yield from problem.solve(make(search, problem, limit), guess)
            known = not len(search.new(plans, 1))
            (score,) = yield plans
            if known:
                break
        search.notes["bound"] = (
            f"If the transformed quality is submodular and the transformed time supermodular, the result has at least "
            f"{bound:.2f} of the best gain over the least network (for a double greedy, of the priced problem's best)."
        )
        return score

    (most_ms,) = search.feasible.times(search.space.everything.first[None])
    low = problem.least_ms
    high = min(search.feasible.budget, most_ms)
    yield from within(search.feasible.budget)
    for _ in range(SWEEPS if options.min_score is not None else 0):  # The dual: the least budget that reaches a score.
        reached = (yield from within(middle := (low + high) / 2)) >= options.min_score
        low, high = (low, middle) if reached else (middle, high)
    if options.surrogate and regressing:
        yield from _polish(search, problem)


def _greedy(ratio: bool, search: Search, problem: _Problem, budget: float) -> Sets:
    return greedy(problem.count, problem.cost, budget, ratio, batch=max(search.options.batch // 4, 1))


def _double(randomised: bool, search: Search, problem: _Problem, budget: float) -> Sets:
    return price_sweep(problem.count, problem.cost, budget, search.random if randomised else None)


gain_greedy = partial(_optimise, partial(_greedy, False))
ratio_greedy = partial(_optimise, partial(_greedy, True))
deterministic_double = partial(_optimise, partial(_double, False))
randomised_double = partial(_optimise, partial(_double, True))
