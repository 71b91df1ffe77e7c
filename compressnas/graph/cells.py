"""Recognise one step of an RNN, GRU or LSTM by what it computes, however its arithmetic is written.

The weights are read off by feeding unit vectors. Each way to assign the gates is then tried on random inputs. Only
smooth operators are admitted, so a step that agrees there has no threshold at which it starts to differ.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import numpy as np
import onnx_ir as ir

from compressnas.graph.builder import Builder
from compressnas.graph.nodes import operator
from compressnas.graph.runtime import Feed, evaluate, open_session

_ACTIVATIONS = ("Sigmoid", "Tanh")
_MOVING = ("Identity", "Split", "Slice", "Concat", "Transpose", "Squeeze", "Unsqueeze")
SMOOTH = (*_ACTIVATIONS, *_MOVING, "MatMul", "Gemm", "Add", "Sum", "Sub", "Mul", "Neg")
MAX_GATES = 4
TRIAL_ROWS = 64
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Step:
    """A step is the nodes that take a frame and some states, each [batch, width], to the next states."""

    nodes: list[ir.Node]
    frame: ir.Value
    states: list[ir.Value]
    next_states: list[ir.Value]
    constants: Feed  # Weights that reach the nodes as inputs.


@dataclass(frozen=True)
class Cell:
    """A cell holds the operands of the recurrent operator that equals a step."""

    kind: str
    weight: np.ndarray
    recurrence: np.ndarray
    bias: np.ndarray
    attributes: dict[str, Any]
    order: tuple[int, ...]  # Which of the step's states is h, and which is c.


@dataclass(frozen=True)
class _Gate:
    """A gate is what enters an activation, as an affine function of the frame and the states."""

    from_frame: np.ndarray  # [hidden, inputs]
    from_states: list[np.ndarray]  # Each [hidden, hidden].
    bias: np.ndarray
    gated_bias: np.ndarray  # The part that a reset gate scales.

    def negated(self) -> _Gate:
        return _Gate(-self.from_frame, [-matrix for matrix in self.from_states], -self.bias, -self.gated_bias)


def recognise(model: ir.Model, step: Step, inputs: int, hidden: int) -> Cell | None:
    """Raises the runtime's error if the step does not run on a batch."""
    if any(operator(node) not in SMOOTH for node in step.nodes):
        return None
    random = np.random.default_rng(0)
    scales = np.geomspace(0.01, 3, TRIAL_ROWS)[:, None]  # Some rows leave even large weights unsaturated.
    widths = [inputs] + [hidden] * len(step.states)
    trial = [(scales * random.normal(size=(TRIAL_ROWS, width))).astype(np.float32) for width in widths]
    activations = [node for node in step.nodes if node.op_type in _ACTIVATIONS]
    seen = _run(model, step, step.nodes, trial, [*step.next_states, *(node.outputs[0] for node in activations)])
    if any(array.ndim != 2 or len(array) != TRIAL_ROWS or array.shape[1] % hidden for array in seen.values()):
        return None
    gates = _gates(model, step, {node: seen[node.outputs[0].name].shape[1] for node in activations}, widths)
    if max(map(len, gates.values())) > MAX_GATES:
        return None
    expected = [seen[value.name] for value in step.next_states]
    cells = _candidates(gates["Sigmoid"], gates["Tanh"], len(step.states))
    return next((cell for cell in cells if _agrees(cell, trial, expected)), None)


def _run(
    model: ir.Model,
    step: Step,
    nodes: list[ir.Node],
    operands: Sequence[np.ndarray],
    outputs: Sequence[ir.Value],
    fixed: Feed | None = None,
) -> Feed:
    feed = {value.name: array for value, array in zip([step.frame, *step.states], operands, strict=True)}
    names = list(dict.fromkeys(value.name for value in outputs))
    return evaluate(model, nodes, feed | step.constants | (fixed or {}), names)


def _gates(model: ir.Model, step: Step, activations: dict[ir.Node, int], widths: list[int]) -> dict[str, list[_Gate]]:
    """With every activation's output held at one level, what enters them is affine."""
    affine = [node for node in step.nodes if node not in activations]
    ends = np.cumsum(widths)
    probes = np.eye(ends[-1] + 1, ends[-1], dtype=np.float32)  # The unit vectors, then zero.

    def entering(rows: np.ndarray, level: float) -> Feed:
        held = {n.outputs[0].name: np.full((len(rows), width), level, np.float32) for n, width in activations.items()}
        return _run(model, step, affine, np.hsplit(rows, ends[:-1]), [node.inputs[0] for node in activations], held)

    gates: dict[str, list[_Gate]] = {name: [] for name in _ACTIVATIONS}
    if not activations:
        return gates
    opened = entering(probes, 1)
    closed = entering(probes[-1:], 0)
    for node, width in activations.items():
        name, count = node.inputs[0].name, width // widths[-1]
        for responses, (bias,) in zip(np.hsplit(opened[name], count), np.hsplit(closed[name], count), strict=True):
            from_frame, *from_states = np.hsplit((responses[:-1] - responses[-1]).T, ends[:-1])
            gates[node.op_type].append(_Gate(from_frame, from_states, bias, responses[-1] - bias))
    return gates


def _cell(kind: str, gates: Sequence[_Gate], order: tuple[int, ...], **attributes: int) -> Cell:
    weight = np.concatenate([gate.from_frame for gate in gates])
    recurrence = np.concatenate([gate.from_states[order[0]] for gate in gates])
    bias = np.concatenate([*(gate.bias for gate in gates), *(gate.gated_bias for gate in gates)])
    attributes["hidden_size"] = recurrence.shape[1]
    return Cell(kind, weight[None], recurrence[None], bias[None], attributes, order)


def _candidates(sigmoids: list[_Gate], tanhs: list[_Gate], state_count: int) -> Iterator[Cell]:
    if state_count == 2:
        for gates, candidate, order in product(permutations(sigmoids, 3), tanhs, permutations(range(2))):
            yield _cell("LSTM", [*gates, candidate], order)
        return
    for (update, reset), candidate, reset_last in product(permutations(sigmoids, 2), tanhs, (1, 0)):
        for keeping in (update, update.negated()):  # The update gate may weigh the old state or the new.
            yield _cell("GRU", [keeping, reset, candidate], (0,), linear_before_reset=reset_last)
    for candidate in tanhs:
        yield _cell("RNN", [candidate], (0,))


def _agrees(cell: Cell, trial: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    add = Builder()
    frame, *states = (add.input(array[None]) for array in trial)
    operands = [frame, cell.weight, cell.recurrence, cell.bias, "", *(states[index] for index in cell.order)]
    _, *finals = add.several(1 + len(states), cell.kind, *operands, **cell.attributes)
    results = open_session(add.model(*finals).SerializeToString(), optimise=False, threads=1).run(None, add.feed)
    return all(
        result[0].shape == expected[index].shape and np.allclose(result[0], expected[index], TOLERANCE, TOLERANCE)
        for result, index in zip(results, cell.order, strict=True)
    )
