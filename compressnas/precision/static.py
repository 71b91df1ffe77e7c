"""int8 with ranges that are fixed beforehand, written as QuantizeLinear and DequantizeLinear around the nodes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.activations import SPELLING
from compressnas.graph.linear import Linear, linear
from compressnas.graph.nodes import attribute, constant, operand, operator, sole_user
from compressnas.precision.placement import MOVING, data_inputs, learned_layers, static_nodes
from compressnas.precision.weights import Weights

type Ranges = Mapping[str, tuple[float, float]]

LARGEST_BIAS = 2**30
_LAYERS = ("Conv", "Gemm")
_CLIPPING = ("Relu", "Clip")
_FIXED_GRIDS = (*MOVING, "Sigmoid", "HardSigmoid")  # Their outputs need no calibration.


@dataclass(frozen=True)
class Grid:
    """The 256 numbers that a value is rounded to."""

    step: float
    zero: int = 0
    dtype: type = np.uint8

    @classmethod
    def spanning(cls, low: float, high: float) -> Self:
        step = (max(high, 0) - min(low, 0)) / 255
        return cls(step, round(-min(low, 0) / step)) if step > 1e-12 else cls(1.0)

    @classmethod
    def symmetric(cls, low: float, high: float) -> Self:
        return cls(max(-low, high) / 127 or 1.0, dtype=np.int8)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest number, in steps."""
        limits: np.iinfo = np.iinfo(self.dtype)
        return limits.min - self.zero, limits.max - self.zero

    @property
    def operands(self) -> list[np.ndarray]:
        return [np.array(self.step, np.float32), np.array(self.zero, self.dtype)]

    def lies_within(self, low: float, high: float) -> bool:
        return low / self.step - 1e-3 <= -self.zero and 255 - self.zero <= high / self.step + 1e-3


def _bounds(node: ir.Node) -> tuple[float, float]:
    """Of Relu or Clip. A computed bound holds no grid."""
    if node.op_type == "Relu":
        return 0, np.inf
    operands = (operand(node, 1), -np.inf), (operand(node, 2), np.inf)
    low, high = (default if x is None else np.nan if constant(x) is None else constant(x) for x, default in operands)
    return float(np.ravel(low)[0]), float(np.ravel(high)[0])


def _factor(node: ir.Node) -> float | None:
    """Multiplying by one positive number needs no kernel: the same integers get another step."""
    number = constant(node.inputs[1]) if node.op_type == "Mul" else None
    return number.item() if number is not None and not number.ndim and number > 0 else None


def _dequantised(before: ir.Node, integers: ir.Value | np.ndarray, grid: Grid) -> ir.Value:
    return nodes.insert(before, "DequantizeLinear", [integers, *grid.operands])


def _by_channel(
    before: ir.Node, integers: ir.Value | np.ndarray, steps: np.ndarray, dtype: type, axis: int
) -> ir.Value:
    return nodes.insert(before, "DequantizeLinear", [integers, steps, np.zeros(len(steps), dtype)], axis=axis)


