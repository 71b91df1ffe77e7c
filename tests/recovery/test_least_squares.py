"""Ridge regression and streamed moments."""

import torch

from compressnas.recovery.least_squares import Regression, gram, solve
from compressnas.recovery.probes import Moments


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
