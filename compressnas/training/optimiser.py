"""The optimisers behind one interface. Recovery uses Adam in the eigenbasis of each weight's gradients (SOAP; Vyas et
al., 2024).

A deployed model has lost its BatchNorm layers, and recovery may have only hundreds of steps, so conditioning decides
how much is won back. SOAP's steps are relative to each tensor's size, so one rate suits every layer.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

MAX_ROTATED = 1024
SMALL = 2**16  # Of a weight whose update takes a CPU less time than the calls for it.
MOMENTUM = 0.9
SECOND_MOMENT = 0.98
STATISTICS = 0.9
REFRESH_EVERY = 20
SETTLED_AFTER, SETTLED_REFRESH_EVERY = 200, 200  # On a GPU, where finding the bases takes as long as many steps.


class Optimiser(Protocol):
    """Turns gradients into a change of the weights."""

    def begin(self, rate: float) -> bool:
        """Do the host's part of a step. True if `update` will then run its usual kernels, and so may be replayed."""

    def update(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class TorchOptimiser:
    """One of PyTorch's optimisers, whose rate is set at each step."""

    def __init__(self, kind: type[torch.optim.Optimizer], weights: Sequence[Tensor], **settings: Any) -> None:
        self._optimiser = kind(weights, fused=True, **settings)  # type: ignore[call-arg]

    def begin(self, rate: float) -> bool:
        self._optimiser.param_groups[0]["lr"] = rate
        return False

    def update(self) -> None:
        self._optimiser.step()

    def state_dict(self) -> dict[str, Any]:
        return self._optimiser.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimiser.load_state_dict(state)


def _folded(x: Tensor) -> Tensor:
    """As three axes; a convolution's are outputs, taps and inputs, as it lies in memory."""
    return x.movedim(1, -1).flatten(1, -2) if x.ndim > 3 else x.reshape(*[1] * (3 - x.ndim), *x.shape)


def _unfolded(x: Tensor, shape: torch.Size) -> Tensor:
    return x.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if len(shape) > 3 else x.view(shape)


def _rotated_axes(weight: Tensor) -> list[int]:
    """Of the folded weight, counted from 1."""
    if sum(size > 1 for size in weight.shape) < 2:
        return []
    axes = [axis for axis, size in enumerate(_folded(weight).shape, 1) if 1 < size <= MAX_ROTATED]
    if weight.ndim == 4 and weight.shape[1] == 1:  # Depthwise filters have little to do with one another.
        return [axis for axis in axes if axis != 1]
    return axes


def _along(x: Tensor, axis: int, matrices: Tensor) -> Tensor:
    """Each of a stack of folded weights, with one of its axes multiplied by its matrix."""
    if axis == 1:
        return (matrices.mT @ x.flatten(2)).view(x.shape)
    if axis == 2:
        return matrices.mT[:, None] @ x
    return (x.flatten(1, 2) @ matrices).view(x.shape)


def _eigenvectors(covariances: Tensor) -> Tensor:
    traces = covariances.diagonal(dim1=1, dim2=2).sum(1)
    unit = (covariances / (traces[:, None, None] + 1e-30)).nan_to_num(0, 0, 0)
    return torch.linalg.eigh(unit + torch.diag(torch.linspace(1e-9, 1e-8, unit.shape[1], device=unit.device)))[1]


class _Stack:
    """SOAP's state for weights of one shape, which share their kernels. All of it is updated in place."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        first = weights[0].detach()
        shape = (len(weights), *_folded(first).shape)
        self.weights = list(weights)
        sizes = torch.stack([weight.detach().square().mean().sqrt() for weight in weights])
        self.scales = sizes.clamp(min=1e-3).view(-1, 1, 1, 1)
        self.mean = first.new_zeros(shape)
        self.square = first.new_zeros(shape)
        self.covariances = {axis: first.new_zeros(shape[0], shape[axis], shape[axis]) for axis in _rotated_axes(first)}
        self.bases = {axis: torch.diag_embed(first.new_ones(shape[0], shape[axis])) for axis in self.covariances}

    @property
    def state(self) -> list[Tensor]:
        return [self.scales, self.mean, self.square, *self.covariances.values(), *self.bases.values()]

    def _rotate(self, x: Tensor, back: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            x = _along(x, axis, basis.mT if back else basis)
        return x

    def _refresh(self) -> None:
        mean = self._rotate(self.mean, back=True)
        for axis, basis in self.bases.items():
            fresh = _eigenvectors(self.covariances[axis])
            # Variances move with the squares of the change of basis.
            self.square.copy_(_along(self.square, axis, (basis.mT @ fresh).square()))
            basis.copy_(fresh)
        self.mean.copy_(self._rotate(mean))

    def update(self, size: Tensor, decay: float | None, refresh: bool) -> None:
        """`decay` is that of the covariances, which are left alone without one."""
        if all(weight.grad is None for weight in self.weights):
            return
        gradients = [_folded(torch.zeros_like(w) if w.grad is None else w.grad) for w in self.weights]
        gradient = torch.stack(gradients) if len(gradients) > 1 else gradients[0][None]
        if decay is not None:
            for axis, covariance in self.covariances.items():
                flat = gradient.movedim(axis, 1).flatten(2)
                covariance.baddbmm_(flat, flat.mT, beta=decay)
        if refresh and self.bases:
            self._refresh()
        gradient = self._rotate(gradient)
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.square.mul_(SECOND_MOMENT).addcmul_(gradient, gradient, value=1 - SECOND_MOMENT)
        spread = self.square.sqrt()
        spread.add_(1e-4 * spread.mean((1, 2, 3), keepdim=True) + 1e-20)
        changes = self._rotate(self.mean / spread, back=True).mul_(size * self.scales)
        torch._foreach_sub_(self.weights, [_unfolded(change, self.weights[0].shape) for change in changes])


class Soap:
    """SOAP. Weights of one shape are updated together, if they are small or on a GPU, where launches take the time."""

    def __init__(self, weights: Sequence[Tensor], stacked: bool = False) -> None:
        self._on_cpu = all(weight.is_cpu for weight in weights)
        alike: dict[object, list[Tensor]] = {}
        for weight in weights:
            shares = stacked or not self._on_cpu or weight.numel() <= SMALL
            alike.setdefault(weight.shape if shares else id(weight), []).append(weight)
        self._stacks = [_Stack(members) for members in alike.values()]
        self._size = torch.zeros((), device=weights[0].device if weights else None)
        self._count = 0
        self._decay: float | None = None
        self._refresh = False

    def begin(self, rate: float) -> bool:
        self._count += 1
        count = self._count
        self._size.fill_(rate * (1 - SECOND_MOMENT**count) ** 0.5 / (1 - MOMENTUM**count))
        if self._on_cpu:
            self._decay = STATISTICS if count % 2 or count < REFRESH_EVERY else None
        else:
            self._decay = SECOND_MOMENT
        interval = REFRESH_EVERY if self._on_cpu or count < SETTLED_AFTER else SETTLED_REFRESH_EVERY
        self._refresh = count in (3, 8) or count % interval == 0
        return not (self._on_cpu or self._refresh)

    @torch.no_grad()
    def update(self) -> None:
        for stack in self._stacks:
            stack.update(self._size, self._decay, self._refresh)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "stacks": [stack.state for stack in self._stacks]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        for stack, saved in zip(self._stacks, state["stacks"], strict=True):
            for tensor, value in zip(stack.state, saved, strict=True):
                tensor.copy_(value)
