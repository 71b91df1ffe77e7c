"""Convolution, pooling and resizing, in one to three dimensions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compressnas.execution.registry import operator, require

type Sizes = Sequence[int] | None


def window(
    sizes: Sequence[int], kernel: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
) -> tuple[list[int], list[int], list[int], list[int]]:
    """A sliding window's strides, dilations, and padding before and after, with every default filled in."""
    count = len(kernel)
    strides = list(strides or [1] * count)
    dilations = list(dilations or [1] * count)
    if not auto_pad.startswith("SAME"):
        pads = list(pads or [0] * 2 * count)
        return strides, dilations, pads[:count], pads[count:]
    totals = [
        max((-(-size // stride) - 1) * stride + (taps - 1) * gap + 1 - size, 0)
        for size, taps, stride, gap in zip(sizes, kernel, strides, dilations, strict=True)
    ]
    less = [total // 2 for total in totals]
    more = [total - total // 2 for total in totals]
    return (strides, dilations, less, more) if auto_pad == "SAME_UPPER" else (strides, dilations, more, less)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    return F.pad(x, [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair], value=value)


def _channels_last(x: Tensor) -> Tensor:
    # Exporters cannot follow a change of memory layout.
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 and not torch.compiler.is_exporting() else x


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    strides, dilations, before, after = window(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    if before != after:
        x = _padded(x, before, after)
        before = [0] * len(before)
    return (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](
        _channels_last(x), weight, bias, strides, before, dilations, group
    )


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    require(not auto_pad.startswith("SAME"))
    strides, dilations, before, after = window(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.ndim - 3]
    extra = list(output_padding or [0] * len(before))
    if before == after:
        return function(_channels_last(x), weight, bias, strides, before, extra, group, dilations)
    whole = function(_channels_last(x), weight, bias, strides, 0, extra, group, dilations)
    return _padded(whole, [-amount for amount in before], [-amount for amount in after])


@operator("MaxPool")
def max_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
    output_count: int = 1,
) -> Tensor:
    require(output_count == 1 and x.is_floating_point())
    strides, dilations, before, after = window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if before != after or any(2 * amount > taps for amount, taps in zip(before, kernel_shape, strict=True)):
        x = _padded(x, before, after, -torch.inf)
        before = [0] * len(before)
    function = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[x.ndim - 3]
    return function(x, list(kernel_shape), strides, before, dilations, bool(ceil_mode))


@operator("AveragePool")
def average_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    strides, dilations, before, after = window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    require(set(dilations) == {1})
    function: Any = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.ndim - 3]
    fits = all(2 * low <= taps <= size for low, taps, size in zip(before, kernel_shape, x.shape[2:], strict=True))
    if before == after and fits:
        return function(x, list(kernel_shape), strides, before, bool(ceil_mode), bool(count_include_pad))
    require(not ceil_mode)
    mean = function(_padded(x, before, after), list(kernel_shape), strides)
    if count_include_pad:
        return mean
    return mean / function(_padded(torch.ones_like(x[:1, :1]), before, after), list(kernel_shape), strides)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


def _sources(mode: str, size: int, new: int, scale: float, device: torch.device) -> Tensor:
    """Where each output position lies in the input."""
    at = torch.arange(new, dtype=torch.float32, device=device)
    if mode == "align_corners":
        return at * (size - 1) / max(new - 1, 1)
    if mode == "asymmetric":
        return at / scale
    require(mode in ("half_pixel", "pytorch_half_pixel"))
    return at if new == 1 and mode == "pytorch_half_pixel" else (at + 0.5) / scale - 0.5


@operator("Resize", python=(1, 2, 3))
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int = 13,
) -> Tensor:
    if opset < 11:  # Its second input is the scales.
        return upsample(x, roi, mode)
    require(mode != "cubic" and not antialias and keep_aspect_ratio_policy == "stretch")
    require(sizes or coordinate_transformation_mode != "align_corners" or all(s % 1 == 0 for s in scales or ()))
    for axis, wanted in zip(axes or range(x.ndim), sizes or scales or (), strict=True):
        size = x.shape[axis]
        new, scale = (int(wanted), wanted / size) if sizes else (int(size * wanted), wanted)
        if scale == 1 or (axis == 0 and sizes and x.ndim > 2):  # A listed batch size is no request to resize.
            continue
        at = _sources(coordinate_transformation_mode, size, new, scale, x.device).clamp(0, size - 1)
        if mode == "nearest":
            rounded = {"floor": at.floor(), "ceil": at.ceil(), "round_prefer_ceil": (at + 0.5).floor()}
            x = x.index_select(axis, rounded.get(nearest_mode, (at - 0.5).ceil()).long())
        else:
            low = at.long()
            share = at.frac().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)).to(x.dtype)
            x = torch.lerp(x.index_select(axis, low), x.index_select(axis, (low + 1).clamp(max=size - 1)), share)
    return x


@operator("Upsample", python=(1,))
def upsample(x: Tensor, scales: list[float] | None = None, mode: str = "nearest") -> Tensor:
    require(mode == "linear" or min(scales or [0]) >= 1)  # Runtimes differ on the nearest pixel when shrinking.
    return resize(x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor")
