"""Strategies on made-up scores, against brute force and the values worked out for each method."""

import itertools

import numpy as np
import pytest
import torch

from compressnas.spaces.darts import Darts
from compressnas.spaces.macro import Macro
from compressnas.strategies import curvature, landscape, submodular
from compressnas.strategies.catalogue import FOR_WIDTHS, STRATEGIES
from compressnas.strategies.controller import Controller
from compressnas.strategies.feasible import Feasible
from compressnas.strategies.search import Options, Search
from compressnas.strategies.space import Space

SAMPLING = [name for name in STRATEGIES if name not in FOR_WIDTHS]


def total(plans):
    return plans.sum(1).astype(float)


def search(strategy, space, score, latency=None, budget=np.inf, **options):
    return Search(STRATEGIES[strategy], Feasible(space, latency, budget), Options(**options)).run(score)


def test_rejection_is_uniform_over_what_fits(random):
    plans = Feasible(Space([3, 3]), total, 1).draw(random, 3000)
    assert np.unique(plans, axis=0, return_counts=True)[1] == pytest.approx([1000] * 3, rel=0.1)


def test_one_plan_in_a_million_is_walked_to(random):
    feasible = Feasible(Space([10] * 9), total, 4)  # 715 of a thousand million.
    plans = feasible.draw(random, 500)
    assert total(plans).max() <= 4 and len(np.unique(plans, axis=0)) > 100
    assert not len(Feasible(Space([10] * 9), lambda plans: 1 + total(plans), 0.5).draw(random, 5))


@pytest.mark.parametrize("strategy", SAMPLING[:3])
def test_each_strategy_beats_random_within_the_budget(strategy):
    worth = np.random.default_rng(1).normal(size=(8, 5))

    def best(name, seed):
        found = search(
            name, Space([5] * 8), lambda plan: worth[range(8), plan].sum(), total, 16, evaluations=160, seed=seed
        )
        assert len(found.trials) <= 160 and all(trial.latency <= 16 for trial in found.trials.values())
        return found.ranking()[0].score

    assert np.mean([best(strategy, seed) - best("random", seed) for seed in range(3)]) > 0.3


@pytest.mark.parametrize("strategy", SAMPLING)
@pytest.mark.parametrize("score", [lambda plan: 1.0, lambda plan: np.nan, lambda plan: np.nan if plan[0] else plan[1]])
def test_small_flat_and_failing_spaces_end(strategy, score):
    assert 0 < len(search(strategy, Space([3, 4]), score).trials) <= 12


def test_a_mode_that_breaks_the_budget_is_not_taken():
    assert Space([2] * 3).mode(np.array([[1, 1, 0], [1, 0, 1], [0, 1, 1]])).tolist() == [1, 1, 1]
    found = search("rmi", Space([2] * 3), lambda plan: float(plan.sum()), total, 2)
    assert found.notes["mode_fits"] is False and found.ranking(by_mode=True)[0].plan.sum() == 2


def test_the_darts_mode_counts_inputs_before_operations(random):
    space = Darts()
    plans = space.sample(random, 9)
    plans[:6] = plans[0]
    assert space.mode(plans[::-1]).tolist() == plans[0].tolist()


def test_the_controllers_probabilities_sum_to_one_with_rejected_links():
    space = Space([3, 2, 2, 2, 2])
    space.anchors = [0, 1, 3]
    space.links = {1: 0, 3: 0, 4: 1}
    plans = torch.tensor(list(itertools.product(*map(range, space.sizes))))
    assert Controller(space, 0)(len(plans), plans)[1].exp().sum().item() == pytest.approx(1)
    assert Macro().valid(Controller(Macro(), 0)(4)[0].numpy()).all()


def solved(algorithm, function):
    try:
        sets = next(algorithm)
        while True:
            sets = algorithm.send(function(sets))
    except StopIteration as end:
        return end.value


def test_the_exponential_encoding_is_binary():
    def bits(width, count):
        assert submodular.item_weights(2**count - 1, "exponential") == [2**bit for bit in reversed(range(count))]
        return f"{width:0{count}b}"

    assert " ".join(map(bits, [6, 16, 120, 84], [7, 7, 7, 10], strict=True)) == "0000110 0010000 1111000 0001010100"
    assert submodular.item_weights(9, "exponential") == [4, 2, 2, 1] and submodular.item_weights(3, "linear") == [1] * 3


