"""Depth: a residual branch stays or goes."""

from collections.abc import Sequence

import numpy as np

from compressnas.graph import nodes
from compressnas.graph.structure import residual_branches
from compressnas.levers.base import Choice, Damage, Findings, Hardware, Lever, Original
from compressnas.levers.effects import Drop
from compressnas.recovery.probes import Probe, Watched
from compressnas.recovery.student import Student


class Depth(Lever):
    """Each residual branch is a choice: it stays, or its sum becomes the other term."""

    name = "depth"
    lasting = 0.6  # A branch is priced whole, with the change of scale that the refit undoes.
    coarse = True

    def __init__(self, original: Original, hardware: Hardware) -> None:
        self.branches = residual_branches(original.model, original.seen)
        self.choices = [Choice(branch.join, (1, 0), frozenset([branch.join])) for branch in self.branches]
        by_name = nodes.by_name(original.model)
        convolved = [any(by_name[n].op_type in nodes.CONVOLUTIONS for n in branch.nodes) for branch in self.branches]
        self._channel_axes = [1 if is_convolved else -1 for is_convolved in convolved]

    def effects(self) -> list[Drop]:
        return [Drop(index, branch.nodes) for index, branch in enumerate(self.branches)]

    def watched(self) -> list[Watched]:
        return [(branch.join, branch.term) for branch in self.branches]

    def price(self, probe: Probe) -> Damage:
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
