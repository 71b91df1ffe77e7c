"""Ridge regression toward old weights, with the ridge chosen on held-out rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
BLOCK = 512


@dataclass
class Regression:
    """A least-squares problem has x as [group, row, unknown] and y as [group, row, output], held-out rows last."""

    x: Tensor
    y: Tensor
    held_out: int
    intercept: bool = True
    # What an activation adds to each target by clipping it. A clipped target is met by anything beyond the bound.
    clipped: Tensor | None = None


def gram(x: Tensor) -> Tensor:
    """XᵀX, computing only one of each pair of mirrored blocks."""
    size = x.shape[-1]
    result = x.new_empty(len(x), size, size)
    for start in range(0, size, BLOCK):
        block = x[..., start : start + BLOCK].mT @ x[..., start:]
        result[:, start : start + BLOCK, start:] = block
        result[:, start:, start : start + BLOCK] = block.mT
    return result


def solve(problem: Regression, weights: Tensor, bias: Tensor, sweeps: int = 0) -> tuple[Tensor, Tensor]:
    """New weights [group, unknown, output] and bias [group, 1, output]. `problem.x` is centred in place."""
    x, split = problem.x, problem.x.shape[1] - problem.held_out
    errors = problem.y - torch.baddbmm(bias, x, weights)
    if errors.square().mean() <= 1e-9 * problem.y.square().mean():
        return weights, bias
    centre, shift = (v.mean(1, keepdim=True) * problem.intercept for v in (x, errors))
    x -= centre
    errors -= shift
    # The ridge pulls toward the old weights at their best scale: earlier layers' fits shrink the signal.
    signal = problem.y - errors
    signal -= signal.mean(1, keepdim=True) if problem.intercept else bias
    gain = (signal * errors).sum() / (
        signal.square().sum() + 1e-2 * errors.square().sum() + 1e-6 * problem.y.square().sum() + 1e-30
    )
    errors -= signal.mul_(gain)
    weights, bias = weights * (1 + gain), bias - gain * centre @ weights
    del signal
    products, held = gram(x[:, :split]), x[:, split:]
    moments = x[:, :split].mT @ errors[:, :split]
    energy = products.diagonal(dim1=1, dim2=2)
    # The last terms keep an input that barely varies from being fitted with huge weights that cancel.
    penalty = (energy + energy.mean(1, keepdim=True)) / 2 + 1e-4 * split * centre.square().mean(2) + 1e-20

    def factor(ridge: float) -> Tensor | None:
        ridged = products.clone()
        ridged.diagonal(dim1=1, dim2=2).add_(ridge * penalty)
        lower, failed = torch.linalg.cholesky_ex(ridged)
        return None if failed.any() else lower

    def held_error(index: int) -> float:
        if index not in tried:
            lower = factor(RIDGES[index]) if 0 <= index < len(RIDGES) else None
            change = None if lower is None else torch.cholesky_solve(moments, lower)
            tried[index] = torch.inf if change is None else float((errors[:, split:] - held @ change).square().sum())
        return tried[index]

    tried: dict[int, float] = {}
    best = 1 + (split < 30 * x.shape[2]) + (split < 8 * x.shape[2])
    for direction in (1, -1):
        while held_error(best + direction) < held_error(best):
            best += direction
        if len(tried) > 2:
            break
    products += gram(held)
    lower = factor(RIDGES[best]) if held_error(best) < float(errors[:, split:].square().sum()) else None
    if lower is None:
        return weights, bias + shift
    change = torch.cholesky_solve(moments + held.mT @ errors[:, split:], lower)
    if sweeps and problem.clipped is not None:
        errors = torch.baddbmm(errors + problem.clipped, x, change, alpha=-1)
        change, extra = _forgive_clipped(problem, errors, change, lower, RIDGES[best] * penalty, sweeps)
        shift = shift + extra
    return weights + change, bias + shift - centre @ change


def _forgive_clipped(
    problem: Regression, errors: Tensor, change: Tensor, lower: Tensor, ridge: Tensor, sweeps: int
) -> tuple[Tensor, Tensor]:
    """Preconditioned conjugate gradients on the error that survives the activation (after Zhang et al., 2015)."""
    x, ridge = problem.x, ridge[..., None] / 2  # About half of the rows count.
    shift = torch.zeros_like(errors[:, :1])
    direction: tuple[Tensor, Tensor] | None = None
    previous = torch.ones_like(shift)
    for _ in range(sweeps):
        ignored = errors * problem.clipped > 0  # type: ignore[operator]
        live = errors.masked_fill(ignored, 0)
        slope, level = x.mT @ live - ridge * change, live.sum(1, keepdim=True) * problem.intercept
        step, lift = torch.cholesky_solve(slope, lower), level / x.shape[1]
        progress = (slope * step).sum(1, keepdim=True) + level * lift
        if direction is not None:
            step, lift = (new + progress / previous * old for new, old in zip((step, lift), direction, strict=True))
        direction, previous = (step, lift), progress + 1e-30
        moved = torch.baddbmm(lift, x, step)
        curvature = moved.masked_fill(ignored, 0).square().sum(1, keepdim=True) + (ridge * step**2).sum(1, keepdim=True)
        length = (((slope * step).sum(1, keepdim=True) + level * lift) / (curvature + 1e-30)).clamp(0, 4)
        change, shift = change + length * step, shift + length * lift
        errors.addcmul_(moved, length, value=-1)
    return change, shift
