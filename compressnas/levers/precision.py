"""Precision: int8 or fp16, with layers left in float where that pays.

It is applied last, to the recovered model, because its ranges come from the final weights.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from compressnas.graph.linear import linear
from compressnas.graph.nodes import operator, sole_user
from compressnas.levers.base import Choice, Damage, Hardware, Lever, Original
from compressnas.levers.effects import Retype
from compressnas.precision.placement import learned_layers
from compressnas.recovery.probes import Probe, Watched

WEIGHT_LEVELS = 100  # Between the 90 or so that cannot overflow and the full 127.


class Precision(Lever):
    """The first choice turns the low precision on. Each of the others lets one layer take part."""

    name = "precision"
    reshapes = False
    lasting = 3.0  # Training wins back most of what the other levers are priced at, and none of this.
    lasting_in_detectors = 1.0

    def __init__(self, original: Original, hardware: Hardware) -> None:
        self.mode = hardware.precision or ""
        self.layers = learned_layers(original.model)
        by_layer = [Choice(node.name, (0, 1), frozenset([node.name]), depends_on=0) for node in self.layers]
        self.choices = [Choice(self.mode, (0, 1), searched_alone=True), *by_layer] if self.mode else []

    def effects(self) -> list[Retype]:
        by_layer = [Retype(index, self.mode, node.name) for index, node in enumerate(self.layers, start=1)]
        return [Retype(0, self.mode), *by_layer]

    def watched(self) -> list[Watched]:
        return [item for node in self.layers for item in ((node.name, 0), node.outputs[0].name)]

    def price(self, probe: Probe) -> Damage:
        noise = [self._noise(probe, node) if self.mode == "int8" else 0.0 for node in self.layers]
        return [np.array([0, damage]) for damage in (0.0, *noise)]

    @staticmethod
    def _noise(probe: Probe, node: ir.Node) -> float:
        """Rounding to a step s adds independent noise of variance s²/12."""
        if (node.name, 0) not in probe.tensors or node.outputs[0].name not in probe.tensors:
            return 0.0
        (x, x_slope), (y, y_slope) = probe.tensors[node.name, 0], probe.tensors[node.outputs[0].name]
        total = x_slope.square().sum() * ((x.max() - x.min()) / 255) ** 2
        if node.op_type == "Conv" and operator(sole_user(node.outputs[0])) not in ("Relu", "Clip"):
            total += y_slope.square().sum() * ((y.max() - y.min()) / 255) ** 2
        if (layer := linear(node)) is not None:
            steps = y.new_tensor(np.abs(layer.kernel).reshape(len(layer.kernel), -1).max(1)) / WEIGHT_LEVELS
            slopes = y_slope.movedim(layer.channel_axis, -1).square().reshape(-1, len(steps)).sum(0)
            total += (slopes * steps**2).sum() * x.square().mean() * layer.kernel[0].size
        return float(total) / 12

    def changes(self, levels: Mapping[int, int]) -> list[dict[str, Any]]:
        floats = [self.choices[index].name for index, level in levels.items() if not level]
        return [{"lever": self.name, "to": self.mode, "except": floats}] if levels[0] else []
