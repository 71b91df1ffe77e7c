"""RNN, GRU and LSTM: torch's fused kernels where they apply, and a loop over time otherwise."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compressnas.execution.registry import operator, require

type Recall = Callable[[Tensor], Tensor]  # Sees the previous hidden state just before the layer reads it.

_ACTIVATIONS = {"Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "Relu": torch.relu}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_TORCH_GATE_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}


def _recurrent(
    kind: str,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    activations: Sequence[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    recall: Recall | None = None,
) -> tuple[Tensor, ...]:
    directions, stacked, size = r.shape
    activations = list(activations or _DEFAULTS[kind] * directions)
    require(peepholes is None and not input_forget and not layout and set(activations) <= set(_ACTIVATIONS))
    bias = r.new_zeros(directions, 2 * stacked) if bias is None else bias
    states = [
        x.new_zeros(directions, x.shape[1], size) if state is None else state.expand(-1, x.shape[1], -1)
        for state in ((h, c) if kind == "LSTM" else (h,))
    ]
    usual = activations == _DEFAULTS[kind] * directions and (kind != "GRU" or linear_before_reset)
    if usual and lengths is None and recall is None and direction != "reverse":
        return _fused(kind, x, w, r, bias, states)
    per_direction = len(_DEFAULTS[kind])
    runs = [
        _loop(
            partial(
                _cell, kind, [_ACTIVATIONS[name] for name in activations[d * per_direction :]], linear_before_reset
            ),
            x @ w[d].T + bias[d, :stacked],
            (r[d], bias[d, stacked:]),
            [state[d] for state in states],
            lengths,
            backwards=d == 1 or direction == "reverse",
            recall=recall or (lambda state: state),
        )
        for d in range(directions)
    ]
    sequences, *finals = zip(*runs, strict=True)
    return torch.stack(sequences, 1), *(torch.stack(final) for final in finals)


def _fused(kind: str, x: Tensor, w: Tensor, r: Tensor, bias: Tensor, states: list[Tensor]) -> tuple[Tensor, ...]:
    directions, stacked, size = r.shape
    weights = [
        torch.cat([part.split(size)[gate] for gate in _TORCH_GATE_ORDER[kind]])
        for d in range(directions)
        for part in (w[d], r[d], bias[d, :stacked], bias[d, stacked:])
    ]
    function: Any = {"RNN": torch.rnn_tanh, "GRU": torch.gru, "LSTM": torch.lstm}[kind]
    start = [state.contiguous() for state in states] if kind == "LSTM" else states[0].contiguous()
    y, *finals = function(x, start, weights, True, 1, 0.0, torch.is_grad_enabled(), directions == 2, False)
    return y.unflatten(2, (directions, size)).transpose(1, 2), *finals


def _cell(
    kind: str,
    activations: list[Any],
    linear_before_reset: int,
    x: Tensor,
    recurrence: Any,
    read: Tensor,
    states: list[Tensor],
) -> list[Tensor]:
    r, bias = recurrence
    recalled = torch.addmm(bias, read, r.T)
    if kind == "RNN":
        return [activations[0](x + recalled)]
    size = read.shape[1]
    gates = activations[0](x[:, :-size] + recalled[:, :-size]).split(size, 1)
    if kind == "LSTM":
        cell = gates[2] * states[1] + gates[0] * activations[1](x[:, -size:] + recalled[:, -size:])
        return [gates[1] * activations[2](cell), cell]
    update, reset = gates
    past = reset * recalled[:, -size:] if linear_before_reset else (reset * read) @ r[-size:].T + bias[-size:]
    return [torch.lerp(activations[1](x[:, -size:] + past).to(update.dtype), states[0].to(update.dtype), update)]


def _loop(
    cell: Any, x: Tensor, recurrence: Any, states: list[Tensor], lengths: Tensor | None, backwards: bool, recall: Recall
) -> list[Tensor]:
    outputs = []
    steps = list(enumerate(x.unbind()))
    for step, projected in reversed(steps) if backwards else steps:
        updated = cell(projected, recurrence, recall(states[0]), states)
        output = updated[0]
        if lengths is not None:
            live = (step < lengths)[:, None]
            updated = [torch.where(live, new, old) for new, old in zip(updated, states, strict=True)]
            output = output * live
        states = updated
        outputs.append(output)
    return [torch.stack(outputs[::-1] if backwards else outputs), *states]


for _kind in _DEFAULTS:
    operator(_kind)(partial(_recurrent, _kind))