@pytest.mark.parametrize("seed", range(40))
def test_the_four_bounds_against_brute_force(seed):
    random = np.random.default_rng(seed)
    count = 7
    covers = random.random((count, 12)) < 0.3
    prices = random.uniform(0.2, 1, count)
    pairs = random.random((count, count)) * 0.05
    everything = np.array(list(itertools.product([False, True], repeat=count)))

    def value(sets):
        return (sets @ covers).sum(1).astype(float)

    def cost(sets):
        return sets @ prices + ((sets @ pairs) * sets).sum(1)

    budget = random.uniform(1, 3)
    for ratio in (False, True):
        found, bound = solved(submodular.greedy(count, cost, budget, ratio), value)
        assert cost(found[None]) <= budget and 0 <= bound <= 1
        assert value(found[None]) >= bound * value(everything[cost(everything) <= budget]).max() - 1e-9
    priced = value(everything) - 1.5 * cost(everything)

    def reached(random):
        found = solved(submodular.double_greedy(count, cost, 1.5, random), value)[None]
        return (value(found) - 1.5 * cost(found))[0]

    assert reached(None) >= (priced.max() + priced[0] + priced[-1]) / 3
    assert np.mean([reached(random) for _ in range(20)]) >= priced.max() / 2 + (priced[0] + priced[-1]) / 4


def test_deterministic_double_greedy_gets_three_eighths_of_this_cut():
    def cut(sets):
        return sum(weight * (sets[:, a] & ~sets[:, b]) for a, b, weight in ((2, 0, 3), (0, 1, 3), (1, 3, 3), (1, 4, 2)))

    found = solved(submodular.double_greedy(5, lambda sets: np.zeros(len(sets)), 0), cut)
    assert (cut(found[None]), cut(np.array(list(itertools.product([False, True], repeat=5)))).max()) == (3, 8)


def test_a_plateau_defeats_greedy_and_no_price_selects_some_optima():
    def plateau(sets):
        x, y, z = sets.reshape(-1, 3, 2).sum(2).T
        return np.minimum(x, y) + 0.01 * z

    assert plateau(solved(submodular.greedy(6, total, 2, False), plateau)[0][None]) == pytest.approx(0.02)
    picks = (
        solved(submodular.double_greedy(2, lambda s: s @ [1.0, 2], price), lambda s: s @ [1.0, 3])
        for price in np.linspace(0, 3, 31)
    )
    assert [True, False] not in [chosen.tolist() for chosen in picks]


def test_the_product_needs_a_coefficient_of_one():
    x = np.array(list(itertools.product([1, 1.5, 2, 2.5], repeat=2)), float)
    assert curvature.coefficient(x, x.prod(1))[0] == pytest.approx(1, abs=1e-3)
    corners = curvature.saturated(np.array([1.0, 2, 2, 4]), 1)
    assert corners[3] - corners[2] <= corners[1] - corners[0]


@pytest.mark.parametrize("strategy", FOR_WIDTHS)
@pytest.mark.parametrize("options", [{}, {"encoding": "linear"}, {"surrogate": True}, {"min_score": 6.0}])
def test_width_strategies_come_near_the_optimum(strategy, options):
    space = Space([8] * 3)
    space.ordered = True

    def quality(plans):
        return np.log(8 - plans) @ [3, 1, 0.3]

    def latency(plans):
        return (8.0 - plans) @ [1, 1, 1] + 0.2 * (8 - plans[:, 0]) * (8 - plans[:, 1])

    everything = np.array(list(np.ndindex(8, 8, 8)))
    found = search(
        strategy,
        space,
        lambda plan: quality(plan[None])[0],
        latency,
        np.inf if "min_score" in options else 14,
        **options,
    )
    best = found.ranking()[0]
    if "min_score" in options:
        assert best.score >= 6 and best.latency <= 1.2 * latency(everything)[quality(everything) >= 6].min()
    else:
        assert best.latency <= 14 and best.score >= 0.9 * quality(everything)[latency(everything) <= 14].max()
    assert found.notes["bound"].startswith("If") and len(found.trials) < 200


def test_counting_ones_has_the_known_landscape(random):
    space = Space([2] * 10)
    plans = np.array(list(itertools.product([0, 1], repeat=10)))
    for lag, found in landscape.autocorrelation(space, plans, total, random)[:6]:
        assert found == pytest.approx(0.8**lag, abs=0.04)
    assert landscape.fitness_distance(space, plans, total(plans))[-1] == [10, pytest.approx(-1)]
    assert landscape.fitness_distance(space, plans, np.ones(len(plans)))[-1] == [10, None]


def test_the_pareto_front_against_brute_force(random):
    costs, scores = random.integers(20, size=(2, 200)).astype(float)
    unbeaten = {
        (c, s)
        for c, s in zip(costs, scores, strict=True)
        if not ((costs <= c) & (scores >= s) & ((costs < c) | (scores > s))).any()
    }
    assert {(costs[i], scores[i]) for i in landscape.pareto_front(costs, scores)} == unbeaten
