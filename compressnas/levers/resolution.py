"""Resolution: a Resize after the input, where the outputs keep their shapes."""

import time
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch

from compressnas.errors import is_out_of_memory
from compressnas.graph import nodes
from compressnas.graph.runtime import RUNTIME_ERRORS, Trace, trace
from compressnas.latency.layers import layers_of
from compressnas.levers.base import Choice, Damage, Findings, Hardware, Lever, Original
from compressnas.levers.effects import Rescale
from compressnas.quality.heads import SCALES
from compressnas.recovery.student import Student
from compressnas.training.augment import image_input
from compressnas.training.teacher import Teacher

SHARES = (13 / 14, 12 / 14, 11 / 14, 10 / 14, 9 / 14, 8 / 14, 7 / 14)
NODE = "input.resize"
MIN_SAMPLES, MAX_SAMPLES = 16, 512
UNUSABLE = 1e9


class Resolution(Lever):
    """Levels are the image's shorter side. A change this large is priced by running it, not by probes."""

    name = "resolution"
    variants = 4
    priced_by_running = True

    def __init__(self, original: Original, hardware: Hardware) -> None:
        model, seen, interface, feed = original.model, original.seen, original.interface, original.feed
        self.choices = []
        self._resized: list[tuple[ir.Model, Trace]] = []  # For each level after the first.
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
                self._resized.append((variant, shapes))
        self.choices = [Choice(self._input, (side, *sides), searched_alone=True)] if sides else []

    def effects(self) -> list[Rescale]:
        return [Rescale(0, [layers_of(model, seen) for model, seen in self._resized])]

    def variant(self, number: int, spread: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return np.array([number * 3 % len(self.choices[0].levels)])

    @torch.no_grad()
    def price_by_running(self, teacher: Teacher, seconds: float) -> Damage:
        networks = [teacher.executor(model) for model, _ in self._resized]
        total = np.zeros((len(networks), len(teacher.heads), len(SCALES)))
        start, count = time.monotonic(), 0
        for batch in teacher.batches(teacher.samples.fit[:MAX_SAMPLES]):
            original = teacher.network.run(batch.feed)
            for level, network in enumerate(networks):
                try:
                    total[level] += teacher.by_scale(network.run(batch.feed), original).numpy() * len(batch.indices)
                except RuntimeError as error:
                    if is_out_of_memory(error):
                        raise
                    total[level] = UNUSABLE  # It does not run at the size of some sample.
            count += len(batch.indices)
            if count >= MIN_SAMPLES and time.monotonic() - start > seconds:
                break
        return [np.append(0, total.min(axis=2).sum(axis=1) / count)]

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
