"""Views of sound and other signals: shifted in time, partly masked (Park et al., 2019), and with noise."""

import torch
from torch import Tensor

MIN_STEPS = 16
SMOOTHNESS = 0.3  # The least correlation of neighbouring steps. Columns of a table have none.
UNEVENNESS = 1.0  # The most by which the steps' levels and spreads may differ, in spreads.
MASKED, LONGEST_MASK = 0.3, 0.15  # Shares of the views, and of an axis.
NOISY, LOUDEST_NOISE = 0.5, 0.2  # A share of the views, and of each feature's spread.


def time_axis(samples: Tensor) -> int | None:
    """The axis along which a signal changes smoothly, and is alike everywhere. The first axis is the sample."""
    found = {}
    for axis in range(1, samples.ndim):
        if samples.shape[axis] < MIN_STEPS:
            continue
        steps = samples.movedim(axis, 0).flatten(1)
        levels, spreads = steps.mean(1), steps.std(1)
        changes = (samples - samples.mean(0)).movedim(axis, 0).flatten(1)
        smoothness = (changes[1:] * changes[:-1]).mean() / (changes.square().mean() + 1e-30)
        unevenness = float((levels.std() + spreads.std()) / (spreads.mean() + 1e-30))
        if smoothness > SMOOTHNESS and unevenness < UNEVENNESS:
            found[axis] = unevenness
    return min(found, key=found.__getitem__, default=None)


def uniforms(noise: Tensor, count: int) -> Tensor:
    """[view, count]: many uniform numbers from one, by a hash, so that a view follows from its few numbers alone."""
    mixed = (noise[:, None] * 2**24).long() * 251 + torch.arange(count, device=noise.device) * 0x9E3779B1
    for _ in range(3):
        mixed = mixed & 0xFFFFFFFF
        mixed = (mixed ^ (mixed >> 16)) * 0x45D9F3B
    return ((mixed >> 8) & 0xFFFFFF) / 2**24


def _spans(size: int, noise: Tensor) -> Tensor:
    """[view, position]: true inside each view's mask."""
    positions = (torch.arange(size, device=noise.device) + 0.5) / size
    lengths = LONGEST_MASK * (1 - noise[:, :1] / MASKED)  # Negative for the views that have no mask.
    return (positions - noise[:, 1:]).abs() < lengths / 2


def disturbed(signals: Tensor, noise: Tensor) -> Tensor:
    """Signals are [view, step, feature], and each view has five uniform numbers."""
    _, steps, features = signals.shape
    hidden = _spans(steps, noise[:, :2])[:, :, None]
    if features > 1:
        hidden = hidden | _spans(features, noise[:, 2:4])[:, None]
    loudness = LOUDEST_NOISE * (1 - noise[:, 4, None, None] / NOISY).clamp(min=0) * signals.std(1, keepdim=True)
    hiss = 12**0.5 * (uniforms(noise[:, 4], steps * features).view(signals.shape) - 0.5)
    return torch.where(hidden, signals.mean(1, keepdim=True), signals) + loudness * hiss
