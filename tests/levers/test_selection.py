"""Selecting units and factors, against brute force."""

from itertools import combinations

import numpy as np
import pytest
import torch

from compressnas.levers.rank import factorise
from compressnas.levers.selection import greedy_order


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


@pytest.mark.parametrize(("columns", "diagonal"), [(10, False), (20, False), (20, True)])
def test_factors_reach_the_least_weighted_error(columns, diagonal, random):
    matrix, inputs, given = random.normal(size=(12, columns)), covariance(random, 12), covariance(random, columns)
    given, outputs = (given.diagonal().copy(), np.diag(given.diagonal())) if diagonal else (given, given)
    left, right = (x.numpy() for x in factorise(*(torch.tensor(x).float() for x in (matrix, inputs, given)), 6)[:2])
    singular = np.linalg.svd(np.linalg.cholesky(inputs).T @ matrix @ np.linalg.cholesky(outputs))[1]
    for rank in (2, 6):
        error = matrix - left[:, :rank] @ right[:rank]
        assert np.trace(error.T @ inputs @ error @ outputs) == pytest.approx(np.square(singular[rank:]).sum(), rel=1e-3)
