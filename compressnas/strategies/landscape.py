"""The shape of a space, from scored plans (as Ying et al., 2019, show it). Whatever has no variance is None."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from compressnas.strategies.space import Space

WALKERS = 100
WALK_STEPS = 150
MAX_LAG = 36
MAX_LOOKUPS = 60_000
MIN_PAIRS = 20

type Lookup = Callable[[np.ndarray], np.ndarray]  # Plans -> their scores, NaN where unknown.


def _correlation(a: np.ndarray, b: np.ndarray) -> float | None:
    return float(np.corrcoef(a, b)[0, 1]) if len(a) > 2 and np.ptp(a) and np.ptp(b) else None


def pareto_front(costs: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The indices that nothing as cheap beats, the cheapest first."""
    order = np.lexsort((-scores, costs))
    return order[scores[order] > np.maximum.accumulate(np.append(-np.inf, scores[order]))[:-1]]


def autocorrelation(space: Space, plans: np.ndarray, lookup: Lookup, random: np.random.Generator) -> list[Any]:
    """[lag, correlation] along walks of single edits. A move to an invalid or unscored plan is drawn again."""
    walkers = plans[random.integers(len(plans), size=WALKERS)]
    walks = [[score] for score in lookup(walkers)]
    for _ in range(MAX_LOOKUPS // WALKERS):
        moved = space.mutate(walkers, random)
        for index, score in enumerate(lookup(moved)):
            if not np.isnan(score):
                walkers[index] = moved[index]
                walks[index].append(score)
        if min(map(len, walks)) > WALK_STEPS:
            break
    found = []
    for lag in range(1, MAX_LAG + 1):
        before, after = (np.concatenate([walk[span] for walk in walks]) for span in (slice(-lag), slice(lag, None)))
        if len(before) >= 10 * MIN_PAIRS and (value := _correlation(before, after)) is not None:
            found.append([lag, value])
    return found


def fitness_distance(space: Space, plans: np.ndarray, scores: np.ndarray) -> list[Any]:
    """[d, the correlation of score with distance from the best, among the plans within d edits of it]."""
    distances = np.min([(plans != best).sum(1) for best in space.equivalents(plans[scores.argmax()])], axis=0)
    return [[int(d), _correlation(distances[distances <= d], scores[distances <= d])] for d in np.unique(distances)[1:]]


def replacements(space: Space, plans: np.ndarray, scores: np.ndarray, lookup: Lookup) -> list[dict[str, Any]]:
    moves = [move for move in zip(*space.everything.moves(), strict=True) if space.option(*move) is not None]
    stride = max(len(plans) * len(moves) // (10 * MAX_LOOKUPS), 1)
    plans = plans[::stride]
    scores = scores[::stride]
    changes = defaultdict[Any, list[float]](list)
    for choice, new in moves:
        moved = plans.copy()
        moved[:, choice] = new
        differences = lookup(moved) - scores
        for old in set(range(space.sizes[choice])) - {new}:
            paired = differences[plans[:, choice] == old]
            changes[space.option(choice, old), space.option(choice, new)] += paired[~np.isnan(paired)].tolist()
    return [
        {"from": old, "to": new, "change": float(np.mean(found)), "pairs": len(found)}
        for (old, new), found in sorted(changes.items(), key=str)
        if len(found) >= MIN_PAIRS
    ]
