"""Read a detector's decoder: the nodes that turn its head maps into rows of boxes, with the help of a grid.

On a smaller image the head maps are the top left corners of the usual ones. So the decoder serves as it is if the maps
are padded, or more cheaply if its grids are cropped and the rows are padded. Either way its coordinates must be scaled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import prod

import numpy as np
import onnx_ir as ir

from compressnas.graph.nodes import attribute, constant, operator, reads
from compressnas.graph.runtime import Trace

type Kept = dict[int, np.ndarray]  # For each axis that shrinks, the positions that stay.

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_SQUASHING = ("Sigmoid", "HardSigmoid", "Softmax")
_REGROUPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_AXIS_KEEPING = (*_SQUASHING, "Identity", "Split", "Slice", "Exp", "Sqrt", "Neg", "Relu", "Clip", "Tanh", "Conv")


class Role(Enum):
    """Says what a value in a decoder holds."""

    RAW = auto()
    SCORE = auto()
    COORDINATE = auto()  # Not yet scaled to the full image.
    MIXED = auto()  # Scaled coordinates beside other things.
    DECISION = auto()


@dataclass(frozen=True)
class Crop:
    """Says how to run a decoder on smaller maps."""

    constants: dict[tuple[str, int], np.ndarray]  # (Node, operand) -> the grid or the shape that it needs then.
    nodes: frozenset[str]  # Those that run on fewer cells.
    exits: dict[str, Kept]  # The values that are padded to their full size for the other nodes.


def _same(first: Kept, second: Kept) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[axis], second[axis]) for axis in first)


def _regrouped(kept: Kept, before: tuple[int, ...], after: tuple[int, ...]) -> Kept | None:
    stays = np.zeros(before, bool)
    stays[np.ix_(*(kept.get(axis, np.arange(size)) for axis, size in enumerate(before)))] = True
    stays = stays.reshape(after)
    axes = range(len(after))
    along = [np.flatnonzero(stays.any(tuple(other for other in axes if other != axis))) for axis in axes]
    if prod(map(len, along)) != stays.sum():
        return None
    return {axis: positions for axis, positions in enumerate(along) if len(positions) < after[axis]}


class _Cropping:
    """Follows the cells that stay from the head maps through a decoder, as far as its operators allow."""

    def __init__(self, seen: Trace, maps: Mapping[str, Kept]) -> None:
        self._seen = seen
        self.kept = dict(maps)
        self.constants: dict[tuple[str, int], np.ndarray] = {}
        self.nodes: set[str] = set()

    def visit(self, node: ir.Node) -> None:
        if any(value.name in self.kept for value in reads(node)) and (kept := self._result(node)) is not None:
            self.nodes.add(node.name)
            self.kept |= {value.name: kept for value in node.outputs}

    def _result(self, node: ir.Node) -> Kept | None:
        if operator(node) in (*_ARITHMETIC, "Pow"):
            return self._broadcast(node)
        if operator(node) == "Concat":
            return self._joined(node)
        if (kept := self.kept.get(node.inputs[0].name)) is None:
            return None
        before = self._seen.shape(node.inputs[0])
        if operator(node) == "Transpose":
            order = list(attribute(node, "perm", range(len(before))[::-1]))
            return {order.index(axis): positions for axis, positions in kept.items()}
        if operator(node) in _REGROUPING:
            return self._reshaped(node, _regrouped(kept, before, self._seen.shape(node.outputs[0])))
        if operator(node) in _AXIS_KEEPING:
            whole = all(self._seen.shape(value)[axis] == before[axis] for value in node.outputs for axis in kept)
            return kept if whole else None
        return None

    def _reshaped(self, node: ir.Node, kept: Kept | None) -> Kept | None:
        if kept is None or node.op_type != "Reshape":
            return kept
        if (shape := constant(node.inputs[1])) is None:
            return None
        sizes = [len(kept[axis]) if axis in kept and size > 0 else size for axis, size in enumerate(shape)]
        self.constants[node.name, 1] = np.array(sizes, np.int64)
        return kept

    def _broadcast(self, node: ir.Node) -> Kept | None:
        rank = len(self._seen.shape(node.outputs[0]))
        lead = [rank - len(self._seen.shape(value)) for value in node.inputs]
        first = next(index for index, value in enumerate(node.inputs) if value.name in self.kept)
        kept = {axis + lead[first]: positions for axis, positions in self.kept[node.inputs[first].name].items()}
        other, shift = node.inputs[1 - first], lead[1 - first]
        shape = self._seen.shape(other)
        needed = {axis - shift: stay for axis, stay in kept.items() if axis >= shift and shape[axis - shift] > 1}
        if (grid := constant(other)) is None:
            return kept if _same(needed, self.kept.get(other.name, {})) else None
        for axis, positions in needed.items():
            grid = grid.take(positions, axis)
        self.constants[node.name, 1 - first] = grid
        return kept

    def _joined(self, node: ir.Node) -> Kept | None:
        shape = self._seen.shape(node.outputs[0])
        along = attribute(node, "axis") % len(shape)
        parts = []
        across = []
        start = 0
        for value in node.inputs:
            kept = dict(self.kept.get(value.name, {}))
            size = self._seen.shape(value)[along]
            parts.append(start + kept.pop(along, np.arange(size)))
            across.append(kept)
            start += size
        if not all(_same(kept, across[0]) for kept in across):
            return None
        positions = np.concatenate(parts)
        return across[0] | {along: positions} if len(positions) < shape[along] else across[0]


class Decoder:
    """Knows the role of each value after the head maps, and where its coordinates must be scaled."""

    def __init__(self, tail: Sequence[ir.Node], maps: Sequence[str], seen: Trace) -> None:
        self._tail = tail
        self._seen = seen
        self.roles = dict.fromkeys(maps, Role.RAW)
        self.scaled_operands: list[tuple[str, int]] = []
        for node in tail:
            self._assign_roles(node)
        ends = [value.name for node in tail for value in node.outputs if value.is_graph_output()]
        self.scaled_outputs = [name for name in ends if self.roles.get(name) is Role.COORDINATE]
        self.maps = [name for name in maps if self._becomes_rows(name)]

    def _assign_roles(self, node: ir.Node) -> None:
        roles = [None if value is None else self.roles.get(value.name) for value in node.inputs]
        if not any(roles) or operator(node) == "Shape":
            return
        role = next(filter(None, roles))
        if node.outputs[0].name not in self._seen.floats and len(node.outputs) == 1:
            role = Role.DECISION
        elif Role.MIXED in roles or (operator(node) == "Concat" and {Role.COORDINATE} < set(roles)):
            self.scaled_operands += [(node.name, index) for index, held in enumerate(roles) if held is Role.COORDINATE]
            role = Role.MIXED
        elif operator(node) in _SQUASHING:
            role = Role.SCORE
        elif operator(node) in _ARITHMETIC and role is not Role.DECISION and {None, Role.COORDINATE} & set(roles):
            role = Role.COORDINATE
        self.roles |= {value.name: role for value in node.outputs}

    def _following(self, names: set[str]) -> list[ir.Node]:
        found = []
        for node in self._tail:
            if operator(node) != "Shape" and any(value.name in names for value in reads(node)):
                found.append(node)
                names = names | {value.name for value in node.outputs}
        return found

    def _becomes_rows(self, name: str) -> bool:
        return any(operator(node) in ("Reshape", "Flatten") for node in self._following({name}))

    def _applies_grid(self, node: ir.Node, cells: int) -> bool:
        fixed = [value for value in reads(node) if value.name not in self.roles]
        return operator(node) in _ARITHMETIC and any(prod(self._seen.shape(value)) >= cells for value in fixed)

    @property
    def has_grid(self) -> bool:
        cells = max((prod(self._seen.shapes[name][2:]) for name in self.maps), default=0)
        return any(self._applies_grid(node, cells) for node in self._following(set(self.maps)))

    def crop(self, shapes: Mapping[str, Sequence[int]]) -> Crop | None:
        """For maps of these shapes. None if the rows could not be told apart after the padding."""
        corners = {name: {2: np.arange(shapes[name][2]), 3: np.arange(shapes[name][3])} for name in self.maps}
        cropping = _Cropping(self._seen, corners)
        for node in self._tail:
            cropping.visit(node)
        leaving = [value for node in self._tail if node.name not in cropping.nodes for value in reads(node)]
        leaving += [value for node in self._tail for value in node.outputs if value.is_graph_output()]
        exits = {value.name: cropping.kept[value.name] for value in leaving if value.name in cropping.kept}
        rows = [positions for kept in exits.values() for positions in kept.values()]
        # The rows close ranks, so they must do so alike in every value, and no grid may come later.
        if not rows or len(rows) != len(exits) or not all(np.array_equal(stay, rows[0]) for stay in rows):
            return None
        later = [node for node in self._following(set(exits)) if node.name not in cropping.nodes]
        if any(self._applies_grid(node, len(rows[0])) for node in later):
            return None
        return Crop(cropping.constants, frozenset(cropping.nodes), exits)
