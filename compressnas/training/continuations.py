"""Views for a model that predicts the next token: a sample's beginning, continued by the model's own draws.

A student soon learns a few thousand texts by heart, and the original can write as many new ones as there are steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from compressnas.graph.nodes import RECURRENT, constant
from compressnas.training.sequences import MIN_STEPS, uniforms
from compressnas.training.teacher import SHAPE_ERRORS, Teacher

CHECKED_SAMPLES = 8
LEAST_FORESIGHT = 1.5  # Right guesses of the next token, over those of always naming the commonest.
_FIRST_STATE = 5  # Among a recurrent node's inputs.


def _with_state(states: dict[str, list[Tensor]], node: str, function: Callable[..., Any], arguments: list) -> Any:
    """Run a recurrent layer from where its last call left it."""
    if node in states:
        arguments = [*arguments, *[None] * _FIRST_STATE][:_FIRST_STATE] + states[node]
    results = function(*arguments, recall=lambda state: state)  # The fused kernel lays its weights out at each call.
    states[node] = list(results[1:])
    return results


class Continuations:
    """Writes token sequences with a recurrent teacher, one step at a time."""

    def __init__(self, teacher: Teacher) -> None:
        (self._input,) = teacher.samples.interface.inputs
        (self._head,) = teacher.heads
        self._network = teacher.network
        self._layers = [step.node.name for step in teacher.network.steps if step.node.op_type in RECURRENT]

    @classmethod
    @torch.no_grad()
    def of(cls, teacher: Teacher) -> Self | None:
        """None unless the model's scores foretell its next input, and it gives the same scores step by step."""
        spec, *others = teacher.samples.interface.inputs
        shape = teacher.seen.shapes[spec.name]
        if others or spec.dtype.kind != "i" or len(shape) != 2 or spec.batch_axis is None or not teacher.batches_freely:
            return None
        if len(teacher.heads) > 1 or teacher.heads[0].class_axis is None:
            return None
        found = cls(teacher)
        tokens = teacher.network.start(next(teacher.batches(teacher.samples.fit, CHECKED_SAMPLES)).feed)[spec.name]
        try:
            return found if found._layers and found._foretells(tokens.movedim(spec.batch_axis, 0)) else None
        except SHAPE_ERRORS:  # The length is written into the graph.
            return None

    def _scores(self, tokens: Tensor, states: dict[str, list[Tensor]]) -> Tensor:
        """[sample, step, class], for tokens as [sample, step]."""
        batch_axis, class_axis = self._input.batch_axis or 0, self._head.class_axis or 0
        hooks = {node: partial(_with_state, states, node) for node in self._layers}
        values = self._network.advance({self._input.name: tokens.movedim(0, batch_axis)}, hooks=hooks)
        return values[self._head.value].float().movedim(class_axis, -1).movedim(batch_axis, 0)

    def _foretells(self, tokens: Tensor) -> bool:
        whole = self._scores(tokens, {})
        if whole.shape[:-1] != tokens.shape or tokens.shape[1] < MIN_STEPS or tokens.min() < 0:
            return False
        right = (whole.argmax(-1)[:, :-1] == tokens[:, 1:]).sum()
        states: dict[str, list[Tensor]] = {}
        stepwise = torch.cat([self._scores(column, states) for column in tokens.split(1, 1)], 1)
        tables = [constant(step.node.inputs[0]) for step in self._network.steps if step.node.op_type == "Gather"]
        vocabulary = min((len(table) for table in tables if np.ndim(table) == 2), default=0)
        foretells = right > LEAST_FORESIGHT * tokens[:, 1:].flatten().bincount().max()
        return bool(foretells) and whole.shape[-1] <= vocabulary and stepwise.allclose(whole, atol=1e-2)

    def __call__(self, inputs: Tensor, noise: Tensor) -> Tensor:
        """Each sample has a row of uniform numbers."""
        tokens = inputs.movedim(self._input.batch_axis or 0, 0).clone()
        steps = tokens.shape[1]
        kept, draws = steps * noise[:, 0].square(), uniforms(noise[:, 1], steps)
        states: dict[str, list[Tensor]] = {}
        for step in range(1, steps):
            odds = self._scores(tokens[:, step - 1 : step], states)[:, 0].softmax(-1)
            drawn = (odds.cumsum(-1)[:, :-1] < draws[:, step, None]).sum(-1)
            tokens[:, step] = torch.where(step < kept, tokens[:, step], drawn)
        return tokens.movedim(0, self._input.batch_axis or 0)
