"""Random operators. They read only their input's shape, so gradients pass around them."""

import torch
from torch import Tensor

from compressnas.execution.registry import operator, require
from compressnas.execution.shaping import TORCH_TYPES


def _element_type(x: Tensor, dtype: int | None) -> torch.dtype:
    require(dtype is None or dtype in TORCH_TYPES)
    return x.dtype if dtype is None else TORCH_TYPES[dtype]


@operator("RandomNormalLike")
def normal_like(x: Tensor, dtype: int | None = None, mean: float = 0, scale: float = 1, seed: float = 0) -> Tensor:
    return mean + scale * torch.randn(x.shape, dtype=_element_type(x, dtype), device=x.device)


@operator("RandomUniformLike")
def uniform_like(x: Tensor, dtype: int | None = None, low: float = 0, high: float = 1, seed: float = 0) -> Tensor:
    return low + (high - low) * torch.rand(x.shape, dtype=_element_type(x, dtype), device=x.device)


@operator("Bernoulli")
def bernoulli(chance: Tensor, dtype: int | None = None, seed: float = 0) -> Tensor:
    """The gradient is that of the mean, so the layers that set the chances still learn."""
    drawn = (torch.rand_like(chance) < chance).to(chance.dtype)
    return (drawn + (chance - chance.detach())).to(_element_type(chance, dtype))
