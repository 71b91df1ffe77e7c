"""Round weights to the int8 grid so that the errors cancel (as GPTQ does; Frantar et al., 2023).

Each weight's error is passed on to those not yet rounded, as far as their inputs can stand in for its own, and the
bias takes up the mean. Plain rounding is most of what int8 costs, above all at 7 bits.
"""

import numpy as np

from compressnas.graph.linear import Linear

NEIGHBOUR_CORRELATION = 0.7  # Between adjacent positions of a feature map.
DAMPING = 0.02


def _feedback(covariance: np.ndarray) -> np.ndarray:
    """Row i says how the error in weight i changes the best values of the later ones."""
    damped = covariance + DAMPING * (covariance.diagonal().mean() + 1e-30) * np.eye(len(covariance))
    upper = np.linalg.cholesky(np.linalg.inv(damped / damped.diagonal().mean())).T
    return (upper / upper.diagonal()[:, None]).astype(np.float32)


def round_weights(layer: Linear, mean: np.ndarray, covariance: np.ndarray, levels: int) -> None:
    """Put a layer's weights on a grid of ±levels for each output, given the moments of its input channels."""
    kernel = layer.kernel
    outputs, inputs, *taps = kernel.shape
    steps = np.abs(kernel).reshape(outputs, -1).max(1) / levels + 1e-30
    exact = np.ascontiguousarray(kernel.reshape(outputs, inputs, -1).transpose(1, 2, 0) / steps)  # [input, tap, output]
    largest = np.abs(exact) > levels - 1e-3  # These must stay, because the quantiser finds the grid from them.
    places = np.indices(taps).reshape(len(taps), exact.shape[1])
    across_taps = _feedback(NEIGHBOUR_CORRELATION ** np.abs(places[:, :, None] - places[:, None]).sum(0))
    across_inputs = _feedback(covariance if layer.groups == 1 else np.eye(inputs))
    rounded, errors = np.empty_like(exact), np.empty_like(exact)
    for channel in range(inputs):
        wanted = exact[channel] - np.tensordot(across_inputs[:channel, channel], errors[:channel], 1)
        left = wanted.copy()
        for tap, row in enumerate(left):
            rounded[channel, tap] = (
                np.where(largest[channel, tap], exact[channel, tap], row).round().clip(-levels, levels)
            )
            left[tap + 1 :] -= across_taps[tap, tap + 1 :, None] * (row - rounded[channel, tap])
        errors[channel] = wanted - rounded[channel]
    means = np.repeat(mean.reshape(layer.groups, inputs), outputs // layer.groups, axis=0)
    drift = ((exact - rounded).sum(1).T * means).sum(1) * steps
    layer.write((rounded * steps).transpose(2, 0, 1).reshape(kernel.shape), layer.bias + drift)
