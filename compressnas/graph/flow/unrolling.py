"""Write a short Loop or Scan of fixed length out step by step. Its steps share their weights."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.flow import inlining
from compressnas.graph.nodes import attribute, constant, insert, operand, operator, with_axis
from compressnas.graph.proofs import from_constants, proven

MAX_NODES = 600  # Of all steps together. Every later stage takes time in proportion.
LEAST_OPSET = 9  # Scan had a batch axis before it.

type Step = list[ir.Value]  # The carried values after a step, then those that it adds to the stacks.


class _Stays(Exception):
    """The loop cannot be unrolled, and the message says why."""


def unroll_loops(model: ir.Model) -> bool:
    """In place. Returns whether there was such a loop."""
    loops = [node for node in model.graph if operator(node) in ("Loop", "Scan")]
    for loop in loops:
        try:
            if loop.graph is not None:
                _unroll(model, loop)
        except _Stays as reason:
            inlining.keep(loop, str(reason))
        nodes.remove_unused(model.graph)
        inlining.fix_names(model)
    return any(loop.graph is None for loop in loops)


def _unroll(model: ir.Model, loop: ir.Node) -> None:
    body = attribute(loop, "body")
    if not inlining.has_layers(body):
        raise _Stays("it holds no layers")
    if any(map(nodes.subgraphs, body)) or nodes.opset(model.graph) < LEAST_OPSET:
        raise _Stays(f"it is no plain recurrent cell, and it holds subgraphs or its opset is below {LEAST_OPSET}")
    (_unroll_loop if loop.op_type == "Loop" else _unroll_scan)(model, loop, body)
    nodes.note_rewrite(loop, "loop", "steps")


def _fixed(array: np.ndarray | None) -> int:
    if array is None:
        raise _Stays("it is no plain recurrent cell, and its number of steps is not fixed")
    return int(array.item())


def _check_length(steps: int, body: ir.Graph) -> None:
    if not 0 < steps * len(body) <= MAX_NODES:
        raise _Stays(f"it is no plain recurrent cell, and its steps would take over {MAX_NODES} nodes, or none")


def _step(loop: ir.Node, body: ir.Graph, weights: dict[ir.Value, ir.Value], inputs: Sequence[ir.Value]) -> Step:
    return inlining.splice(loop, body, weights | dict(zip(body.inputs, inputs, strict=True)))


def _stacked(loop: ir.Node, values: Sequence[ir.Value], axis: int) -> ir.Value:
    return insert(loop, "Concat", [with_axis(loop, "Unsqueeze", value, axis) for value in values], axis=axis)


def _unroll_loop(model: ir.Model, loop: ir.Node, body: ir.Graph) -> None:
    for value in nodes.reads(loop):  # Any of them may be its bound.
        array = proven(model, value, {}) if value.producer() and not value.is_graph_output() else None
        if isinstance(array, np.ndarray) and array.dtype.kind in "biu":
            value.replace_all_uses_with(nodes.add_constant(model.graph, array, value.name))
    limit, condition = operand(loop, 0), operand(loop, 1)
    most = np.inf if limit is None else _fixed(constant(limit))
    going = condition is None or _fixed(constant(condition))
    weights = inlining.hoisted(model.graph, body)
    carried = list(loop.inputs[2:])
    steps: list[Step] = []
    while going and len(steps) < most:
        _check_length(len(steps) + 1, body)
        number, true = (
            nodes.add_constant(model.graph, np.full(nodes.dims(inner) and [1], start), inner.name)
            for inner, start in zip(body.inputs, (len(steps), True), strict=False)
        )
        goes_on, *step = _step(loop, body, weights, [number, true, *carried])
        steps.append(step)
        carried = step[: len(carried)]
        inlining.fix_names(model)
        going = _fixed(from_constants(model, goes_on))
        if not going and condition is None:
            raise _Stays("runtimes disagree on whether its body's condition ends it")
    _check_length(len(steps), body)
    stacks = list(zip(*steps, strict=True))[len(carried) :]
    inlining.replace_outputs(loop, [*carried, *(_stacked(loop, values, 0) for values in stacks)])


def _unroll_scan(model: ir.Model, scan: ir.Node, body: ir.Graph) -> None:
    count = len(scan.inputs) - attribute(scan, "num_scan_inputs")
    carried, sequences = list(scan.inputs[:count]), scan.inputs[count:]

    def layout(side: str, length: int) -> list[tuple[int, int]]:
        """For each sequence, its time axis and whether it runs backwards."""
        lists = (attribute(scan, f"scan_{side}_{name}", [0] * length) for name in ("axes", "directions"))
        return list(zip(*lists, strict=True))

    reading = layout("input", len(sequences))
    size = insert(scan, "Gather", [insert(scan, "Shape", [sequences[0]]), np.array(reading[0][0])])
    length = _fixed(proven(model, size, {}))
    _check_length(length, body)
    weights = inlining.hoisted(model.graph, body)
    steps: list[Step] = []
    for number in range(length):
        frames = [
            insert(scan, "Gather", [sequence, np.array(length - 1 - number if backwards else number)], axis=axis)
            for sequence, (axis, backwards) in zip(sequences, reading, strict=True)
        ]
        steps.append(_step(scan, body, weights, [*carried, *frames]))
        carried = steps[-1][:count]
    stacks = list(zip(*steps, strict=True))[count:]
    written = [
        _stacked(scan, values[::-1] if backwards else values, axis)
        for values, (axis, backwards) in zip(stacks, layout("output", len(stacks)), strict=True)
    ]
    inlining.replace_outputs(scan, [*carried, *written])
