"""Resolution: a Resize after the input, where the outputs keep their shapes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.interface import Interface
from compressnas.graph.runtime import RUNTIME_ERRORS, Feed, Trace, trace
from compressnas.levers.base import Choice, Findings, Lever
from compressnas.recovery.student import Student
from compressnas.training.augment import image_input

SHARES = (13 / 14, 12 / 14, 11 / 14, 10 / 14, 9 / 14, 8 / 14, 7 / 14)
NODE = "input.resize"


class Resolution(Lever):
    """Levels are the image's shorter side. A change this large is priced by running it, not by probes."""

    name = "resolution"

    def __init__(self, model: ir.Model, seen: Trace, interface: Interface, feed: Feed) -> None:
        self.choices = []
        self.variants: list[tuple[ir.Model, Trace]] = []  # For each level after the first.
        image = image_input(interface, seen.shapes)
        if image is None or nodes.opset(model.graph) < 11:
            return
        self._input, self._axes = image
        self._sides = np.array([seen.shapes[self._input][axis] for axis in self._axes])
        side = int(self._sides.min())
        self._grain = 16 if side >= 128 else 4
        sides = []
        for smaller in dict.fromkeys(round(side * share / self._grain) * self._grain for share in SHARES):
            variant = nodes.copy(model)
            if not 0 < smaller < side:
                continue
            self._resize(variant, smaller)
            try:
                shapes = trace(variant, feed)
            except RUNTIME_ERRORS:  # The size is written into the model, or this one does not divide evenly.
                continue
            if all(shapes.shapes.get(name) == seen.shapes.get(name) for name in interface.outputs):
                sides.append(smaller)
                self.variants.append((variant, shapes))
        self.choices = [Choice(self._input, (side, *sides))] if sides else []

    def _resize(self, model: ir.Model, side: int) -> None:
        source = next(value for value in model.graph.inputs if value.name == self._input)
        uses = [use for use in source.uses() if use.node.op_type != "Shape"]  # A decoder still wants the full size.
        sides = np.round(self._sides * side / self._sides.min() / self._grain) * self._grain
        scales = np.ones(4, np.float32)
        scales[list(self._axes)] = (sides + 0.01) / self._sides  # The size is rounded down.
        region = None if nodes.opset(model.graph) >= 13 else np.zeros(0, np.float32)
        smaller = nodes.insert(model.graph[0], "Resize", [source, region, scales], NODE, mode="linear")
        for node, index in uses:
            node.replace_input_with(index, smaller)

    def apply(self, student: Student, amounts: Sequence[int], findings: Findings | None) -> None:
        if amounts[0] != self.choices[0].levels[0]:
            self._resize(student.model, amounts[0])
            # The refit follows the original at the same size. Chasing its full-size features does more harm than good.
            self._resize(student.guide, amounts[0])
