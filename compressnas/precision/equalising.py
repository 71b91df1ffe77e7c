"""Even out the ranges of channels that share one int8 scale (after Nagel et al., 2019, and Xiao et al., 2023).

Channels can differ in size a hundredfold, and the small ones round to nothing. A positive gain on a channel passes
through ReLU, pooling, sums and gates, and is undone exactly in the weights of the layers that read it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from compressnas.graph.linear import Linear, linear
from compressnas.graph.nodes import operator, sole_user

MAX_GAIN = 16
HEADROOM = 2  # A channel may peak this much higher on other data than it did in calibration.
_PASSING = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize")
_GATES = ("Sigmoid", "HardSigmoid")


def is_depthwise(layer: Linear) -> bool:
    return layer.groups > 1 and layer.kernel.shape[1] == 1


@dataclass
class Link:
    """Values whose channels must all get the same gains, with the convolutions that write and read them."""

    values: list[ir.Value]
    writers: list[Linear] = field(default_factory=list)
    readers: list[Linear] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.values[0].name

    @property
    def rounded(self) -> list[str]:
        """A value that only a ReLU reads is not rounded by itself."""
        return [value.name for value in self.values if operator(sole_user(value)) != "Relu"]

    def gains(self, peaks: Sequence[np.ndarray]) -> np.ndarray:
        """From each channel's largest magnitude in each rounded value.

        A gain shrinks the readers' weights, which share a step too, so the two meet half way unless all are depthwise.
        """
        sizes = np.max([channels / (channels.max() + 1e-30) for channels in peaks], 0)
        sizes = np.where(sizes > 0, sizes, 1)  # One that never fired is left alone, since its size is unknown.
        mixing = [_input_shares(reader) for reader in self.readers if not is_depthwise(reader)]
        if not mixing:
            return (1 / (HEADROOM * sizes)).clip(1, MAX_GAIN).astype(np.float32)
        gains = np.sqrt(np.max(mixing, 0).clip(min=1 / MAX_GAIN) / sizes.clip(min=1 / MAX_GAIN**2))
        return gains.astype(np.float32)

    def scale(self, gains: np.ndarray) -> None:
        for writer in self.writers:
            writer.write(writer.kernel * gains.reshape(-1, *[1] * (writer.kernel.ndim - 1)), writer.bias * gains)
        for reader in self.readers:
            by_output = np.repeat(gains.reshape(reader.groups, -1), len(reader.kernel) // reader.groups, axis=0)
            reader.write(
                reader.kernel / by_output.reshape(*by_output.shape, *[1] * (reader.kernel.ndim - 2)), reader.bias
            )


def _input_shares(layer: Linear) -> np.ndarray:
    """For each input channel, how near its weights typically come to the largest of their output."""
    sizes = np.abs(layer.kernel).reshape(*layer.kernel.shape[:2], -1).max(2)
    shares = (sizes / (sizes.max(1, keepdims=True) + 1e-30)).reshape(layer.groups, -1, sizes.shape[1])
    typical = np.sqrt(np.square(shares).mean(1)).ravel()
    return typical / (typical.max() + 1e-30)


def _tied(node: ir.Node) -> list[ir.Value]:
    """The values that a gain passes between."""
    if operator(node) in _PASSING and len(node.outputs) == 1:
        return [node.inputs[0], node.outputs[0]]
    if operator(node) == "Add":
        return [*node.inputs, node.outputs[0]]
    gated = [value for value in node.inputs if value is not None and operator(value.producer()) not in _GATES]
    return [*gated, node.outputs[0]] if operator(node) == "Mul" and len(gated) == 1 else []


def _link_from(first: ir.Value) -> tuple[Link, bool]:
    """Everything that is tied to a value, and whether its gains can be undone."""
    link, closed = Link([first]), True
    for value in link.values:
        closed &= not value.is_graph_output() and value.producer() is not None
        for node in filter(None, (value.producer(), *value.consumers())):
            layer = linear(node) if node.graph is first.graph else None
            if layer is not None and layer.is_convolution:
                (link.writers if node is value.producer() else link.readers).append(layer)
            elif value in (tied := _tied(node)):
                link.values += [other for other in dict.fromkeys(tied) if other not in link.values]
            elif operator(node) != "Shape":
                closed = False
    widths = {len(w.kernel) for w in link.writers} | {r.kernel.shape[1] * r.groups for r in link.readers}
    return link, closed and len(widths) == 1 and bool(link.readers)


def links(model: ir.Model) -> list[Link]:
    found = []
    seen: set[ir.Value] = set()
    for layer in filter(None, map(linear, model.graph)):
        if layer.is_convolution and layer.output not in seen:
            link, closed = _link_from(layer.output)
            seen.update(link.values)
            if closed:
                found.append(link)
    return found


def equalise(model: ir.Model, gains: Mapping[str, np.ndarray]) -> None:
    """The model computes the same outputs afterwards."""
    for link in links(model):
        if link.name in gains:
            link.scale(gains[link.name])
