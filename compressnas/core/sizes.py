"""Feeds at other sizes of a model's dynamic axes, on which a replacement must work too."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import onnx_ir as ir

from compressnas.graph.interface import Interface
from compressnas.graph.runtime import RUNTIME_ERRORS, Feed, Runner

type Axes = Sequence[tuple[str, int]]  # Axes of inputs that change together.

STRIDES = (1, 2, 4, 8, 16, 32, 64)
MAX_GROWTH = 2  # In elements, of any feed but the smallest.
SMALL_FEED = 2**16


def _resized(feed: Feed, axes: Axes, size: int) -> Feed:
    """Cut or repeated, which keeps tokens, masks and pixels valid."""
    resized = dict(feed)
    for name, axis in axes:
        resized[name] = resized[name].take(np.arange(size), axis, mode="wrap")
    return resized


def _runs(runner: Runner, feed: Feed) -> bool:
    try:
        runner(feed)
    except RUNTIME_ERRORS:
        return False
    return True


def _along(runner: Runner, feed: Feed, axes: Axes) -> list[Feed]:
    """A few steps of the finest stride that the model takes, and a much smaller and a much larger size."""
    name, axis = axes[0]
    size, elements = feed[name].shape[axis], prod(feed[name].shape)
    stride = next((stride for stride in STRIDES if _runs(runner, _resized(feed, axes, size + stride))), None)
    if stride is None:
        return []
    steps = max(size // 2 // stride, 1)
    sizes = dict.fromkeys(size + stride * step for step in (2, 3, -1, -steps, steps))
    most = max(MAX_GROWTH * size, SMALL_FEED * size // elements)
    others = (_resized(feed, axes, other) for other in sizes if 0 < other <= most and other != size + stride)
    return [_resized(feed, axes, size + stride), *(other for other in others if _runs(runner, other))]


def _dynamic_axes(model: ir.Model, interface: Interface, feed: Feed) -> Iterator[tuple[Axes, Axes]]:
    """The axes of each name, and all the axes that have their size, which exporters often name differently."""
    shapes = {value.name: value.shape for value in model.graph.inputs}
    named: dict[object, list[tuple[str, int]]] = {}
    for spec in interface.inputs:
        for axis in (axis for axis, size in enumerate(spec.dims) if size is None):
            label = getattr(shapes[spec.name][axis], "value", None) or (spec.name, axis)
            named.setdefault("batch" if axis == spec.batch_axis else label, []).append((spec.name, axis))
    every = [place for label, axes in named.items() if label != "batch" for place in axes]
    for axes in named.values():
        size = feed[axes[0][0]].shape[axes[0][1]]
        yield axes, [(name, axis) for name, axis in every if feed[name].shape[axis] == size]


def resized_feeds(model: ir.Model, interface: Interface, feed: Feed, runner: Runner) -> list[Feed]:
    """Only those on which the original runs."""
    found: dict[object, Feed] = {}
    for axes, alike in _dynamic_axes(model, interface, feed):
        feeds = _along(runner, feed, axes) or (_along(runner, feed, alike) if len(alike) > len(axes) else [])
        found |= {tuple(array.shape for array in other.values()): other for other in feeds}
    return list(found.values())
