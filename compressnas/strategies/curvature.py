"""How far a function of widths is from submodular, and the transforms that bring it there (after Jin et al., 2016)."""

import numpy as np

BANDWIDTH = 0.6
RIDGE = 1e-6
STRONGEST = 3.0  # A coefficient times the function's range. Beyond it the bounds say next to nothing.


def points_needed(dimensions: int) -> int:
    return (dimensions + 1) * (dimensions + 2) // 2


def local_quadratic(
    x: np.ndarray, y: np.ndarray, at: np.ndarray, stiffness: float = 0
) -> tuple[float, np.ndarray, np.ndarray]:
    """The value, gradient and Hessian at a point, by regression with Gaussian weights and a ridge on the Hessian."""
    offsets = x - at
    count = x.shape[1]
    rows, columns = np.triu_indices(count)
    design = np.hstack([np.ones((len(x), 1)), offsets, offsets[:, rows] * offsets[:, columns]])
    distances = np.square(offsets).mean(1)
    weighted = design.T * np.exp((distances.min() - distances) / (2 * BANDWIDTH**2))
    ridge = np.diag(RIDGE + stiffness * (np.arange(design.shape[1]) > count))
    theta = np.linalg.solve(weighted @ design + ridge, weighted @ (y - y.mean()))
    upper = np.zeros((count, count))
    upper[rows, columns] = theta[1 + count :]
    return float(theta[0] + y.mean()), theta[1 : 1 + count], upper + upper.T


def coefficient(x: np.ndarray, y: np.ndarray, sign: int = 1) -> tuple[float, float]:
    """The least a that makes `saturated(y, a)` submodular at the points x; with sign -1, -a for supermodular.

    Also the share of the second derivatives that have the wrong sign.
    """
    ratios = []
    wrong = []
    for at in x[:: max(len(x) // 50, 1)]:
        _, slopes, hessian = local_quadratic(x, y, at)
        rising = np.outer(slopes > 1e-9, slopes > 1e-9)
        ratios += list(sign * hessian[rising] / np.outer(slopes, slopes)[rising])
        wrong.append(np.mean(sign * hessian > 1e-3 * np.ptp(y)))
    return float(max(ratios, default=0)), float(np.mean(wrong))


def saturated(gain: np.ndarray, a: float) -> np.ndarray:
    """φ(u) = (1 - exp(-au)) / a. The time's transform ψ is this with a = -b."""
    return gain if abs(a) < 1e-12 else -np.expm1(np.clip(-a * gain, None, 500)) / a
