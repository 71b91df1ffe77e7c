"""Refit a recurrent layer's gates, from the student's input and the teacher's surviving state."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from compressnas.execution.network import Network, Values, to_tensor
from compressnas.graph.nodes import attribute, constant, operand, set_constant
from compressnas.recovery.least_squares import Regression, solve
from compressnas.recovery.student import Student

ROWS_PER_UNKNOWN = 100


def _weights(node: ir.Node, device: torch.device) -> list[Tensor]:
    """W and R as [direction, unknown, gate], then their biases as [direction, 1, gate]."""
    w, r = (to_tensor(constant(node.inputs[index]), device).mT for index in (1, 2))
    stored = constant(operand(node, 3))
    bias = w.new_zeros(len(w), 2 * w.shape[2]) if stored is None else to_tensor(stored, device)
    return [w, r, *bias[:, None].chunk(2, -1)]


def _previous_states(node: ir.Node, guide: Network, values: Values) -> Tensor:
    """The teacher's hidden state before each step, as [step, direction, sample, unit]."""
    index = guide.position[node.outputs[0].name]
    step = guide.steps[index]
    y = guide.advance(dict(values), index, index + 1)[step.outputs[0]]
    given = operand(step.node, 5)
    start = torch.zeros_like(y[0]) if given is None else to_tensor(values.get(given.name, constant(given)), y.device)
    start = start.expand_as(y[0])[None]
    earlier, later = torch.cat([start, y[:-1]]), torch.cat([y[1:], start])
    direction = attribute(node, "direction", "forward")
    return (
        torch.stack([earlier[:, 0], later[:, 1]], 1)
        if y.shape[1] == 2
        else later
        if direction == "reverse"
        else earlier
    )


def refit_recurrent(
    node: ir.Node, student: Student, guide: Network, batches: Sequence[tuple[Values, Values, bool]], row_bytes: float
) -> None:
    stored = [value for value in node.inputs[1:4] if value is not None]
    if any(constant(value) is None or len(value.uses()) > 1 for value in stored) or attribute(node, "layout"):
        return
    original = guide.steps[guide.position[node.outputs[0].name]].node
    w, r, w_bias, r_bias = _weights(node, guide.device)
    full_w, full_r, full_w_bias, full_r_bias = _weights(original, guide.device)
    gates = torch.as_tensor(student.kept.get(node.inputs[2].name, {}).get(1, range(w.shape[2])))
    units = torch.as_tensor(student.kept.get(node.inputs[2].name, {}).get(2, range(r.shape[1])))
    unknowns = w.shape[1] + r.shape[1]
    limit = min(ROWS_PER_UNKNOWN * unknowns, row_bytes / 8 / len(w) / (unknowns + 2 * len(gates)))
    parts, used = [], {False: 0, True: 0}
    for ours, theirs, is_held in batches:
        if used[is_held] > limit * (0.2 if is_held else 0.8):
            continue
        x, full_x = (values[n.inputs[0].name].flatten(0, 1) for values, n in ((ours, node), (theirs, original)))
        if len(x) != len(full_x):
            return
        h = _previous_states(node, guide, theirs).transpose(0, 1).flatten(1, 2)
        from_input, from_state = full_x @ full_w[..., gates], h @ full_r[..., gates]
        parts.append(
            (
                x.expand(len(w), -1, -1),
                h[..., units],
                from_input + full_w_bias[..., gates],
                from_state + full_r_bias[..., gates],
            )
        )
        used[is_held] += len(x)
    if not (held_out := used[True]):
        return
    x, h, from_input, from_state = (torch.cat(column, 1) for column in zip(*parts, strict=True))
    del parts
    has_bias = len(stored) == 3
    if node.op_type == "GRU":  # Its reset gate comes between the two halves, so each is fitted alone.
        w, w_bias = solve(Regression(x, from_input, held_out, has_bias), w, w_bias)
        r, r_bias = solve(Regression(h, from_state, held_out, has_bias), r, r_bias)
    else:
        problem = Regression(torch.cat([x, h], 2), from_input + from_state - r_bias, held_out, has_bias)
        both, w_bias = solve(problem, torch.cat([w, r], 1), w_bias)
        w, r = both.split([w.shape[1], r.shape[1]], 1)
    for value, fitted in zip(stored, (w.mT, r.mT, torch.cat([w_bias, r_bias], 2)[:, 0]), strict=False):
        set_constant(value, fitted.cpu().numpy())
