"""Correct the levers' prices by the divergences that whole plans turned out to have."""

import numpy as np
from scipy.optimize import least_squares

# How far each may be off, as standard deviations of its logarithm.
TRIAL_NOISE = 0.15
EVERY_PRICE, EVERY_ESTIMATE = 0.4, 0.8
ONE_ESTIMATE, ONE_MEASURED_PRICE = 0.5, 0.15


def price_factors(priced: np.ndarray, found: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """For each lever, the most probable factor on its damage, apart from one that all share.

    `priced` is [trial, lever], `found` is each trial's divergence, and `measured` marks the levers that were priced by
    running them. The others are estimates of small changes, which tend to be off together when there are many.
    """
    spreads = np.append([EVERY_PRICE, EVERY_ESTIMATE], np.where(measured, ONE_MEASURED_PRICE, ONE_ESTIMATE))

    def factors(errors: np.ndarray) -> np.ndarray:
        return np.exp(errors[2:] + np.where(measured, 0, errors[1]))

    def residuals(errors: np.ndarray) -> np.ndarray:
        misses = errors[0] + np.log(priced @ factors(errors) + 1e-9) - np.log(found + 1e-9)
        return np.append(misses / TRIAL_NOISE, errors / spreads)

    return factors(least_squares(residuals, np.zeros(len(spreads))).x)
