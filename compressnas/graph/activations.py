"""Find smooth relatives of ReLU. Exporters spell them in many ways, so they are recognised by what they compute."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.nodes import constant, operator
from compressnas.graph.runtime import RUNTIME_ERRORS, evaluate

ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish"}
ELEMENTWISE |= {"LeakyRelu", "PRelu", "Elu", "Gelu", "Mish", "Softplus", "Swish", "BatchNormalization"}
POINTS = np.linspace(-8, 8, 65)
NEAR_RELU, SAME = 0.5, 1e-3  # The largest difference at any of the points.
MAX_MEMBERS = 12
SPELLING = "compressnas.stands_for"  # In a node's metadata: the operators of the activation that it replaced.
_KNOWN = {
    "silu": POINTS / (1 + np.exp(-POINTS)),
    "gelu": POINTS * (1 + np.vectorize(math.erf)(POINTS / 2**0.5)) / 2,
    "hardswish": POINTS * np.clip(POINTS / 6 + 0.5, 0, 1),
}
_curves: dict[object, np.ndarray | None] = {}  # By spelling, since a model repeats one many times.


@dataclass(frozen=True)
class Activation:
    """Some nodes that together apply a function of one number."""

    source: ir.Value
    members: tuple[ir.Node, ...]
    curve: np.ndarray = field(compare=False)  # Its values at POINTS.

    @property
    def result(self) -> ir.Value:
        return self.members[-1].outputs[0]

    @property
    def name(self) -> str | None:
        return next((name for name, curve in _KNOWN.items() if np.abs(curve - self.curve).max() < SAME), None)


def _curve(model: ir.Model, source: ir.Value, members: list[ir.Node]) -> np.ndarray | None:
    """None unless the nodes take float32."""
    places = {source: 0} | {node.outputs[0]: index for index, node in enumerate(members, start=1)}
    spelling = tuple(
        (
            node.op_type,
            tuple((name, attribute.value) for name, attribute in node.attributes.items()),
            tuple(value and places.get(value, repr(constant(value))) for value in node.inputs),
        )
        for node in members
    )
    if spelling not in _curves:
        name = members[-1].outputs[0].name
        try:
            _curves[spelling] = evaluate(model, members, {source.name: POINTS.astype(np.float32)}, [name])[name].ravel()
        except RUNTIME_ERRORS:
            _curves[spelling] = None
    return _curves[spelling]


def _is_closed(members: list[ir.Node]) -> bool:
    """Whether nothing else reads what lies between the source and the result."""
    inner = [node.outputs[0] for node in members[:-1]]
    return all(set(value.consumers()) <= set(members) and not value.is_graph_output() for value in inner)


def _activation_of(model: ir.Model, source: ir.Value, order: dict[ir.Node, int]) -> Activation | None:
    """The shortest run of nodes that read only this value and single numbers, and come near ReLU."""
    members: list[ir.Node] = []
    reached = {source}

    def joins(node: ir.Node) -> bool:
        if node in members or node not in order or operator(node) not in (*ELEMENTWISE, "Clip"):
            return False
        return all(x in reached or (x.const_value is not None and x.const_value.size == 1) for x in nodes.reads(node))

    while len(members) < MAX_MEMBERS and (ready := [n for value in reached for n in value.consumers() if joins(n)]):
        members.append(min(ready, key=order.__getitem__))
        reached.add(members[-1].outputs[0])
        curve = _curve(model, source, members) if _is_closed(members) else None
        if curve is not None and 0 < np.abs(curve - POINTS.clip(min=0)).max() < NEAR_RELU:
            return Activation(source, tuple(members), curve)
    return None


def smooth_activations(model: ir.Model) -> list[Activation]:
    order = {node: index for index, node in enumerate(model.graph)}
    found = []
    inside: set[ir.Node] = set()
    for node in model.graph:
        if node not in inside and node.outputs and (activation := _activation_of(model, node.outputs[0], order)):
            found.append(activation)
            inside.update(activation.members)
    return found
