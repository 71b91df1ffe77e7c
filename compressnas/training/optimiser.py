"""Adam in the eigenbasis of each weight's gradients (SOAP; Vyas et al., 2024).

A deployed model has lost its BatchNorm layers, and recovery has only hundreds of steps, so conditioning decides
how much is won back. Steps are relative to each tensor's size, so one rate suits every layer.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

MAX_ROTATED = 1024
MOMENTUM, SECOND_MOMENT, STATISTICS = 0.9, 0.98, 0.9
REFRESH_EVERY = 20


class _Preconditioned:
    def __init__(self, weight: Tensor, scale: float) -> None:
        self.weight, self.scale = weight, scale
        sizes = self._folded(weight).shape
        self.covariances = {axis: weight.new_zeros(n, n) for axis, n in enumerate(sizes) if 1 < n <= MAX_ROTATED}
        if weight.ndim < 2 or sum(n > 1 for n in weight.shape) < 2:
            self.covariances = {}
        elif weight.ndim == 4 and weight.shape[1] == 1:  # Depthwise filters have little to do with one another.
            self.covariances.pop(0, None)
        self.bases: dict[int, Tensor] = {}
        self.mean, self.square = weight.new_zeros(sizes), weight.new_zeros(sizes)

    @staticmethod
    def _folded(x: Tensor) -> Tensor:
        """As three axes; a convolution's are outputs, taps and inputs, as it lies in memory."""
        return x.movedim(1, -1).flatten(1, -2) if x.ndim > 3 else x.reshape(*[1] * (3 - x.ndim), *x.shape)

    def _rotate(self, x: Tensor, back: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            basis = basis.T if back else basis
            x = (basis.T @ x.flatten(1)).view(x.shape) if axis == 0 else basis.T @ x if axis == 1 else x @ basis
        return x

    def step(self, rate: float, count: int) -> None:
        gradient = self._folded(self.weight.grad)  # type: ignore[arg-type]
        if count % 2 or count < REFRESH_EVERY:
            for axis, covariance in self.covariances.items():
                flat = gradient.movedim(axis, 0).flatten(1)
                covariance.addmm_(flat, flat.T, beta=STATISTICS)
        if self.covariances and (count in (3, 8) or count % REFRESH_EVERY == 0):
            mean, old = self._rotate(self.mean, back=True), self.bases
            self.bases = {axis: _eigenvectors(covariance) for axis, covariance in self.covariances.items()}
            self.mean = self._rotate(mean)
            for axis, basis in self.bases.items():  # Variances move with the squares of the change of basis.
                overlap = (old[axis].T @ basis if old else basis).square()
                self.square = (self.square.movedim(axis, -1) @ overlap).movedim(-1, axis).contiguous()
        gradient = self._rotate(gradient)
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.square.mul_(SECOND_MOMENT).addcmul_(gradient, gradient, value=1 - SECOND_MOMENT)
        spread = self.square.sqrt()
        update = self._rotate(self.mean / spread.add_(1e-4 * spread.mean() + 1e-20), back=True)
        size = rate * self.scale * (1 - SECOND_MOMENT**count) ** 0.5 / (1 - MOMENTUM**count)
        shape = self.weight.shape
        update = update.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if len(shape) > 3 else update.view(shape)
        self.weight.sub_(update, alpha=size)


def _eigenvectors(covariance: Tensor) -> Tensor:
    unit = covariance / (covariance.trace() + 1e-30)
    return torch.linalg.eigh(unit + torch.diag(torch.linspace(1e-9, 1e-8, len(unit), device=unit.device)))[1]


class Optimiser:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._states = [_Preconditioned(w, max(float(w.detach().square().mean().sqrt()), 1e-3)) for w in weights]
        self._count = 0

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._count += 1
        for state in self._states:
            if state.weight.grad is not None:
                state.step(rate, self._count)
                state.weight.grad = None
