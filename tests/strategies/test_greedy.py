"""Greedy selection under a budget, against brute force."""

from itertools import product

import numpy as np

from compressnas.strategies import greedy
from compressnas.strategies.space import Region


def chain_problem(seed):
    """Five widths in a chain, whose layers cost the product of their neighbours' widths, in stairs."""
    random = np.random.default_rng(seed)
    costs = random.uniform(0.5, 2, 4)
    curves = np.cumsum(np.sort(random.exponential(size=(5, 6)), axis=1) * random.uniform(0.2, 3, (5, 1)), axis=1)
    curves -= curves[:, :1]

    def latency(plans):
        widths = np.ceil((6 - plans) / [1, 2, 1, 1, 2]) * [1, 2, 1, 1, 2]
        return (widths[:, :-1] * widths[:, 1:]) @ costs

    return Region(np.zeros(5, int), np.full(5, 5)), lambda plans: curves[np.arange(5), plans].sum(1), latency


def test_selection_keeps_to_the_budget_and_comes_near_the_optimum():
    everything = np.array(list(product(range(6), repeat=5)))
    excess = []
    for seed in range(40):
        region, damage, latency = chain_problem(seed)
        budget = latency(region.first[None])[0] * (0.25 + seed / 80)
        plan = greedy.select(region, damage, latency, budget)
        assert latency(plan[None])[0] <= budget
        excess.append(damage(plan[None])[0] / damage(everything[latency(everything) <= budget]).min())
    assert np.median(excess) == 1
    assert np.mean(excess) < 1.05


def test_a_budget_below_the_cheapest_plan_has_no_answer():
    region, damage, latency = chain_problem(0)
    assert greedy.select(region, damage, latency, 0.99 * latency(region.last[None])[0]) is None
