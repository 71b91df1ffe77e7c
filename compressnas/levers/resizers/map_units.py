"""Convert the channels of a head map that measure the image, when the map is resized back from a smaller one.

A box's offset or size, or a flow, comes out in the smaller image's cells. Which channels hold such things is found by
trying each conversion against the original's map, where the outputs depend on it most.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch

from compressnas.graph.linear import producing_layer
from compressnas.graph.nodes import sole_user
from compressnas.recovery.probes import probes
from compressnas.training.teacher import Teacher

SAMPLES = 12
CLEAR_GAIN = 0.8  # A conversion must leave at most this share of a channel's error.


def _conversions(ratio: float) -> np.ndarray:
    """[unit, (gain, shift)] for no unit, a length, an offset from the cell's corner, and a length's logarithm."""
    return np.array([(1, 0), (ratio, 0), (ratio, (1 - ratio) / 2), (1, np.log(ratio))], np.float32)


def find_units(resized: ir.Model, ratio: float, maps: Sequence[str], teacher: Teacher) -> list[np.ndarray]:
    """The unit of each channel of each map, given a model that works on an image smaller by this ratio."""
    network = teacher.executor(resized, maps)
    indices = teacher.samples.fit[:SAMPLES]
    errors = {name: np.zeros((len(_conversions(ratio)), teacher.seen.shapes[name][1])) for name in maps}
    for batch, probe in zip(teacher.batches(indices), probes(teacher, indices, maps, seed=0), strict=False):
        with torch.no_grad():
            ours = network.run(batch.feed)
        for name in filter(probe.tensors.__contains__, maps):
            theirs, gradient = probe.tensors[name]
            for unit, (gain, shift) in enumerate(_conversions(ratio).tolist()):
                error = (gain * ours[name] + shift - theirs) * gradient
                errors[name][unit] += error.square().sum((0, 2, 3)).cpu().numpy()
    return [np.where(error.min(0) < CLEAR_GAIN * error[0], error.argmin(0), 0) for error in errors.values()]


def convert(value: ir.Value, units: np.ndarray, ratio: float) -> None:
    """In the weights of the layer that makes the map, where nothing else reads it."""
    layer = producing_layer(value)
    if layer and layer.is_convolution and sole_user(value) is not None and len(layer.kernel) == len(units):
        gains, shifts = _conversions(ratio)[units].T
        layer.write(layer.kernel * gains[:, None, None, None], layer.bias * gains + shifts)
