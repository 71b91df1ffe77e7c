"""Turn a Loop or Scan over a plain RNN, GRU or LSTM cell into that operator, which is faster and can be narrowed."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.cells import Cell, Step, recognise
from compressnas.graph.linear import producing_layer
from compressnas.graph.nodes import attribute, constant, insert, operand, operator, with_axis
from compressnas.graph.runtime import RUNTIME_ERRORS, Feed, evaluate, trace

LEAST_OPSET = 10  # Slice takes a computed length from here on.
TOLERANCE = 1e-3  # Of the largest element, over the whole sequence.


class _NotPlain(Exception):
    """The loop does something besides running a cell along a sequence."""


def _require(condition: object) -> None:
    if not condition:
        raise _NotPlain


@dataclass(frozen=True)
class _Carried:
    """A carried value starts outside the loop, is read and updated in its body, and leaves after the last step."""

    initial: ir.Value
    before: ir.Value
    after: ir.Value
    final: ir.Value


@dataclass
class _Recurrence:
    """A recurrence is a Loop or a Scan, described in the terms that they share."""

    sequence: ir.Value
    time_axis: int
    frame: ir.Value
    states: list[_Carried]
    stacked: list[tuple[ir.Value, ir.Value, int]]  # A value of the body, its stack, and the stack's time axis.
    lengths: list[ir.Value] = field(default_factory=list)  # It ends at the least of these, or with the sequence.
    invariant: dict[ir.Value, ir.Value] = field(default_factory=dict)  # Carried unchanged -> the outer value.
    direction: str = "forward"


def replace_loops(model: ir.Model, feed: Feed) -> bool:
    """Replace each loop whose outputs the operator reproduces on `feed`, in place. Returns whether there was one."""
    loops = [node for node in model.graph if operator(node) in ("Loop", "Scan")]
    if not loops or nodes.opset(model.graph) < LEAST_OPSET:
        return False
    for loop in loops:
        with suppress(_NotPlain, *RUNTIME_ERRORS):
            if loop.graph is not None:
                _replace(model, loop, feed)
        nodes.remove_unused(model.graph)
    return any(loop.graph is None for loop in loops)


def _source(value: ir.Value, through: tuple[str, ...] = ("Identity",)) -> ir.Value:
    while operator(value.producer()) in through:
        value = value.producer().inputs[0]
    return value


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _equals(value: ir.Value | None, number: int) -> bool:
    return constant(value) is not None and constant(value).size == 1 and constant(value).item() == number


def _read_scan(scan: ir.Node) -> _Recurrence:
    body = attribute(scan, "body")
    _require(attribute(scan, "num_scan_inputs") == 1)
    count = len(scan.inputs) - 1
    stacks = len(scan.outputs) - count
    (backwards,) = attribute(scan, "scan_input_directions", [0])
    _require(set(attribute(scan, "scan_output_directions", [0] * stacks)) <= {backwards})
    axes = [axis % 3 for axis in attribute(scan, "scan_output_axes", [0] * stacks)]
    return _Recurrence(
        sequence=scan.inputs[-1],
        time_axis=attribute(scan, "scan_input_axes", [0])[0] % 3,
        frame=body.inputs[-1],
        states=list(map(_Carried, scan.inputs[:count], body.inputs, body.outputs, scan.outputs, strict=False)),
        stacked=list(zip(body.outputs[count:], scan.outputs[count:], axes, strict=True)),
        direction="reverse" if backwards else "forward",
    )


def _follows(value: ir.Value, counters: list[ir.Value]) -> bool:
    """Whether a value is one more than the number of the step."""
    node = _source(value).producer()
    return operator(node) == "Add" and any(
        _source(left) in counters and _equals(right, 1) for left, right in (node.inputs, node.inputs[::-1])
    )


def _bounds(condition: ir.Value, body: ir.Graph, counters: list[ir.Value]) -> list[ir.Value]:
    """The numbers of steps at which a body's condition turns false."""
    condition = _source(condition)
    if condition is body.inputs[1] or _equals(condition, True):
        return []
    node = condition.producer()
    if operator(node) == "And":
        return [bound for part in node.inputs for bound in _bounds(part, body, counters)]
    _require(operator(node) == "Less" and _follows(node.inputs[0], counters))
    return [node.inputs[1]]


def _read_loop(loop: ir.Node) -> _Recurrence:
    body = attribute(loop, "body")
    _require(operand(loop, 1) is None or _equals(loop.inputs[1], True))
    carried = list(map(_Carried, loop.inputs[2:], body.inputs[2:], body.outputs[1:], loop.outputs, strict=False))
    invariant = {c.before: c.initial for c in carried if _source(c.after) is c.before}
    counters = [body.inputs[0], *(c.before for c in carried if _equals(c.initial, 0) and _follows(c.after, [c.before]))]

    def outer(value: ir.Value) -> ir.Value:
        value = invariant.get(_source(value), _source(value))
        if value.graph is body:
            _require(constant(value) is not None)
            return nodes.add_constant(loop.graph, constant(value), value.name)
        return value

    gathers = [
        node
        for node in body
        if operator(node) == "Gather" and _source(node.inputs[1], ("Identity", "Cast")) in counters
    ]
    _require(len(gathers) == 1)
    bounds = _bounds(body.outputs[0], body, counters)
    _require(operand(loop, 1) is not None or not bounds)  # Without a first condition, the body's is ignored.
    lengths = [outer(length) for length in (loop.inputs[0], *bounds) if length is not None]
    _require(lengths)
    stacks = zip(body.outputs[1 + len(carried) :], loop.outputs[len(carried) :], strict=True)
    return _Recurrence(
        sequence=outer(gathers[0].inputs[0]),
        time_axis=attribute(gathers[0], "axis", 0) % 3,
        frame=gathers[0].outputs[0],
        states=[c for c in carried if c.before not in (*invariant, *counters)],
        stacked=[(inner, stack, 0) for inner, stack in stacks],
        lengths=lengths,
        invariant=invariant,
    )


