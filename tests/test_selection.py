"""The greedy algorithms and the least squares, against brute force."""

from itertools import combinations, product

import numpy as np
import pytest
import torch

from compressnas.levers.rank import factorise
from compressnas.levers.selection import greedy_order
from compressnas.recovery.least_squares import Regression, gram, solve
from compressnas.recovery.probes import Moments
from compressnas.strategies import greedy
from compressnas.strategies.space import Region


def covariance(random, size):
    factor = random.normal(size=(size, size)) * random.uniform(0.2, 2, size)
    return factor @ factor.T + 0.05 * np.eye(size)


def explained(covariances, metrics, chosen):
    chosen = list(chosen)
    return sum(
        np.trace(g @ c[:, chosen] @ np.linalg.solve(c[np.ix_(chosen, chosen)], c[chosen]))
        for c, g in zip(covariances, metrics, strict=True)
    )


@pytest.mark.parametrize("seed", range(10))
def test_each_unit_picked_is_the_best_next_one_and_the_set_is_near_the_best(seed):
    random = np.random.default_rng(seed)
    covariances, metrics = (np.array([covariance(random, 9) for _ in range(2)]) for _ in range(2))
    order = greedy_order(torch.tensor(covariances).float(), torch.tensor(metrics).float()).tolist()
    for count in range(9):
        best = max(explained(covariances, metrics, [*order[:count], unit]) for unit in order[count:])
        assert explained(covariances, metrics, order[: count + 1]) == pytest.approx(best, rel=1e-3)
    optimum = max(explained(covariances, metrics, chosen) for chosen in combinations(range(9), 4))
    assert explained(covariances, metrics, order[:4]) >= (1 - 1 / np.e) * optimum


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
    everything, excess = np.array(list(product(range(6), repeat=5))), []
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


def test_factors_reach_the_least_weighted_error(random):
    matrix, inputs, outputs = random.normal(size=(12, 10)), covariance(random, 12), covariance(random, 10)
    left, right = (x.numpy() for x in factorise(*(torch.tensor(x).float() for x in (matrix, inputs, outputs)), 6)[:2])
    singular = np.linalg.svd(np.linalg.cholesky(inputs).T @ matrix @ np.linalg.cholesky(outputs))[1]
    for rank in (2, 6):
        error = matrix - left[:, :rank] @ right[:rank]
        assert np.trace(error.T @ inputs @ error @ outputs) == pytest.approx(np.square(singular[rank:]).sum(), rel=1e-3)


def regression(rows, unknowns, noise):
    generator = torch.Generator().manual_seed(0)
    x, weights = (
        torch.randn(2, rows, unknowns, generator=generator) + 3,
        torch.randn(2, unknowns, 4, generator=generator),
    )
    return x, weights, x @ weights + 5 + noise * torch.randn(2, rows, 4, generator=generator)


def test_least_squares_finds_the_weights_and_the_intercept():
    x, weights, y = regression(3000, 20, 0.01)
    found, bias = solve(Regression(x, y, held_out=500), torch.zeros_like(weights), torch.zeros(2, 1, 4))
    torch.testing.assert_close(found, weights, atol=0.01, rtol=0)
    torch.testing.assert_close(bias, torch.full_like(bias, 5), atol=0.05, rtol=0)


def test_too_few_noisy_rows_leave_good_weights_nearly_alone():
    x, weights, y = regression(60, 50, 1.0)
    found, _ = solve(Regression(x, y, held_out=12), weights, torch.full((2, 1, 4), 5.0))
    assert (found - weights).square().mean().sqrt() < 0.05


def test_errors_that_a_relu_hides_are_not_fitted():
    x = torch.randn(1, 4000, 1, generator=torch.Generator().manual_seed(0))
    y = torch.where(x > 0, x, 5 * x)  # After the ReLU this is just x.
    problem = Regression(x.clone(), y, held_out=500, clipped=y.relu() - y)
    found, bias = solve(problem, torch.zeros(1, 1, 1), torch.zeros(1, 1, 1), sweeps=12)
    assert ((x @ found + bias).relu() - y.relu()).abs().max() < 0.1


def test_gram_and_streamed_moments_match_the_plain_formulas():
    x = torch.randn(1, 900, 700, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(gram(x), x.mT @ x, atol=1e-3, rtol=1e-4)
    rows, moments = x[0, :, :3] + 1000, Moments()
    for part in rows.split(100):
        moments.add(part)
    torch.testing.assert_close(moments.covariance(), rows.double().T.cov(correction=0).float(), atol=5e-3, rtol=0)
