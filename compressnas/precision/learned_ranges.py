"""A float model that rounds its activations as its int8 form will, so that training can make up for the rounding.

Gradients pass straight through the rounding, and each value's range is trained too (Esser et al., 2020). The weights
stay in float: they are rounded afterwards so that their errors cancel, which beats training through plain rounding.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from compressnas.execution.network import Hook, Network, Values
from compressnas.graph.nodes import operator
from compressnas.precision.calibration import Calibration
from compressnas.precision.equalising import links
from compressnas.precision.static import signed_grids, unsigned_grids
from compressnas.training.teacher import Teacher

LEAST_SPAN, MOST_SPAN = 0.25, 2.0  # Of the calibrated range.


class _Round(torch.autograd.Function):
    """Rounds to whole steps between two bounds, in fewer passes over the tensor than autograd would take."""

    @staticmethod
    def forward(context: Any, x: Tensor, step: Tensor, low: int, high: int) -> Tensor:
        exact = x / step
        clipped = exact.clamp(low, high)
        inside = clipped == exact
        whole = clipped.round_()
        context.save_for_backward(inside, whole - exact.mul_(inside))
        context.step_shape = step.shape
        return whole.mul_(step)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inside, by_step = context.saved_tensors
        return gradient * inside, (gradient * by_step).sum_to_size(context.step_shape), None, None


class RoundingNetwork(Network):
    """A student as the teacher would run it, but with int8's rounding. `spans` are factors on the ranges."""

    def __init__(
        self, model: ir.Model, teacher: Teacher, floats: Collection[str], calibration: Calibration, symmetric: bool
    ) -> None:
        super().__init__(model, teacher.network.output_names, teacher.relaxed_batch, repeatable_noise=True)
        self._calibration = calibration
        grids = (signed_grids if symmetric else unsigned_grids)(model, floats, calibration.ranges)
        made = [value for value in grids if value.name in self.position and len(value.producer().outputs) == 1]
        self._grids = {value.name: grids[value] for value in made}
        found = calibration.gains
        gains = {value.name: found[link.name] for link in links(model) if link.name in found for value in link.values}
        for index, name in enumerate(self._grids):  # A channel that is evened out has a step of its own.
            self.register_buffer(f"gains_{index}", torch.as_tensor(gains.get(name, 1.0)).float(), persistent=False)
        # Beyond its bounds, a Clip would no longer be done by the rounding, and would cost time.
        ceilings = [1.0 if operator(value.producer()) == "Clip" else MOST_SPAN for value in made]
        self.register_buffer("ceilings", torch.tensor(ceilings), persistent=False)
        self.spans = nn.Parameter(torch.ones(len(made)))
        self._rounded_nodes = [value.producer().name for value in made]
        self.to(teacher.device)

    def _spans(self) -> Tensor:
        """Clamped, with a gradient that can still lead back inside."""
        clamped = self.spans.clamp(min=LEAST_SPAN).minimum(self.get_buffer("ceilings"))
        return self.spans + (clamped - self.spans).detach()

    @staticmethod
    def _rounded(steps: Tensor, bounds: tuple[int, int], function: Callable[..., Tensor], arguments: list) -> Tensor:
        x = function(*arguments).float()
        return _Round.apply(x, steps.view(-1, *[1] * (x.ndim - 2)) if steps.ndim else steps, *bounds)

    def advance(
        self,
        values: Values,
        start: int = 0,
        stop: int | None = None,
        keep: Collection[str] = (),
        hooks: Mapping[str, Hook] | None = None,
    ) -> Values:
        rounded = zip(self._rounded_nodes, self._grids.values(), self._spans(), strict=True)
        rounding = {
            node: partial(self._rounded, grid.step * span / self.get_buffer(f"gains_{index}"), grid.bounds)
            for index, (node, grid, span) in enumerate(rounded)
        }
        return super().advance(values, start, stop, keep, {**rounding, **(hooks or {})})

    def calibration(self) -> Calibration:
        """The one that it was made with, holding the ranges as they are now."""
        ranges = dict(self._calibration.ranges)
        for name, span in zip(self._grids, self._spans().tolist(), strict=True):
            ranges[name] = span * ranges[name][0], span * ranges[name][1]
        return replace(self._calibration, ranges=ranges)