def _step(loop: ir.Node, found: _Recurrence) -> Step:
    """The nodes between the frame and the next states, which may read nothing else but constants."""
    body = attribute(loop, "body")
    next_states = [state.after for state in found.states]
    needed = nodes.ancestors(next_states) - nodes.ancestors([found.frame])
    members = [node for node in body if node in needed]
    known = {found.frame, *(state.before for state in found.states), *(v for node in members for v in node.outputs)}
    constants = {}
    for value in (value for node in members for value in nodes.reads(node)):
        if value not in known and constant(value) is None:
            constants[value.name] = constant(found.invariant.get(value))
            _require(constants[value.name] is not None)
    return Step(members, found.frame, [state.before for state in found.states], next_states, constants)


def _replace(model: ir.Model, loop: ir.Node, feed: Feed) -> None:
    found = _read_loop(loop) if loop.op_type == "Loop" else _read_scan(loop)
    seen = trace(model, feed)
    _require(len(seen.shape(found.sequence)) == 3 and found.time_axis < 2 and len(found.states) in (1, 2))
    shapes = {seen.shape(state.initial) for state in found.states}
    shape = shapes.pop()
    _require(len(shape) == 2 and not shapes)
    cell = recognise(model, _step(loop, found), seen.shape(found.sequence)[2], shape[1])
    if cell is None:
        raise _NotPlain
    replacements = _write_operator(loop, found, cell)
    used = list(filter(_is_used, loop.outputs))
    _require(all(value in replacements for value in used))

    values = [*used, *(replacements[value] for value in used)]
    needed = nodes.ancestors(values)
    arrays = evaluate(model, [node for node in model.graph if node in needed], feed, [value.name for value in values])
    for value in used:
        old, new = arrays[value.name], arrays[replacements[value].name]
        _require(old.shape == new.shape and np.abs(old - new).max() <= TOLERANCE * np.abs(old).max())
    for value in used:
        nodes.supersede(value, replacements[value])
    nodes.note_rewrite(loop, "loop", cell.kind)


def _absorb_projection(sequence: ir.Value, time_axis: int, cell: Cell) -> tuple[ir.Value, int, Cell]:
    """A loop often has its input weights applied ahead of it. The operator does that itself."""
    source, axis = sequence, time_axis
    if operator(source.producer()) == "Transpose" and list(attribute(source.producer(), "perm", ())) == [1, 0, 2]:
        source, axis = source.producer().inputs[0], 1 - axis
    layer = producing_layer(source)
    if layer is None or layer.node.op_type != "MatMul" or layer.kernel.shape[1] > len(layer.kernel):
        return sequence, time_axis, cell
    bias = cell.bias.copy()
    bias[:, : cell.weight.shape[1]] += cell.weight @ layer.bias
    return layer.node.inputs[0], axis, replace(cell, weight=cell.weight @ layer.kernel, bias=bias)


def _frames(loop: ir.Node, sequence: ir.Value, time_axis: int, lengths: list[ir.Value]) -> ir.Value:
    """The frames that the loop reads, as [time, batch, width]."""
    if time_axis:
        sequence = insert(loop, "Transpose", [sequence], perm=[1, 0, 2])
    for length in lengths:
        end = insert(loop, "Reshape", [insert(loop, "Cast", [length], to=int(ir.DataType.INT64)), np.array([1])])
        sequence = insert(loop, "Slice", [sequence, np.array([0]), end, np.array([0])])
    return sequence


def _first_state(loop: ir.Node, initial: ir.Value, frames: ir.Value) -> ir.Value:
    state = with_axis(loop, "Unsqueeze", initial, 0)
    if constant(initial) is None:
        return state
    # A stored row serves any batch in the loop, but the operator does not broadcast.
    batch = insert(loop, "Gather", [insert(loop, "Shape", [frames]), np.array([1])])
    return insert(loop, "Expand", [state, insert(loop, "Concat", [np.array([1]), batch, np.array([1])], axis=0)])


def _write_operator(loop: ir.Node, found: _Recurrence, cell: Cell) -> dict[ir.Value, ir.Value]:
    """Add the operator in front of the loop. Returns what stands for each of the loop's outputs that it gives."""
    sequence, time_axis, cell = _absorb_projection(found.sequence, found.time_axis, cell)
    frames = _frames(loop, sequence, time_axis, found.lengths)
    states = [found.states[index] for index in cell.order]
    operands = [frames, cell.weight, cell.recurrence, cell.bias, None]
    operands += [_first_state(loop, state.initial, frames) for state in states]
    layer = insert(loop, cell.kind, operands, direction=found.direction, **cell.attributes).producer()
    layer.resize_outputs(1 + len(states))
    replacements = {}
    for state, final in zip(states, layer.outputs[1:], strict=True):
        final.name = nodes.fresh_name(loop.graph, f"{layer.name}.state")
        replacements[state.final] = with_axis(loop, "Squeeze", final, 0)
    for inner, stack, axis in found.stacked:
        if _source(inner) is _source(states[0].after) and axis < 2:
            hidden = with_axis(loop, "Squeeze", layer.outputs[0], 1)
            replacements[stack] = insert(loop, "Transpose", [hidden], perm=[1, 0, 2]) if axis else hidden
    return replacements
