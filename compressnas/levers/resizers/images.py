"""Edits that run a model's learned layers on a smaller image and give its outputs back their shapes and meanings."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from math import log2, prod

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.nodes import operator
from compressnas.graph.runtime import RUNTIME_ERRORS, evaluate, fragment, open_session
from compressnas.levers.base import Original
from compressnas.levers.resizers.decoder import Crop, Decoder, Role
from compressnas.precision.placement import learned_layers

NODE = "input.resize"
POOLS = ("AveragePool", "MaxPool")
NO_OBJECT = -20.0  # A raw score that comes out as zero.
# With these, maps of different sizes meet again, so the image must divide evenly at every stride.
_UPSAMPLING = ("Resize", "ConvTranspose", "DepthToSpace")
_REGRIDDING = (*_UPSAMPLING, "SpaceToDepth", "Slice", "Reshape")  # These may, which a run at one size cannot rule out.


def resize_operands(graph: ir.Graph, scales: np.ndarray | None = None, sizes: ir.Value | None = None) -> list:
    absent = None if nodes.opset(graph) >= 13 else np.zeros(0, np.float32)
    return [absent, scales] if sizes is None else [absent, absent, sizes]


def interpose(value: ir.Value, bypassing: Collection[str]) -> ir.Node:
    """An Identity that takes over a value's name and its readers, except for the named nodes."""
    graph = value.graph
    uses = [use for use in value.uses() if use.node.name not in bypassing]
    successor = ir.Value(name=value.name, type=value.type, shape=value.shape)
    name = nodes.fresh_name(graph, f"{value.name}.restore")
    value.name = nodes.fresh_name(graph, f"{value.name}.inner")
    value.shape = None
    node = ir.node("Identity", [value], outputs=[successor], name=name)
    graph.insert_after(value.producer(), node)
    for reader, index in uses:
        reader.replace_input_with(index, successor)
    for index, output in enumerate(list(graph.outputs)):
        if output is value:
            graph.outputs[index] = successor
    return node


def become(node: ir.Node, op_type: str, operands: Sequence, **attributes: str) -> None:
    """Give an interposed node its work."""
    stored = [nodes.add_constant(node.graph, x, node.name) if isinstance(x, np.ndarray) else x for x in operands]
    nodes.become(node, op_type, [node.inputs[0], *stored], **attributes)


def division_offset(sizes: np.ndarray, cells: np.ndarray, stride: int) -> int:
    """The number to add to a size, before it is divided by the stride, for the cells that a map was seen to have."""
    least = int((cells * stride - sizes).max())
    most = int((cells * stride - sizes).min()) + stride - 1
    # Where the sizes seen leave it open, only the usual roundings, up and down, are trusted.
    for offset in (stride - 1, 0, *([least] if least == most else [])):
        if least <= offset <= most:
            return offset
    raise ValueError("A map's size does not follow the image's by one stride.")


def values_of(model: ir.Model) -> dict[str, ir.Value]:
    return {value.name: value for node in model.graph for value in node.outputs}


