"""Edits that run a model's learned layers on fewer steps of one axis: time, or the length of a line of text."""

from functools import partial

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.runtime import fragment, open_session
from compressnas.levers.base import Original
from compressnas.levers.resizers.images import Resizer, become, division_offset, interpose, resize_operands, values_of

MIN_STEPS = 16


def long_axes(original: Original) -> list[int]:
    """The axes of a model's only input that may be time, the likeliest first."""
    spec, *others = original.interface.inputs
    shape = original.seen.shapes[spec.name]
    if others or spec.dtype.kind != "f" or not 2 <= len(shape) <= 4:
        return []
    axes = [axis for axis, size in enumerate(shape) if axis != spec.batch_axis and size >= MIN_STEPS]
    return sorted(axes, key=lambda axis: (spec.dims[axis] is not None, -shape[axis]))


class TimeResizer(Resizer):
    """Repeats some frames of the last layers' outputs, if they have frames, so that a CTC text stays as it is."""

    grain = 1

    def _is_map(self, value: ir.Value) -> bool:
        return value.name in self._seen.floats

    def _rescale_reshape(self, node: ir.Node, side: int) -> None:
        """A stored length cannot be told from a number of channels, so such a model keeps its steps."""

    def _frames(self, name: str, axis: int, source: ir.Value, node: ir.Node) -> ir.Value | np.ndarray:
        """How many the original gives."""
        if not self.dynamic_axes:
            return np.array(self._seen.shapes[name][axis])
        model, feeds = self._original.model, [self._original.feed, *self._original.resized_feeds]
        session = open_session(fragment(model, list(model.graph), feeds[0], [name]))
        steps = np.array([feed[self._image].shape[self._axes[0]] for feed in feeds])
        frames = np.array([session.run(None, feed)[0].shape[axis] for feed in feeds])
        stride = max(round(np.ptp(steps) / max(np.ptp(frames), 1)), 1)
        add = partial(nodes.insert, node)
        length = add("Gather", [add("Shape", [source]), np.array(self._axes[0])])
        return add("Div", [add("Add", [length, np.array(division_offset(steps, frames, stride))]), np.array(stride)])

    def _resize_back(self, model: ir.Model, source: ir.Value) -> None:
        values, inner_readers = values_of(model), self._inner_readers(model)
        names = [name for name in self._maps if name in values]
        for name, shape in self._inner_shapes(model, names).items():
            shrunk = np.not_equal(shape, self._seen.shapes[name])
            if shrunk.sum() == 1:
                node = interpose(values[name], inner_readers)
                frames = self._frames(name, int(shrunk.argmax()), source, node)
                sizes = nodes.insert(node, "Where", [shrunk, frames, nodes.insert(node, "Shape", node.inputs)])
                become(node, "Resize", resize_operands(model.graph, sizes=sizes), mode="nearest")
