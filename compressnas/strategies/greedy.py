"""Greedy selection under a budget: the best gain for each added millisecond.

A move may jump to any level of a choice, so a stair in the latency does not stall it. A layer's time grows with the
product of its widths, which makes the order of moves matter; giving time back and spending it again mends that.
"""

import numpy as np

from compressnas.strategies.space import Measure, Plan, Region
from compressnas.strategies.summed import Summed

EXCHANGES = (0.85, 0.95)  # The shares of the budget to shrink to before growing again.
BATCH_QUALITY = 0.5  # Moves nearly as good as the best are taken together, without scoring all again.
TINY = 1e-12


def _after_each_move(measure: Measure, plan: Plan, region: Region) -> np.ndarray:
    return measure.after(plan, *region.moves()) if isinstance(measure, Summed) else measure(region.neighbours(plan))


def _leading_moves(plan: Plan, choices: np.ndarray, levels: np.ndarray, worth: np.ndarray) -> np.ndarray:
    """The plans met by applying the best moves one after another, each to a choice of its own."""
    order = np.argsort(-worth, kind="stable")
    order = order[worth[order] >= BATCH_QUALITY * worth[order[0]]]
    order = order[np.sort(np.unique(choices[order], return_index=True)[1])]
    path = np.tile(plan, (len(order), 1))
    for step, move in enumerate(order):
        path[step:, choices[move]] = levels[move]
    return path


def grow(plan: Plan, region: Region, damage: Measure, latency: Measure, budget: float) -> Plan:
    choices, levels = region.moves()
    while True:
        times = _after_each_move(latency, plan, region)
        now = latency(plan[None])[0]
        gains = damage(plan[None])[0] - _after_each_move(damage, plan, region)
        useful = (times <= budget) & ((gains > TINY) | ((gains >= 0) & (levels < plan[choices])))
        if not useful.any():
            return plan
        worth = np.where(useful, (gains + TINY) / np.maximum(times - now, 1e-4 * budget), -1)
        path = _leading_moves(plan, choices, levels, worth)
        better = (latency(path) <= budget) & (damage(path) <= damage(path[:1]))
        better[0] = True
        plan = path[np.argmin(np.append(better, False)) - 1]


def shrink(plan: Plan, region: Region, damage: Measure, latency: Measure, budget: float) -> Plan:
    """Give up the least quality for each millisecond, until the budget is met or nothing is left to give."""
    choices, levels = region.moves()
    while (now := latency(plan[None])[0]) > budget:
        saved = now - _after_each_move(latency, plan, region)
        useful = saved > 1e-4 * now
        if not useful.any():
            break
        losses = np.maximum(_after_each_move(damage, plan, region) - damage(plan[None])[0], TINY)
        path = _leading_moves(plan, choices, levels, np.where(useful, np.minimum(saved, now - budget) / losses, -1))
        times = latency(path)
        plan = path[np.argmax(times <= budget) if (times <= budget).any() else np.argmin(times)]
    return plan


def cheapest(region: Region, latency: Measure) -> Plan:
    return shrink(region.last.copy(), region, lambda plans: np.zeros(len(plans)), latency, 0.0)


def select(region: Region, damage: Measure, latency: Measure, budget: float, start: Plan | None = None) -> Plan | None:
    """The least damaging plan found within the budget, or None if there is none. `start` refines an earlier answer."""
    floor = cheapest(region, latency)
    if latency(floor[None])[0] > budget:
        return None

    def refill(plan: Plan, share: float) -> Plan:
        plan = shrink(plan, region, damage, latency, share * budget)
        return grow(plan if latency(plan[None])[0] <= budget else floor, region, damage, latency, budget)

    def best(*plans: Plan) -> Plan:
        return plans[int(np.argmin(damage(np.array(plans))))]

    plan = best(refill(floor, 1), refill(region.first.copy(), 1)) if start is None else refill(start, 1)
    for share in EXCHANGES:
        plan = best(plan, refill(plan, share))
    return plan
