"""Prices corrected by the divergences of whole plans."""

import numpy as np
import pytest

from compressnas.strategies.repricing import price_factors

MEASURED = np.array([True, False, False])


def test_prices_that_hold_stay(random):
    priced = random.random((3, 3))
    assert price_factors(priced, priced.sum(1), MEASURED) == pytest.approx(1, abs=1e-3)


def test_one_bad_trial_raises_all_the_estimates_and_its_own_lever_most():
    measured, tried, untried = price_factors(np.array([[0, 0.5, 0]]), np.array([2.0]), MEASURED)
    assert measured == pytest.approx(1) and 1.5 < untried < tried < 4


@pytest.mark.parametrize("seed", range(5))
def test_enough_trials_find_the_true_ratios(seed):
    random = np.random.default_rng(seed)
    priced, truth = random.random((60, 3)) ** 3, np.append(1, np.exp(random.normal(0, 0.7, 2)))
    factors = price_factors(priced, 1.3 * priced @ truth, MEASURED)
    assert factors / factors[0] == pytest.approx(truth, rel=0.1)
