"""Confidence bounds, against the exact ones and by simulation."""

import numpy as np
import pytest
from scipy.stats import beta

from compressnas.quality.bounds import drop_bound, lower_bound, single_part, upper_bound


def counts(wrong, total):
    return single_part(np.arange(total) < wrong, np.ones(total))


@pytest.mark.parametrize(("wrong", "total", "confidence"), [(0, 6, 0.975), (0, 22, 0.9), (1, 30, 0.9), (12, 200, 0.95)])
def test_counts_get_the_clopper_pearson_bounds(wrong, total, confidence):
    errors = counts(wrong, total)
    assert lower_bound(errors, confidence) == pytest.approx(
        beta.ppf(1 - confidence, total - wrong, wrong + 1), abs=2e-3
    )
    exact = beta.ppf(confidence, total - wrong + 1, wrong) if wrong else 1
    assert upper_bound(errors, confidence) == pytest.approx(exact)


def test_a_floor_of_nine_tenths_takes_twenty_two_flawless_samples():
    assert lower_bound(counts(0, 21), 0.9) < 0.9 < lower_bound(counts(0, 22), 0.9)


@pytest.mark.parametrize("size", [25, 100])
def test_the_bound_holds_for_skewed_losses(size, random):
    losses = random.lognormal(-3, 1.2, (150, size))
    bounds = np.array([lower_bound(single_part(lost, np.ones(size)), 0.9) for lost in losses])
    assert np.mean(bounds > 1 - np.exp(-3 + 1.2**2 / 2)) <= 0.1


def test_a_rare_event_is_only_as_well_known_as_its_few_cases():
    assert lower_bound(single_part(np.zeros(500), np.arange(500) < 3), 0.9) == pytest.approx(0.1 ** (1 / 3))


def test_copies_count_once():
    assert lower_bound(counts(0, 400).by_group(np.arange(400) % 4), 0.9) == pytest.approx(0.1 ** (1 / 4))


def test_the_drop_is_paired_so_shared_mistakes_add_no_doubt():
    assert drop_bound(counts(100, 300), counts(100, 300), 0.9) == pytest.approx(100 * (1 - 0.1 ** (1 / 300)))
    assert drop_bound(counts(103, 300), counts(100, 300), 0.9) == pytest.approx(100 * beta.ppf(0.9, 4, 297), abs=0.05)
