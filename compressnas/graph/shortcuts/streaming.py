"""Turn an LSTM cell that is written out between a model's states into the operator.

A streaming model runs one small step a call, so the cell's fifteen nodes cost as much as its products. A GRU cell
stays written out: its products have an int8 form, and the operator has none.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import permutations

import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.cells import SMOOTH, Cell, Step, recognise
from compressnas.graph.interface import CARRYING
from compressnas.graph.nodes import attribute, constant, insert, operator, with_axis
from compressnas.graph.runtime import RUNTIME_ERRORS, Feed, Trace, trace


def replace_cells(model: ir.Model, feed: Feed, states: Collection[str]) -> None:
    """In place. A stack's cells go from the first to the last, so that each one's frame is no part of a cell."""
    graph = model.graph
    products = (node for node in graph if operator(node) == "Mul")
    ends = [node.outputs[0] for node in products if any(operator(v.producer()) == "Tanh" for v in node.inputs)]
    if not states or not ends:
        return
    seen = trace(model, feed)
    entering = _unpacked((value for value in graph.inputs if value.name in states), seen)
    for last in ends:
        if last.producer().graph is None or (step := _step(last, entering, seen)) is None:
            continue
        widths = seen.shape(step.frame)[1], seen.shape(last)[1]
        for paired in (replace(step, next_states=list(order)) for order in permutations(step.next_states)):
            with suppress(*RUNTIME_ERRORS):
                if cell := recognise(model, paired, *widths):
                    _write_operator(paired, cell)
                    seen = trace(model, feed)
                    break


def _unpacked(states: Iterable[ir.Value], seen: Trace) -> set[ir.Value]:
    """The states and the parts that are taken from them, where those are [batch, width]."""
    found = list(states)
    for value in found:
        users = (node for node in value.consumers() if operator(node) in CARRYING and operator(node) != "Concat")
        found += [output for node in users if node.inputs[0] is value for output in node.outputs]
    return {value for value in found if len(seen.shape(value)) == 2}


def _step(last: ir.Value, entering: set[ir.Value], seen: Trace) -> Step | None:
    """The nodes from two states and one frame to `last` and one more state, if nothing else reads from them."""
    from_states = set(entering)
    for node in last.graph:
        if operator(node) in SMOOTH and not from_states.isdisjoint(node.inputs):
            from_states.update(node.outputs)
    members: set[ir.Node] = set()
    states, frames = set(), set()
    pending = [(last, False)]
    while pending:
        value, weighed = pending.pop()
        node = value.producer()
        if value in entering:
            states.add(value)
        elif weighed and value not in from_states:
            frames.add(value)
        elif operator(node) not in SMOOTH:
            return None
        elif node not in members:
            members.add(node)
            weighed |= nodes.weight(node) is not None
            pending += [(source, weighed) for source in nodes.reads(node) if constant(source) is None]
    if any(len(weight.uses()) > 1 for weight in filter(None, map(nodes.weight, members))):
        return None  # It is one of several steps, which must keep sharing their weights.
    ordered = [node for node in last.graph if node in members]
    outputs = [value for node in ordered for value in node.outputs]
    shown = [value for value in outputs if value.is_graph_output() or not members.issuperset(value.consumers())]
    if len(frames) != 1 or len(states) != 2 or len(shown) != 2:
        return None
    (frame,) = frames
    if {seen.shape(value) for value in states} != {seen.shape(last)} or seen.shape(frame)[:-1] != seen.shape(last)[:1]:
        return None
    return Step(ordered, frame, sorted(states, key=lambda value: value.name), shown, {})


def _is_first_axis(node: ir.Node | None, op_type: str) -> bool:
    return operator(node) == op_type and nodes.listed_axes(node) == [0]


def _with_first_axis(before: ir.Node, value: ir.Value) -> ir.Value:
    """A node fewer where the value has just lost that axis."""
    node = value.producer()
    if _is_first_axis(node, "Squeeze"):
        return node.inputs[0]
    index = constant(node.inputs[1]) if operator(node) == "Gather" and not attribute(node, "axis") else None
    if index is not None and index.ndim == 0:
        return insert(before, "Gather", [node.inputs[0], index[None]])
    return with_axis(before, "Unsqueeze", value, 0)


def _write_operator(step: Step, cell: Cell) -> None:
    last = step.nodes[-1]
    graph = last.graph
    frame, *states = (_with_first_axis(last, v) for v in (step.frame, *(step.states[index] for index in cell.order)))
    operands = [frame, cell.weight, cell.recurrence, cell.bias, None, *states]
    layer = insert(last, "LSTM", operands, **cell.attributes).producer()
    layer.resize_outputs(3)
    for index, final in zip(cell.order, layer.outputs[1:], strict=True):
        final.name = nodes.fresh_name(graph, f"{layer.name}.state")
        for user in step.next_states[index].consumers():
            if _is_first_axis(user, "Unsqueeze"):
                nodes.supersede(user.outputs[0], final)
        nodes.supersede(step.next_states[index], with_axis(last, "Squeeze", final, 0))
    nodes.note_rewrite(last, "cell", "LSTM")
    graph.sort()
    nodes.remove_unused(graph)
