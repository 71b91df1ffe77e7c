"""Resolution: the learned layers run on a smaller image or fewer steps. The outputs keep their shapes and meanings."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from compressnas.errors import is_out_of_memory
from compressnas.graph import nodes
from compressnas.graph.runtime import RUNTIME_ERRORS, Trace, fragment, open_session, trace
from compressnas.graph.structure import learned_outputs
from compressnas.latency.layers import layers_of
from compressnas.levers.base import Choice, Damage, Findings, Hardware, Lever, Original
from compressnas.levers.effects import Rescale
from compressnas.levers.resizers.images import POOLS, DecoderResizer, MapResizer, Resizer
from compressnas.levers.resizers.map_units import convert, find_units
from compressnas.levers.resizers.offsets import OffsetResizer
from compressnas.levers.resizers.steps import TimeResizer, long_axes
from compressnas.levers.running import divergences
from compressnas.quality.kinds.boxes import Boxes
from compressnas.recovery.student import Student
from compressnas.training.augment import View, image_input
from compressnas.training.teacher import Teacher

FINEST_STEP = 1 / 24  # Between two levels, as a share of the full size. The last level is half of that.


def _windows_fit(model: ir.Model, seen: Trace) -> bool:
    """ONNX Runtime pools over a window larger than its padded map, and other runtimes refuse to."""
    for node in model.graph:
        if node.op_type in POOLS and not nodes.attribute(node, "auto_pad", "").startswith("SAME"):
            window = nodes.attribute(node, "kernel_shape")
            padding = np.reshape(nodes.attribute(node, "pads", [0] * 2 * len(window)), (2, -1)).sum(0)
            if (padding + seen.shape(node.inputs[0])[2:] < window).any():
                return False
    return True


def _resizers(original: Original) -> Iterator[Resizer]:
    """The ways to try, until one works."""
    if image := image_input(original.interface, original.seen.shapes):
        decoding = DecoderResizer(original, *image)
        if decoding.applies:  # It may well run on a smaller image as it is, but with boxes in that image's pixels.
            yield decoding
            return
        for kind in original.kinds.values():
            if isinstance(kind, Boxes) and kind.layout.coding == "grid":
                yield OffsetResizer(original, *image, kind.layout)
        yield Resizer(original, *image)
        yield MapResizer(original, *image)
    for axis in long_axes(original):
        yield TimeResizer(original, original.interface.inputs[0].name, [axis])


class Resolution(Lever):
    """Levels are the image's shorter side, or the steps. A change this large is priced by running it, not by probes."""

    name = "resolution"
    variants = 4
    priced_by_running = True
    lasting_in_detectors = 0.5  # Its price is measured, where the other levers end up at twice theirs.

    def __init__(self, original: Original, hardware: Hardware) -> None:
        self._original = original
        self.choices = []
        if nodes.opset(original.model.graph) < 11:
            return
        self._outputs = learned_outputs(original.model, original.seen)
        for self._resizer in filter(lambda resizer: resizer.applies, _resizers(original)):
            self._levels = self._working_levels()
            if self._levels:
                name = original.interface.inputs[0].name
                self.choices = [Choice(name, (self._resizer.side, *self._levels), searched_alone=True)]
                return

    def _working_levels(self) -> dict[int, tuple[ir.Model, Trace]]:
        full, grain = self._resizer.side, self._resizer.grain
        levels = {}
        step = grain * math.ceil(FINEST_STEP * full / grain)
        for side in range((full - 1) // step * step, (full - 1) // 2, -step):
            model = nodes.copy(self._original.model)
            try:
                self._resizer.apply(model, side)
                seen = trace(model, self._original.feed)
                kept = all(seen.shapes.get(name) == self._original.seen.shapes[name] for name in self._outputs)
                if kept and _windows_fit(model, seen) and self._shapes_at_other_sizes(model) == self._expected_shapes:
                    levels[side] = model, seen
            except RUNTIME_ERRORS as error:  # The size is written into the model, or this one does not divide evenly.
                if is_out_of_memory(error):
                    raise
        return levels

    def _shapes_at_other_sizes(self, model: ir.Model) -> list[tuple[int, ...]]:
        if not self._original.resized_feeds or not self._resizer.dynamic_axes:
            return []
        session = open_session(fragment(model, list(model.graph), self._original.feed, self._outputs))
        return [array.shape for feed in self._original.resized_feeds for array in session.run(None, feed)]

    @cached_property
    def _expected_shapes(self) -> list[tuple[int, ...]]:
        return self._shapes_at_other_sizes(self._original.model)

    def effects(self) -> list[Rescale]:
        return [Rescale(0, [layers_of(model, seen) for model, seen in self._levels.values()])]

    def variant(self, number: int, spread: np.ndarray, random: np.random.Generator) -> np.ndarray:
        count = len(self.choices[0].levels)
        return np.array([number * (3 if count % 3 else 1) % count])

    def price_by_running(self, teacher: Teacher, view: View, seconds: float, findings: Findings) -> Damage:
        resizer = self._resizer
        if resizer.resized_maps:
            side = list(self._levels)[len(self._levels) // 2]
            units = find_units(self._levels[side][0], resizer.side / side, resizer.resized_maps, teacher)
            findings |= {f"resolution/{index}": found for index, found in enumerate(units)}
        models = [nodes.copy(self._original.model) for _ in self._levels]
        for model, side in zip(models, self._levels, strict=True):
            self._resize(model, side, findings)
        return [np.append(0, divergences(models, list(self._levels), teacher, view, seconds))]

    def _resize(self, model: ir.Model, side: int, findings: Findings | None) -> None:
        values = {value.name: value for node in model.graph for value in node.outputs}
        for index, name in enumerate(self._resizer.resized_maps):
            if findings is not None and name in values:
                convert(values[name], findings[f"resolution/{index}"], self._resizer.side / side)
        self._resizer.apply(model, side)

    def apply(self, student: Student, amounts: Sequence[int], findings: Findings | None) -> None:
        self._resize(student.model, amounts[0], findings)
        # The refit follows the original at the same size. Chasing its full-size features does more harm than good.
        self._resize(student.guide, amounts[0], findings)
        student.follows_guide = self._resizer.moves_rows
