"""Round weights to the int8 grid so that the errors cancel (as GPTQ does; Frantar et al., 2023).

Each weight's error is passed on to those not yet rounded, as far as their inputs can stand in for its own, and the
bias takes up the mean. Plain rounding is most of what int8 costs.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

NEIGHBOUR_CORRELATION = 0.7  # Between adjacent positions of a feature map.
DAMPING = 0.02
LEVELS = 127
BLOCK = 64


@dataclass(frozen=True)
class Rounded:
    """A kernel as [outputs, inputs per group, *taps] in int8."""

    integers: np.ndarray
    steps: np.ndarray  # For each output.
    drift: np.ndarray | float = 0.0  # What each output's bias must gain.


def weight_steps(kernel: np.ndarray, saturating: bool) -> np.ndarray:
    """Without VNNI, two neighbouring products are summed in 16 bits, so two neighbours must add up to 128 at most."""
    rows = np.moveaxis(kernel, 1, -1).reshape(len(kernel), -1)
    peaks = np.abs(rows).max(1)
    if saturating and rows.shape[1] > 1:
        peaks = np.maximum(peaks, np.abs(rows[:, 1:] + rows[:, :-1]).max(1))
    return np.maximum(peaks / LEVELS, 1e-12).astype(np.float32)


def round_plainly(kernel: np.ndarray, steps: np.ndarray) -> Rounded:
    return Rounded(np.rint(kernel / steps.reshape(-1, *[1] * (kernel.ndim - 1))).astype(np.int8), steps)


def _feedback(covariance: np.ndarray) -> np.ndarray:
    """Row i says how the error in weight i changes the best values of the later ones."""
    damped = covariance + DAMPING * (covariance.diagonal().mean() + 1e-30) * np.eye(len(covariance))
    # The upper Cholesky factor of the inverse is the inverse of that of the matrix in reverse order.
    lower = np.linalg.cholesky(damped[::-1, ::-1] / damped.diagonal().mean())
    upper = lapack.strtri(lower.astype(np.float32), lower=True)[0][::-1, ::-1]
    return upper / upper.diagonal()[:, None]


def round_with_feedback(kernel: np.ndarray, steps: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> Rounded:
    """Given the moments of the layer's input channels."""
    outputs, inputs, *taps = kernel.shape
    groups = len(mean.ravel()) // inputs
    exact = np.ascontiguousarray(kernel.reshape(outputs, inputs, -1).transpose(1, 2, 0) / steps)  # [input, tap, output]
    places = np.indices(taps).reshape(len(taps), exact.shape[1])
    across_taps = _feedback(NEIGHBOUR_CORRELATION ** np.abs(places[:, :, None] - places[:, None]).sum(0))
    across_inputs = _feedback(covariance if groups == 1 else np.eye(inputs)).T.copy()
    rounded, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, inputs, BLOCK):
        block = slice(start, start + BLOCK)
        carried = exact[block] - np.tensordot(across_inputs[block, :start], errors[:start], 1)
        for channel, earlier in enumerate(carried, start):
            wanted = earlier - np.tensordot(across_inputs[channel, start:channel], errors[start:channel], 1)
            left = wanted.copy()
            for tap, row in enumerate(left):
                rounded[channel, tap] = row.round().clip(-LEVELS, LEVELS)
                left[tap + 1 :] -= across_taps[tap, tap + 1 :, None] * (row - rounded[channel, tap])
            errors[channel] = wanted - rounded[channel]
    means = np.repeat(mean.reshape(groups, inputs), outputs // groups, axis=0)
    drift = ((exact - rounded).sum(1).T * means).sum(1) * steps
    return Rounded(rounded.transpose(2, 0, 1).reshape(kernel.shape).astype(np.int8), steps, drift)
