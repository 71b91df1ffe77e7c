"""Even out the ranges of channels that share one int8 scale (after Nagel et al., 2019).

Around a depthwise convolution, channels can differ in size a hundredfold, and the small ones round to nothing. Through
ReLU, a gain on a channel of one layer is undone exactly in the next layer's weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from compressnas.graph.linear import Linear, linear
from compressnas.graph.nodes import operator, sole_user

MAX_GAIN = 16
HEADROOM = 2  # A channel may peak this much higher on other data than it did in calibration.


@dataclass(frozen=True)
class Link:
    """Two convolutions, at least one of them depthwise, with nothing between them that minds a positive gain."""

    writer: Linear
    reader: Linear

    @property
    def value(self) -> str:
        return self.reader.node.inputs[0].name

    @property
    def values(self) -> set[str]:
        """Before and after the activation."""
        return {self.writer.output.name, self.value}

    def scale(self, gains: np.ndarray) -> None:
        writer, reader = self.writer, self.reader
        taps = (1,) * (writer.kernel.ndim - 2)
        writer.write(writer.kernel * gains.reshape(-1, 1, *taps), writer.bias * gains)
        by_output = np.repeat(gains.reshape(reader.groups, -1), len(reader.kernel) // reader.groups, axis=0)
        reader.write(reader.kernel / by_output.reshape(*by_output.shape, *taps), reader.bias)


def is_depthwise(layer: Linear) -> bool:
    return layer.groups > 1 and layer.kernel.shape[1] == 1


def links(model: ir.Model) -> list[Link]:
    found = []
    for writer in filter(None, map(linear, model.graph)):
        user = sole_user(writer.output)
        if operator(user) in ("Relu", "LeakyRelu"):
            user = sole_user(user.outputs[0])
        reader = linear(user)
        convolved = reader is not None and writer.node.op_type == reader.node.op_type == "Conv"
        if reader is not None and convolved and (is_depthwise(writer) or is_depthwise(reader)):
            found.append(Link(writer, reader))
    return found


def even_gains(peaks: np.ndarray) -> np.ndarray:
    """From each channel's largest magnitude. One that never fired is left alone, since its size is unknown."""
    gains = peaks.max() / (HEADROOM * np.where(peaks > 0, peaks, np.inf))
    return gains.clip(1, MAX_GAIN).astype(np.float32)


def equalise(model: ir.Model, gains: Mapping[str, np.ndarray]) -> None:
    """The model computes the same outputs afterwards."""
    for link in links(model):
        if link.value in gains:
            link.scale(gains[link.value])
