"""The rows of a layer's regression: the inputs that each chosen output position sees."""

from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from compressnas.execution.spatial import window
from compressnas.graph.linear import Linear
from compressnas.graph.nodes import attribute

type Sizes = tuple[int, ...]


@lru_cache(maxsize=8)
def _taps(before: Sizes, after: Sizes, kernel: Sizes, geometry: tuple[Sizes, ...], transposed: bool) -> Tensor:
    """For each output position and tap, the flat input position, or -1 in the padding."""
    flat, inside = torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1, dtype=torch.bool)
    for size, outputs, taps, stride, gap, pad in zip(before, after, kernel, *geometry, strict=True):
        at, tap = torch.arange(outputs)[:, None], torch.arange(taps) * gap
        source = (at + pad - tap) // stride if transposed else at * stride - pad + tap
        valid = (source >= 0) & (source < size) & ((at + pad - tap) % stride == 0 if transposed else True)
        flat = (flat[:, None, :, None] * size + source[None, :, None, :]).flatten(2).flatten(0, 1)
        inside = (inside[:, None, :, None] & valid[None, :, None, :]).flatten(2).flatten(0, 1)
    return flat.masked_fill(~inside, -1)


def as_rows(x: Tensor, layer: Linear) -> Tensor:
    return x.movedim(layer.channel_axis, -1).flatten(0, -2) if x.ndim > 1 else x[None]


def patches(layer: Linear, kernel: Sizes, x: Tensor, output_shape: Sizes, rows: Tensor) -> Tensor:
    """As [group, row, taps × inputs], for the given rows of `as_rows(output)`."""
    if not layer.is_convolution:
        return as_rows(x, layer)[rows][None]
    settings = (attribute(layer.node, name) for name in ("strides", "dilations", "pads"))
    geometry = window(x.shape[2:], kernel, *settings, attribute(layer.node, "auto_pad", "NOTSET"))[:3]  # type: ignore[call-arg]
    transposed = layer.node.op_type == "ConvTranspose"
    taps = _taps(tuple(x.shape[2:]), tuple(output_shape[2:]), kernel, tuple(map(tuple, geometry)), transposed)
    sources = taps.to(x.device)[rows % len(taps)]
    picked = as_rows(x, layer).index_select(
        0, (sources.clamp(min=0) + (rows // len(taps) * prod(x.shape[2:]))[:, None]).flatten()
    )
    picked[sources.flatten() < 0] = 0
    return picked.view(len(rows), sources.shape[1], layer.groups, -1).permute(2, 0, 1, 3).flatten(2)


def kernel_to_matrix(kernel: Tensor, groups: int) -> Tensor:
    """[outputs, inputs, *taps] as [group, taps × inputs, outputs]."""
    return kernel.movedim(1, -1).reshape(groups, len(kernel) // groups, -1).mT


def matrix_to_kernel(matrix: Tensor, shape: Sizes) -> Tensor:
    return matrix.mT.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