class _Writer:
    """Rounds what some nodes read."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._rounded: dict[ir.Value, ir.Value] = {}
        self.grids: dict[ir.Value, Grid] = {}  # Of the outputs of DequantizeLinear.

    def read(self, node: ir.Node, index: int, grid: Grid) -> None:
        """Other readers keep the exact value."""
        value = node.inputs[index]
        if value not in self._rounded:
            if (array := constant(value)) is None:
                integers = nodes.insert(node, "QuantizeLinear", [value, *grid.operands])
            else:
                integers = np.asarray(np.clip(np.rint(array / grid.step) + grid.zero, 0, 255), np.uint8)
            self._rounded[value] = _dequantised(node, integers, grid)
            self.grids[self._rounded[value]] = grid
        node.replace_input_with(index, self._rounded[value])

    def round_weights(self, node: ir.Node, least_steps: np.ndarray | float = 0.0) -> np.ndarray:
        integers, steps = self._weights.of(node, least_steps)
        node.replace_input_with(1, _by_channel(node, integers, steps, np.int8, Linear(node, None).stored_output_axis))
        return steps


class _Unsigned(_Writer):
    """Keeps the data in uint8 from one chosen node to the next, as ONNX Runtime's fused kernels need."""

    def __init__(self, chosen: Sequence[ir.Node], ranges: Ranges, weights: Weights) -> None:
        super().__init__(weights)
        self._chosen = set(chosen)
        self._ranges = ranges

    def _calibrated(self, value: ir.Value) -> Grid:
        if (array := constant(value)) is not None:
            return Grid.spanning(float(array.min(initial=0)), float(array.max(initial=0)))
        user = sole_user(value)
        if user in self._chosen and user.op_type == "Concat" and operator(value.producer()) not in _CLIPPING:
            return self._calibrated(user.outputs[0])  # Or it would be rounded twice.
        return Grid.spanning(*self._ranges[value.name])

    def _grid(self, node: ir.Node, value: ir.Value) -> Grid:
        if node.op_type in MOVING:
            return self.grids[node.inputs[0]]
        return Grid(1 / 255) if node.op_type == "Sigmoid" else self._calibrated(value)

    def _pass_on(self, value: ir.Value, integers: ir.Value, grid: Grid, after: ir.Node) -> None:
        """Every reader of the value gets these integers instead."""
        name = nodes.fresh_name(value.graph, f"{value.name}.rounded")
        operands = [nodes.add_constant(value.graph, array, name) for array in grid.operands]
        node = ir.node("DequantizeLinear", [integers, *operands], outputs=[ir.Value(name=name)], name=name)
        after.append(node)
        self.grids[node.outputs[0]] = grid
        nodes.supersede(value, node.outputs[0])

    def _write(self, source: ir.Value, grid: Grid, readers_of: ir.Value, step: float | None = None) -> None:
        name = nodes.fresh_name(source.graph, f"{source.name}.uint8")
        operands = [nodes.add_constant(source.graph, array, name) for array in grid.operands]
        node = ir.node("QuantizeLinear", [None, *operands], outputs=[ir.Value(name=name)], name=name)
        source.producer().append(node)
        self._pass_on(readers_of, node.outputs[0], replace(grid, step=step or grid.step), node)
        node.replace_input_with(0, source)

    def _round_layer(self, node: ir.Node) -> None:
        step = self.grids[node.inputs[0]].step
        least = 0.0 if operand(node, 2) is None else np.abs(constant(node.inputs[2])).ravel() / (step * LARGEST_BIAS)
        steps = (self.round_weights(node, least) * np.float32(step)).astype(np.float32)
        if (bias := constant(operand(node, 2))) is not None:
            integers = np.rint(bias.ravel() / steps.astype(np.float64)).clip(-(2**31), 2**31 - 1).astype(np.int32)
            node.replace_input_with(2, _by_channel(node, integers, steps, np.int32, 0))

    def _hard_sigmoid(self, node: ir.Node) -> None:
        """As a sum whose grid ends where the function does, since only the sum has an integer kernel."""
        alpha, beta = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
        node.metadata_props[SPELLING] = node.op_type
        nodes.become(node, "Add", [node.inputs[0], nodes.add_constant(node.graph, np.float32(beta / alpha), node.name)])
        self.read(node, 1, self._calibrated(node.inputs[1]))
        self._write(node.outputs[0], Grid(1 / 255 / alpha), node.outputs[0], step=1 / 255)

    def visit(self, node: ir.Node) -> None:
        if node not in self._chosen:
            return
        factor = _factor(node)
        for index, value in enumerate(data_inputs(node)[: 1 if factor else None]):
            if value not in self.grids:
                self.read(node, index, self._calibrated(value))
        if factor:
            grid = self.grids[node.inputs[0]]
            self._pass_on(
                node.outputs[0], node.inputs[0].producer().inputs[0], replace(grid, step=grid.step * factor), node
            )
        elif node.op_type == "HardSigmoid":
            self._hard_sigmoid(node)
        else:
            if node.op_type in _LAYERS:
                self._round_layer(node)
            for value in node.outputs:
                self._round_output(node, value)

    def _round_output(self, node: ir.Node, value: ir.Value) -> None:
        user = sole_user(value)
        if user in self._chosen and user.op_type in _CLIPPING and node.op_type not in MOVING:
            grid = self._calibrated(user.outputs[0])
            if grid.lies_within(*_bounds(user)):  # The rounding clips as the activation would.
                self._chosen.remove(user)
                self._write(value, grid, user.outputs[0])
                return
        if node.op_type != "Gemm" or self._chosen.intersection(value.consumers()):  # Gemm can give floats.
            self._write(value, self._grid(node, value), value)


