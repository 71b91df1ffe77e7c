"""A smaller image for a detector whose caller adds the grid to its rows, as YOLOX's does.

An offset can point anywhere. So the smaller maps lie in the top left corners of the usual ones, and each of their cells
gets the offset that leads from there to its box in the full image.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.runtime import evaluate
from compressnas.levers.base import Original
from compressnas.levers.resizers.images import DecoderResizer, become, interpose, values_of
from compressnas.quality.kinds.box_layouts import Layout

FIRST_MARK = 2  # Above what a sigmoid gives.


class OffsetResizer(DecoderResizer):
    """For rows of an offset from the cell and a logarithmic size, both in strides."""

    def __init__(self, original: Original, image: str, axes: Sequence[int], layout: Layout) -> None:
        super().__init__(original, image, axes)
        self._layout = layout

    @cached_property
    def _coordinates(self) -> list[list[tuple[str, int]]]:
        """For x, y, width and height, the maps' channels that reach that column unchanged. Empty if others do."""
        channels = [(name, channel) for name in self._maps for channel in range(self._seen.shapes[name][1])]
        marked = {
            name: np.empty(self._seen.shapes[name], self._original.feed[self._image].dtype) for name in self._maps
        }
        for mark, (name, channel) in enumerate(channels, FIRST_MARK):
            marked[name][:, channel] = mark
        columns = self._layout.coordinates
        table = columns.read(evaluate(self._original.model, self._tail, self._original.feed | marked, [columns.output]))
        if not np.isin(table - FIRST_MARK, np.arange(len(channels))).all():
            return []
        return [[channels[int(mark) - FIRST_MARK] for mark in np.unique(column)] for column in table.T]

    @property
    def applies(self) -> bool:
        return not self.dynamic_axes and bool(self._decoder.maps) and bool(self._coordinates)

    def _restore(self, model: ir.Model, side: int, ratio: np.ndarray) -> None:
        self._pad_maps(model, self._source(model))
        values, inner_readers = values_of(model), self._inner_readers(model)
        for name in dict.fromkeys(name for column in self._coordinates for name, _ in column):
            _, count, height, width = self._seen.shapes[name]
            gains, shifts = np.ones((count, 1, 1), ratio.dtype), np.zeros((count, height, width), ratio.dtype)
            rows, columns = np.indices((height, width))
            by_field = [(ratio, (ratio - 1) * columns), (ratio, (ratio - 1) * rows), *[(1, np.log(ratio))] * 2]
            for column, (gain, shift) in zip(self._coordinates, by_field, strict=True):
                channels = [channel for holder, channel in column if holder == name]
                gains[channels], shifts[channels] = gain, shift
            node = interpose(values[name], inner_readers)
            node.replace_input_with(0, nodes.insert(node, "Mul", [node.inputs[0], gains]))
            become(node, "Add", [shifts])
