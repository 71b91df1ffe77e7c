"""Random operators. They read only their input's shape, so gradients pass around them.

Each draws from torch's global generator, unless it is given `seeds`: one for each sample of the batch.
"""

import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from compressnas.execution.registry import operator, require
from compressnas.execution.shaping import TORCH_TYPES

type Seeds = Sequence[int] | None


def sample_digests(batch: Tensor) -> np.ndarray:
    """A number for each sample along the first axis, which depends on nothing but its elements."""
    rows = np.atleast_1d(batch.detach().float().cpu().numpy())
    return np.array([zlib.crc32(row.tobytes()) for row in rows], np.int64)


def seeds_for(node: str, digests: np.ndarray) -> list[int]:
    return [zlib.crc32(node.encode(), digest) for digest in digests.tolist()]


def _draw(sampler: Callable[..., Tensor], shape: Sequence[int], seeds: Seeds, like: Tensor | None = None) -> Tensor:
    device = None if like is None else like.device
    if not seeds:
        return sampler(tuple(shape), device=device)
    if len(shape) and shape[0] == len(seeds):
        rows = [sampler(tuple(shape[1:]), generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        return torch.stack(rows).to(device)
    # The batch shares this draw, or lies along another axis.
    return sampler(tuple(shape), generator=torch.Generator().manual_seed(sum(seeds))).to(device)


def _typed(drawn: Tensor, dtype: int | None, like: Tensor | None = None) -> Tensor:
    if dtype is None:
        return drawn if like is None else drawn.to(like.dtype)
    require(dtype in TORCH_TYPES)
    return drawn.to(TORCH_TYPES[dtype])


@operator("RandomNormal", "RandomNormalLike")
def normal(
    like: Tensor | None = None,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float = 0,
    seeds: Seeds = None,
) -> Tensor:
    drawn = _draw(torch.randn, shape if like is None else like.shape, seeds, like)
    return _typed(mean + scale * drawn, dtype, like)


@operator("RandomUniform", "RandomUniformLike")
def uniform(
    like: Tensor | None = None,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
    seed: float = 0,
    seeds: Seeds = None,
) -> Tensor:
    drawn = _draw(torch.rand, shape if like is None else like.shape, seeds, like)
    return _typed(low + (high - low) * drawn, dtype, like)


@operator("Bernoulli")
def bernoulli(chance: Tensor, dtype: int | None = None, seed: float = 0, seeds: Seeds = None) -> Tensor:
    """The gradient is that of the mean, so the layers that set the chances still learn."""
    drawn = _draw(torch.rand, chance.shape, seeds, chance) < chance
    return _typed(drawn + (chance - chance.detach()), dtype, chance)
