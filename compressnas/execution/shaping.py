"""Operators that move elements without changing them."""

from math import prod
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn import functional as F

from compressnas.execution.registry import operator, require

_TYPES = onnx.TensorProto
TORCH_TYPES: dict[int, torch.dtype] = {  # Half precision is computed in float32, like the weights.
    **dict.fromkeys((_TYPES.FLOAT, _TYPES.FLOAT16), torch.float32),
    _TYPES.DOUBLE: torch.float64,
    _TYPES.INT64: torch.int64,
    _TYPES.INT32: torch.int32,
    _TYPES.BOOL: torch.bool,
}


@operator("Cast")
def cast(x: Tensor, to: int, saturate: int = 1) -> Tensor:
    require(to in TORCH_TYPES)
    return x.to(TORCH_TYPES[to])


@operator("Reshape", python=(1,))
def reshape(x: Tensor, shape: list[int], allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


@operator("Transpose")
def transpose(x: Tensor, perm: list[int] | None = None) -> Tensor:
    return x.permute(list(perm or range(x.ndim)[::-1]))


@operator("Squeeze", python=(1,))
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze(tuple(axes)) if axes else x.squeeze()


@operator("Unsqueeze", python=(1,))
def unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    added = [axes] if isinstance(axes, int) else axes
    for axis in sorted([axis % (x.ndim + len(added)) for axis in added]):
        x = x.unsqueeze(axis)
    return x


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    if axis % parts[0].ndim:  # A class token stored for one sample serves a larger batch too.
        batch = max(part.shape[0] for part in parts)
        parts = tuple(part if part.shape[0] == batch else part.expand(batch, *part.shape[1:]) for part in parts)
    return torch.cat(parts, axis)


@operator("Split", python=(1,))
def split(x: Tensor, split: list[int] | None = None, axis: int = 0, num_outputs: int = 0, output_count: int = 1) -> Any:
    return x.split(list(split) if split else -(-x.shape[axis] // output_count), axis)


@operator("Slice", python=(1, 2, 3, 4))
def slice_(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    for axis, start, end, step in zip(axes or range(len(ends)), starts, ends, steps or [1] * len(ends), strict=True):
        if step > 0:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(start, min(end, 2**62), step),)]
        else:
            x = x.index_select(axis, torch.arange(*slice(start, end, step).indices(x.shape[axis]), device=x.device))
    return x


@operator("Gather")
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, indices.reshape(-1).long() % x.shape[axis])
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("Expand", python=(1,))
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@operator("Tile", python=(1,))
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@operator("Pad", python=(1, 2, 3))
def pad(x: Tensor, pads: list[int], value: Any = None, axes: list[int] | None = None, mode: str = "constant") -> Tensor:
    half = len(pads) // 2
    sides = {axis % x.ndim: (pads[i], pads[half + i]) for i, axis in enumerate(axes or range(half))}
    require(min(pads) >= 0)
    if mode == "constant":
        amounts = [amount for axis in reversed(range(x.ndim)) for amount in sides.get(axis, (0, 0))]
        return F.pad(x, amounts, value=(value[0] if isinstance(value, list) else value) or 0)
    for axis, (before, after) in sides.items():
        if before or after:
            size = x.shape[axis]
            at = torch.arange(-before, size + after, device=x.device)
            mirrored = size - 1 - (at % max(2 * size - 2, 1) - size + 1).abs()
            x = x.index_select(axis, {"edge": at.clamp(0, size - 1), "wrap": at % size, "reflect": mirrored}[mode])
    return x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)
