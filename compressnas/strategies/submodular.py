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
MAX_SURROGATE_ROUNDS, PERSISTENCE, NEARBY = 50, 4, 200
MAX_REGRESSION_POINTS = 300
STIFFNESS = 0.03  # With barely more points than terms, the surrogate would otherwise fit their noise.

Sets = Generator[np.ndarray, np.ndarray, Any]  # Yields sets as [set, item] masks, and is sent their qualities.
Cost = Callable[[np.ndarray], np.ndarray]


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
    singles, chosen = np.eye(count, dtype=bool), np.zeros(count, bool)
    usable, gains = cost(singles) <= budget, np.full(count, np.inf)
    (value,) = yield chosen[None]
    best_single, unaffected, free = (value, chosen), 0, True
    while len(items := np.flatnonzero(usable & ~chosen)):
        sets = chosen | singles[items]
        costs, fresh = cost(sets), np.zeros(len(items), bool)
        free &= bool((costs <= budget).all())
        if not (costs <= budget).any():
            break
        scale = np.maximum(costs - cost(chosen[None]), 1e-9 * min(abs(budget), 1e9) + 1e-30) if ratio else 1.0
        while not fresh[
            (order := np.argsort(np.where(costs <= budget, -gains[items] / scale, np.inf), kind="stable"))[0]
        ]:
            stale = order[~fresh[order] & (costs[order] <= budget)]
            stale = stale[: max(batch, np.isinf(gains[items[stale]]).sum())]
            gains[items[stale]] = (yield sets[stale]) - value
            fresh[stale] = True
        if not chosen.any():
            best_single = value + gains[items].max(), singles[items[gains[items].argmax()]]
        chosen, value, unaffected = sets[order[0]], value + gains[items[order[0]]], unaffected + free
    if ratio:
        last = cost(usable[None]) - cost(usable & ~singles[usable])
        curve = np.min(cost(singles[usable]) / np.maximum(last, 1e-30), initial=1)
        return (chosen if value >= best_single[0] else best_single[1]), (1 - np.exp(-max(curve, 0))) / 2
    most = max((np.sort(cost(singles[usable])).cumsum() <= budget).sum(), 1)
    return chosen, 1 - (1 - 1 / most) ** unaffected


def double_greedy(count: int, cost: Cost, price: float, random: np.random.Generator | None = None) -> Sets:
    """Maximise quality - price × cost, deciding each item from the empty and the full set at once. Returns the set."""
    low, high = np.zeros(count, bool), np.ones(count, bool)
    for item in np.eye(count, dtype=bool):
        sets = np.array([low | item, low, high & ~item, high])
        values = (yield sets) - price * cost(sets)
        adding, removing = values[0] - values[1], values[2] - values[3]
        if random is None:
            add = adding >= removing
        else:
            adding, removing = max(adding, 0), max(removing, 0)
            add = removing == 0 or random.random() < adding / (adding + removing)
        low, high = (sets[0], high) if add else (low, sets[2])
    return low


def price_sweep(count: int, cost: Cost, budget: float, random: np.random.Generator | None) -> Sets:
    """Bisect the price toward the budget. Returns the best set within it, and the bound for the priced problem."""
    ends = np.array([np.zeros(count, bool), np.ones(count, bool)])
    values = yield ends
    price, best = max(np.ptp(values), 1e-12) / max(np.ptp(cost(ends)), 1e-12), (values[0], ends[0])
    over = under = 0.0
    for _ in range(SWEEPS):
        found = yield from double_greedy(count, cost, price if np.isfinite(budget) else 0, random)
        if cost(found[None])[0] <= budget:
            best, under = max(best, ((yield found[None])[0], found), key=lambda own: own[0]), price
        else:
            over = price
        price = (over * under) ** 0.5 or (under / 4) or over * 4
    return best[1], 1 / 3 if random is None else 1 / 2


class _Problem:
    """A search's plans as sets of items, with the quality and the time transformed."""

    def __init__(self, search: Search) -> None:
        self._search, self._last = search, search.space.everything.last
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
        trials = [own for own in self._search.trials.values() if own.score > FAILED]
        plans = np.array([own.plan for own in trials], int).reshape(len(trials), len(self._last))
        scores, times = np.array([own.score for own in trials]), np.array([own.latency for own in trials])
        return self._search.space.coordinates(plans), scores, times

    def estimate(self) -> bool:
        """The transforms' coefficients, if there are points enough."""
        x, scores, times = self.observations()
        self._base = scores.min(initial=np.inf) if len(scores) else 0.0
        if not curvature.points_needed(x.shape[1]) <= min(len(x), MAX_REGRESSION_POINTS):
            return False
        (a, unsaturated), (b, undiverging) = curvature.coefficient(x, scores), curvature.coefficient(x, times, -1)
        self.a, self.b = (
            float(np.clip(own, 0, curvature.STRONGEST / (np.ptp(y) + 1e-30))) for own, y in ((a, scores), (b, times))
        )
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

        (x, scores, _), space = self.observations(), self._search.space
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
        fitting = [own for own in search.trials.values() if own.fits and own.score > FAILED]
        if not fitting:
            return
        best = (search.ranking() or [max(fitting, key=lambda own: own.score)])[0]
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
    problem, options = _Problem(search), search.options
    needed = curvature.points_needed(len(search.space.sizes))
    if needed <= min(search.left // 2, MAX_REGRESSION_POINTS):
        yield search.draw(needed + options.surrogate * needed // 4)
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
    low, high = problem.least_ms, min(search.feasible.budget, most_ms)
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


gain_greedy, ratio_greedy = (partial(_optimise, partial(_greedy, ratio)) for ratio in (False, True))
deterministic_double, randomised_double = (partial(_optimise, partial(_double, own)) for own in (False, True))
