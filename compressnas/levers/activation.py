"""Activation: a smooth one such as SiLU, GELU or HardSwish becomes ReLU, which runtimes fuse into the layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compressnas.graph import activations, nodes
from compressnas.latency.layers import Layer, layers_of
from compressnas.levers.base import Choice, Damage, Findings, Hardware, Lever, Original
from compressnas.levers.effects import Replace
from compressnas.precision.placement import learned_layers
from compressnas.recovery.probes import Probe, Watched
from compressnas.recovery.student import Student


def _activations(original: Original) -> list[tuple[Layer, activations.Activation]]:
    """At most one for each layer, where another layer follows that the refit can adapt to the change."""
    feeding = nodes.ancestors(node.inputs[0] for node in learned_layers(original.model))
    homes = {name: layer for layer in original.layers if nodes.weight(layer.node) is not None for name in layer.members}
    found: dict[str, tuple[Layer, activations.Activation]] = {}
    for activation in activations.smooth_activations(original.model):
        last = activation.members[-1]
        layer = homes.get(activation.source.producer().name)
        if layer is not None and homes.get(last.name) is layer and last in feeding:
            found.setdefault(layer.node.name, (layer, activation))
    return list(found.values())


class Activation(Lever):
    """Each smooth activation is a choice: it stays, or it becomes ReLU. The table says where that gains."""

    name = "activation"
    variants = 3

    def __init__(self, original: Original, hardware: Hardware) -> None:
        self._original = original
        self._activations = _activations(original)
        self.choices = [
            Choice(layer.node.name, (0, 1), frozenset([activation.members[-1].name]))
            for layer, activation in self._activations
        ]

    def effects(self) -> list[Replace]:
        student = Student.of(self._original.model)
        self.apply(student, [1] * len(self.choices), None)
        fused = {layer.node.name: layer.fused for layer in layers_of(student.model, self._original.seen)}
        return [Replace(index, choice.name, fused[choice.name]) for index, choice in enumerate(self.choices)]

    def variant(self, number: int, spread: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Every other layer by turns, so that two variants show each layer both ways."""
        return (np.arange(len(spread)) + number) % 2

    def watched(self) -> list[Watched]:
        return [value.name for _, activation in self._activations for value in (activation.source, activation.result)]

    def price(self, probe: Probe) -> Damage:
        return [np.array([0, self._damage(probe, layer, activation)]) for layer, activation in self._activations]

    @staticmethod
    def _damage(probe: Probe, layer: Layer, activation: activations.Activation) -> float:
        if activation.source.name not in probe.tensors:
            return 0.0
        axis = 1 if layer.node.op_type in nodes.CONVOLUTIONS else -1
        smooth, gradients = probe.rows(activation.result.name, axis)
        rectified = probe.rows(activation.source.name, axis)[0].relu()
        # The next layers' refit makes up for each channel's shift and scale.
        smooth, rectified = (x - x.mean((0, 1)) for x in (smooth, rectified))
        gain = (smooth * rectified).sum((0, 1)) / (rectified.square().sum((0, 1)) + 1e-20)
        return float(((gain * rectified - smooth) * gradients).sum((1, 2)).square().sum())

    def apply(self, student: Student, amounts: Sequence[int], findings: Findings | None) -> None:
        by_name = nodes.by_name(student.model)
        for (_, activation), swapped in zip(self._activations, amounts, strict=True):
            if swapped:
                first, last = activation.members[0], activation.members[-1]
                source = by_name[first.name].inputs[list(first.inputs).index(activation.source)]
                nodes.become(by_name[last.name], "Relu", [source])
        nodes.remove_unused(student.model.graph)

    def changes(self, levels: Mapping[int, int]) -> list[dict[str, Any]]:
        swapped = [self._activations[index] for index, level in levels.items() if level]
        return [
            {"lever": self.name, "at": layer.node.name, "from": " ".join(n.op_type for n in a.members), "to": "Relu"}
            for layer, a in swapped
        ]