def calibrated_nodes(model: ir.Model, floats: Collection[str], ranges: Ranges) -> list[ir.Node]:
    """The static nodes, less those that need a range which calibration never saw, as behind a suppression."""
    while True:
        chosen = static_nodes(model, floats)
        rounded = {value for node in chosen for value in node.outputs}
        lacking = []
        for node in chosen:
            needed = [value for value in data_inputs(node) if value not in rounded and value.const_value is None]
            if node.op_type not in _FIXED_GRIDS and not _factor(node):
                needed += node.outputs
            if any(value.name not in ranges for value in needed):
                lacking.append(node.name)
        if not lacking:
            return chosen
        floats = {*floats, *lacking}


def unsigned_grids(model: ir.Model, floats: Collection[str], ranges: Ranges) -> dict[ir.Value, Grid]:
    """The values that `write_unsigned` rounds to their own ranges on the way to a layer."""
    chosen = dict.fromkeys(calibrated_nodes(model, floats, ranges))
    feeding = nodes.ancestors(node.inputs[0] for node in learned_layers(model))
    grids = {}
    for value in (value for node in chosen for value in (*data_inputs(node), *node.outputs)):
        source, user = value.producer(), sole_user(value)
        passed_on = source in chosen and (source.op_type in _FIXED_GRIDS or _factor(source))
        clipped = source in chosen and user in chosen and user.op_type in _CLIPPING
        if source in feeding and value.name in ranges and not passed_on and not clipped:
            grids[value] = Grid.spanning(*ranges[value.name])
    return grids


def signed_layers(model: ir.Model, floats: Collection[str], ranges: Ranges) -> list[ir.Node]:
    able = [node for node in learned_layers(model) if linear(node) and node.op_type != "ConvTranspose"]
    return [node for node in able if node.name not in floats and node.inputs[0].name in ranges]


def signed_grids(model: ir.Model, floats: Collection[str], ranges: Ranges) -> dict[ir.Value, Grid]:
    """The values that `write_symmetric` rounds."""
    values = (node.inputs[0] for node in signed_layers(model, floats, ranges))
    return {value: Grid.symmetric(*ranges[value.name]) for value in values}


def write_unsigned(model: ir.Model, chosen: Sequence[ir.Node], ranges: Ranges, weights: Weights) -> None:
    writer = _Unsigned(chosen, ranges, weights)
    for node in chosen:
        writer.visit(node)
    # ONNX Runtime quantises a float layer between two int8 values by itself, and coarsely. A copy hides the layer.
    rounded = set(chosen)
    for node in list(model.graph):
        if operator(node) in _LAYERS and node not in rounded and node.inputs[0] in writer.grids:
            node.replace_input_with(0, nodes.insert(node, "Sum", [node.inputs[0]]))


def write_symmetric(layers: Sequence[ir.Node], ranges: Ranges, weights: Weights) -> None:
    """The form that TensorRT takes: no zero points, float biases, and only the layers' inputs rounded."""
    writer = _Writer(weights)
    for node in layers:
        writer.read(node, 0, Grid.symmetric(*ranges[node.inputs[0].name]))
        writer.round_weights(node)
