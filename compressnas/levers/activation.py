"""Activation: a smooth activation such as SiLU, GELU or HardSwish becomes ReLU, which runtimes fuse into the layer.

Exporters spell these in many ways, so they are recognised by what they compute.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.runtime import evaluate
from compressnas.latency.layers import Layer, layers_of
from compressnas.levers.base import Choice, Damage, Findings, Hardware, Lever, Original
from compressnas.levers.effects import Replace
from compressnas.precision.placement import learned_layers
from compressnas.recovery.probes import Probe, Watched
from compressnas.recovery.student import Student

_POINTS = np.linspace(-8, 8, 65)
TOLERANCE = 0.5  # From ReLU, at any of the points.


@dataclass(frozen=True)
class _Activation:
    """Some nodes in one layer that together apply a function of one number."""

    layer: Layer
    source: ir.Value
    members: tuple[ir.Node, ...]

    @property
    def result(self) -> ir.Value:
        return self.members[-1].outputs[0]

    @property
    def is_closed(self) -> bool:
        """Whether nothing else reads what lies between its source and its result."""
        inner = [value for node in self.members[:-1] for value in node.outputs]
        return all(set(value.consumers()) <= set(self.members) and not value.is_graph_output() for value in inner)

    def resembles_relu(self, original: Original) -> bool:
        points = _POINTS.astype(nodes.constant(nodes.weight(self.layer.node)).dtype)
        values = evaluate(original.model, self.members, {self.source.name: points}, [self.result.name])
        return 0 < np.abs(values[self.result.name].ravel() - points.clip(min=0)).max() < TOLERANCE


def _functions_of(source: ir.Value, layer: Layer, followers: Sequence[ir.Node]) -> list[_Activation]:
    """The runs of nodes that read only this value and single numbers, the shortest first."""
    members: list[ir.Node] = []
    found = []
    for node in followers:
        computed = [value for value in nodes.reads(node) if value.const_value is None or value.const_value.size > 1]
        is_cheap = node.op_type in layer.fused or node.op_type in ("Add", "Clip")
        if is_cheap and computed and all(value is source or value.producer() in members for value in computed):
            members.append(node)
            found.append(_Activation(layer, source, tuple(members)))
    return [function for function in found if function.is_closed]


def _activations(original: Original) -> list[_Activation]:
    """At most one for each layer, where another layer follows that the refit can adapt to the change."""
    by_name = nodes.by_name(original.model)
    feeding = nodes.ancestors(node.inputs[0] for node in learned_layers(original.model))
    found = []
    for layer in original.layers:
        if layer.fused and nodes.weight(layer.node) is not None:
            members = [by_name[name] for name in layer.members if by_name[name] in feeding]
            functions = (f for node in members for f in _functions_of(node.outputs[0], layer, members))
            if activation := next((f for f in functions if f.resembles_relu(original)), None):
                found.append(activation)
    return found


class Activation(Lever):
    """Each smooth activation is a choice: it stays, or it becomes ReLU. The table says where that gains."""

    name = "activation"
    variants = 3

    def __init__(self, original: Original, hardware: Hardware) -> None:
        self._original = original
        self._activations = _activations(original)
        self.choices = [
            Choice(activation.layer.node.name, (0, 1), frozenset([activation.members[-1].name]))
            for activation in self._activations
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
        return [value.name for activation in self._activations for value in (activation.source, activation.result)]

    def price(self, probe: Probe) -> Damage:
        return [np.array([0, self._damage(probe, activation)]) for activation in self._activations]

    @staticmethod
    def _damage(probe: Probe, activation: _Activation) -> float:
        if activation.source.name not in probe.tensors:
            return 0.0
        axis = 1 if activation.layer.node.op_type in nodes.CONVOLUTIONS else -1
        smooth, gradients = probe.rows(activation.result.name, axis)
        rectified = probe.rows(activation.source.name, axis)[0].relu()
        # The next layers' refit makes up for each channel's shift and scale.
        smooth, rectified = (x - x.mean((0, 1)) for x in (smooth, rectified))
        gain = (smooth * rectified).sum((0, 1)) / (rectified.square().sum((0, 1)) + 1e-20)
        return float(((gain * rectified - smooth) * gradients).sum((1, 2)).square().sum())

    def apply(self, student: Student, amounts: Sequence[int], findings: Findings | None) -> None:
        by_name = nodes.by_name(student.model)
        for activation, swapped in zip(self._activations, amounts, strict=True):
            if swapped:
                first, last = activation.members[0], activation.members[-1]
                source = by_name[first.name].inputs[list(first.inputs).index(activation.source)]
                nodes.become(by_name[last.name], "Relu", [source])
        nodes.remove_unused(student.model.graph)

    def changes(self, levels: Mapping[int, int]) -> list[dict[str, Any]]:
        swapped = [self._activations[index] for index, level in levels.items() if level]
        return [
            {"lever": self.name, "at": a.layer.node.name, "from": " ".join(n.op_type for n in a.members), "to": "Relu"}
            for a in swapped
        ]