class Resizer:
    """Puts a Resize before the learned layers. That is enough where the outputs' shapes do not follow the image's."""

    moves_rows = False

    def __init__(self, original: Original, image: str, axes: Sequence[int]) -> None:
        self._original = original
        self._seen = original.seen
        self._image = image
        self._axes = list(axes)
        self._sides = np.array([original.seen.shapes[image][axis] for axis in axes])
        self.side = int(self._sides.min())
        self.dynamic_axes = [axis for axis in axes if original.interface.inputs[0].dims[axis] is None]
        self._layers = learned_layers(original.model)
        trunk = nodes.ancestors(node.outputs[0] for node in self._layers)
        self._trunk = {node.name for node in trunk}
        self._tail = [node for node in original.model.graph if node not in trunk]
        fussy = _REGRIDDING if self.dynamic_axes else _UPSAMPLING
        self._must_divide = any(operator(node) in fussy for node in trunk)
        leaving = [*(value for node in self._tail for value in nodes.reads(node)), *original.model.graph.outputs]
        self._maps = list(dict.fromkeys(v.name for v in leaving if v.producer() in trunk and self._is_map(v)))

    def _is_map(self, value: ir.Value) -> bool:
        shape = self._seen.shape(value)
        return value.name in self._seen.floats and len(shape) == 4 and min(shape[2:]) > 1

    @property
    def applies(self) -> bool:
        return bool(self._layers)

    @property
    def resized_maps(self) -> list[str]:
        """The maps that are resized back to their usual size."""
        return []

    def _stride(self, name: str) -> float:
        """How many of the image's pixels lie across one position of a map."""
        ratio = float(self._sides[0] / self._seen.shapes[name][2])
        return ratio if ratio.is_integer() or (1 / ratio).is_integer() else 2 ** round(log2(ratio))

    @cached_property
    def _convolved(self) -> list[str]:
        """One convolution's output for each size of map."""
        made = [node.outputs[0] for node in self._layers if node.op_type == "Conv"]
        return list({self._seen.shape(value)[2:]: value.name for value in made if self._is_map(value)}.values())

    @cached_property
    def _largest_stride(self) -> int:
        return int(max([1, *map(self._stride, self._convolved)]))

    @cached_property
    def grain(self) -> int:
        """Inner sizes are multiples of this."""
        usual = 16 if self.side >= 128 else 4
        return int(np.lcm(usual, self._largest_stride)) if self._must_divide else usual

    @cached_property
    def _least_side(self) -> int:
        """A dynamic size is never shrunk below one at which the model is seen to run."""
        model, image = self._original.model, self._original.feed[self._image]
        outputs = self._original.interface.outputs
        side = self.grain
        while side < self.side:
            shape = [side if axis in self.dynamic_axes else size for axis, size in enumerate(image.shape)]
            try:
                evaluate(model, list(model.graph), {self._image: np.resize(image, shape)}, outputs)
            except RUNTIME_ERRORS:
                side *= 2
            else:
                break
        return min(side, self.side)

    def _by_axis(self, spatial: object, others: int, dtype: type = np.int64) -> np.ndarray:
        vector: np.ndarray = np.full(len(self._seen.shapes[self._image]), others, dtype)
        vector[self._axes] = spatial
        return vector

    def _inner_sides(self, side: int) -> np.ndarray:
        """The height and width that the layers get, where the image's are fixed."""
        return np.round(self._sides * side / self.side / self.grain) * self.grain

    def _shrunk(self, source: ir.Value, side: int) -> ir.Value:
        graph = source.graph
        add = partial(nodes.insert, graph[0])
        if not self.dynamic_axes:
            sides = self._inner_sides(side)
            scales = self._by_axis((sides + 0.01) / self._sides, 1, np.float32)  # The size is rounded down.
            return add("Resize", [source, *resize_operands(graph, scales)], NODE, mode="linear")
        # In whole numbers, which a lower precision leaves alone.
        shape = add("Shape", [source])
        step = self._by_axis(self.side * self.grain, 1)
        grains = add("Div", [add("Add", [add("Mul", [shape, self._by_axis(side, 1)]), step // 2]), step])
        sizes = add("Mul", [grains, self._by_axis(self.grain, 1)])
        least = self._by_axis(0, 0)
        least[self.dynamic_axes] = self._least_side
        floor = add("Where", [add("Less", [shape, least]), shape, least])
        sizes = add("Where", [add("Less", [sizes, least]), floor, sizes])
        return add("Resize", [source, *resize_operands(graph, sizes=sizes)], NODE, mode="linear")

    def _source(self, model: ir.Model) -> ir.Value:
        return next(value for value in model.graph.inputs if value.name == self._image)

    def _free_upsampling(self, node: ir.Node) -> None:
        """An upsampling to a stored size becomes one by the same factor."""
        if operator(node) == "Resize" and nodes.constant(nodes.operand(node, 3)) is not None:
            factors = np.divide(self._seen.shape(node.outputs[0]), self._seen.shape(node.inputs[0]), dtype=np.float32)
            if not (factors % 1).any() and "axes" not in node.attributes:
                node.resize_inputs(3)
                nodes.set_operand(node, 2, factors)

    def _rescale_reshape(self, node: ir.Node, side: int) -> None:
        """A stored shape that ends in a map's height and width, or in their product, as in a shuffle or attention."""
        if operator(node) != "Reshape" or self.dynamic_axes or (stored := nodes.constant(node.inputs[1])) is None:
            return
        shape = self._seen.shape(node.outputs[0])
        for name in self._convolved:
            full = self._seen.shapes[name][2:]
            inner = np.ceil(self._inner_sides(side) / self._stride(name))
            for before, after in ((full, inner), ((prod(full),), [inner.prod()])):
                if len(shape) > 2 and shape[-len(before) :] == before:
                    ends = np.where(stored[-len(before) :] > 0, after, stored[-len(before) :])
                    nodes.set_operand(node, 1, np.append(stored[: -len(before)], ends).astype(np.int64))
                    return

    def _free_pooling(self, node: ir.Node) -> None:
        """A window that covered its whole map becomes a global pool."""
        whole = tuple(nodes.attribute(node, "kernel_shape")) == self._seen.shape(node.inputs[0])[2:]
        single = set(self._seen.shape(node.outputs[0])[2:]) == {1} and len(node.outputs) == 1
        if whole and single and not any(nodes.attribute(node, "pads", ())):
            nodes.become(node, f"Global{node.op_type}", node.inputs)

    def apply(self, model: ir.Model, side: int) -> None:
        source = self._source(model)
        tail = {node.name for node in self._tail}
        # What reads only the image's shape still wants the full size.
        uses = [use for use in source.uses() if use.node.op_type != "Shape" and use.node.name not in tail]
        smaller = self._shrunk(source, side)
        for node, index in uses:
            node.replace_input_with(index, smaller)
        for node in model.graph:
            if node.name in self._trunk:
                self._free_upsampling(node)
                self._rescale_reshape(node, side)
            if node.op_type in POOLS and not self.dynamic_axes:
                self._free_pooling(node)
        self._resize_back(model, source)

    def _inner_readers(self, model: ir.Model) -> set[str]:
        return {node.name for node in model.graph} - {node.name for node in self._tail}

    @cached_property
    def _observed_sizes(self) -> dict[str, list[tuple[np.ndarray, np.ndarray]]]:
        """For each map and spatial axis, some sizes of the image and the map's at those."""
        model = self._original.model
        feeds = [self._original.feed, *(self._original.resized_feeds if self.dynamic_axes else ())]
        session = open_session(fragment(model, list(model.graph), feeds[0], self._maps))
        images = np.array([feed[self._image].shape for feed in feeds])[:, self._axes]
        maps = np.array([[array.shape[2:] for array in session.run(None, feed)] for feed in feeds])
        return {name: list(zip(images.T, maps[:, index].T, strict=True)) for index, name in enumerate(self._maps)}

    def _full_shape(self, node: ir.Node, source: ir.Value) -> ir.Value:
        """The shape that an interposed node's map has in the original, for an image of any size."""
        add = partial(nodes.insert, node)
        name = node.outputs[0].name
        stride = self._stride(name)
        sides = add("Gather", [add("Shape", [source]), np.array(self._axes, np.int64)])
        factor, divisor = (np.array(round(max(ratio, 1)), np.int64) for ratio in (1 / stride, stride))
        offsets = [division_offset(sizes * factor, cells, int(divisor)) for sizes, cells in self._observed_sizes[name]]
        cells = add("Div", [add("Add", [add("Mul", [sides, factor]), np.array(offsets, np.int64)]), divisor])
        leading = add("Gather", [add("Shape", [node.inputs[0]]), np.arange(2, dtype=np.int64)])
        return add("Concat", [leading, cells], axis=0)

    def _inner_shapes(self, model: ir.Model, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """Of maps whose image has been shrunk."""
        values = values_of(model)
        needed = nodes.ancestors(values[name] for name in names)
        found = evaluate(model, [node for node in model.graph if node in needed], self._original.feed, names)
        return {name: array.shape for name, array in found.items()}

    def _resize_back(self, model: ir.Model, source: ir.Value) -> None:
        values, inner_readers = values_of(model), self._inner_readers(model)
        for name in filter(values.__contains__, self.resized_maps):  # Another lever may have removed one.
            node = interpose(values[name], inner_readers)
            if self.dynamic_axes:
                sizes = self._full_shape(node, source)
            else:
                leading = nodes.insert(node, "Gather", [nodes.insert(node, "Shape", node.inputs), np.arange(2)])
                sizes = nodes.insert(node, "Concat", [leading, np.array(self._seen.shapes[name][2:])], axis=0)
            become(node, "Resize", resize_operands(model.graph, sizes=sizes), mode="linear")


class MapResizer(Resizer):
    """Also resizes the last layers' maps back, for masks, heat maps and heads that the caller decodes."""

    @property
    def applies(self) -> bool:
        return bool(self._maps)

    @property
    def resized_maps(self) -> list[str]:
        return self._maps


class DecoderResizer(Resizer):
    """Also fits a detector's decoder to the smaller maps, scales its boxes, and pads its rows with zero scores."""

    moves_rows = True

    def __init__(self, original: Original, image: str, axes: Sequence[int]) -> None:
        super().__init__(original, image, axes)
        self._decoder = Decoder(self._tail, self._maps, original.seen)
        self._crops: dict[int, Crop | None] = {}

    @property
    def applies(self) -> bool:
        return self._decoder.has_grid

    @property
    def resized_maps(self) -> list[str]:
        return [name for name in self._maps if name not in self._decoder.maps]

    @cached_property
    def grain(self) -> int:
        return max(self._largest_stride, 4)

    def _inner_sides(self, side: int) -> np.ndarray:
        return np.ceil(self._sides * side // self.side / self.grain) * self.grain

    def _shrunk(self, source: ir.Value, side: int) -> ir.Value:
        """Boxes need one scale for both axes, so the image keeps its proportions and is padded to the grain."""
        add = partial(nodes.insert, source.graph[0])
        scales = self._by_axis((side + 0.01) / self.side, 1, np.float32)
        smaller = add("Resize", [source, *resize_operands(source.graph, scales)], NODE, mode="linear")
        before = np.zeros(4, np.int64)
        if self.dynamic_axes:
            grains = self._by_axis(self.grain, 1)
            after = add("Mod", [add("Sub", [before, add("Shape", [smaller])]), grains])
            return add("Pad", [smaller, add("Concat", [before, after], axis=0)], f"{NODE}.pad")
        missing = self._by_axis(self._inner_sides(side) - (self._sides * scales[self._axes]).astype(int), 0)
        return add("Pad", [smaller, np.append(before, missing)], f"{NODE}.pad") if missing.any() else smaller

    def apply(self, model: ir.Model, side: int) -> None:
        super().apply(model, side)
        self._restore(model, side, np.array(self.side / (side + 0.01), self._original.feed[self._image].dtype))

    def _restore(self, model: ir.Model, side: int, ratio: np.ndarray) -> None:
        """Give the rows their number and their coordinates in the full image."""
        decoder = self._decoder
        if side not in self._crops:
            self._crops[side] = None if self.dynamic_axes else decoder.crop(self._inner_shapes(model, decoder.maps))
        if (crop := self._crops[side]) is None:
            self._pad_maps(model, self._source(model))
        else:
            self._pad_rows(model, crop)
        by_name = nodes.by_name(model)
        for name, index in decoder.scaled_operands:
            node = by_name[name]
            node.replace_input_with(index, nodes.insert(node, "Mul", [node.inputs[index], ratio]))
        for name in decoder.scaled_outputs:
            become(interpose(values_of(model)[name], self._readers(model, name)), "Mul", [ratio])

    @staticmethod
    def _readers(model: ir.Model, name: str) -> set[str]:
        return {node.name for node in values_of(model)[name].consumers()}

    def _filling(self, name: str) -> np.ndarray:
        is_raw = self._decoder.roles[name] is Role.RAW
        return np.array(NO_OBJECT if is_raw else 0, self._original.feed[self._image].dtype)

    def _pad_maps(self, model: ir.Model, source: ir.Value) -> None:
        values, inner_readers = values_of(model), self._inner_readers(model)
        for name in self._decoder.maps:
            node = interpose(values[name], inner_readers)
            add = partial(nodes.insert, node)
            after = add("Sub", [self._full_shape(node, source), add("Shape", node.inputs)])
            become(node, "Pad", [add("Concat", [np.zeros(4, np.int64), after], axis=0), self._filling(name)])

    def _pad_rows(self, model: ir.Model, crop: Crop) -> None:
        by_name, values = nodes.by_name(model), values_of(model)
        for (name, index), array in crop.constants.items():
            nodes.set_operand(by_name[name], index, array)
        for name, kept in crop.exits.items():
            shape = self._seen.shapes[name]
            after = [size - len(kept[axis]) if axis in kept else 0 for axis, size in enumerate(shape)]
            pads = np.array([0] * len(shape) + after, np.int64)
            become(interpose(values[name], crop.nodes), "Pad", [pads, self._filling(name)])
