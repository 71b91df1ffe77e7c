"""Depth: a residual branch stays or goes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.runtime import Trace
from compressnas.graph.structure import residual_branches
from compressnas.levers.base import Choice, Findings, Lever
from compressnas.recovery.probes import Probe, Watched
from compressnas.recovery.student import Student


class Depth(Lever):
    name = "depth"

    def __init__(self, model: ir.Model, seen: Trace) -> None:
        self.branches = residual_branches(model, seen)
        self.choices = [Choice(branch.join, (1, 0), frozenset([branch.join])) for branch in self.branches]
        by_name = nodes.by_name(model)
        convolved = [any(by_name[n].op_type in nodes.CONVOLUTIONS for n in branch.nodes) for branch in self.branches]
        self._channel_axes = [1 if own else -1 for own in convolved]

    def watched(self) -> list[Watched]:
        return [(branch.join, branch.term) for branch in self.branches]

    def damage(self, probe: Probe) -> list[np.ndarray]:
        curves = []
        for edge, axis in zip(self.watched(), self._channel_axes, strict=True):
            lost = 0.0
            if edge in probe.tensors:
                values, gradients = probe.rows(edge, axis)
                # The refit's intercepts make up for the branch's mean.
                lost = float(((values - values.mean((0, 1))) * gradients).sum((1, 2)).square().sum())
            curves.append(np.array([0, lost]))
        return curves

    def apply(self, student: Student, amounts: Sequence[int], findings: Findings | None) -> None:
        by_name = nodes.by_name(student.model)
        for branch, stays in zip(self.branches, amounts, strict=True):
            if not stays:
                join = by_name[branch.join]
                nodes.become(join, "Identity", [join.inputs[1 - branch.term]])
        nodes.remove_unused(student.model.graph)
