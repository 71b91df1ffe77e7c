"""Convolutions, Gemm and MatMul seen as one thing: a matrix applied to patches, plus a bias."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from compressnas.graph.nodes import (
    CONVOLUTIONS,
    attribute,
    constant,
    operand,
    operator,
    set_constant,
    set_operand,
    sole_user,
)


@dataclass(frozen=True)
class Linear:
    """A linear layer is a convolution, Gemm or MatMul whose kernel and bias can be read and replaced."""

    node: ir.Node
    bias_add: ir.Node | None  # MatMul's bias is a node of its own.

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in CONVOLUTIONS

    @property
    def output(self) -> ir.Value:
        return (self.node if self.bias_add is None else self.bias_add).outputs[0]

    @property
    def channel_axis(self) -> int:
        return 1 if self.is_convolution else -1

    @property
    def stored_output_axis(self) -> int:
        return 0 if self.node.op_type == "Conv" or attribute(self.node, "transB") else 1

    @property
    def groups(self) -> int:
        return attribute(self.node, "group", 1)

    @property
    def takes_bias(self) -> bool:
        return self.node.op_type != "MatMul" or self.bias_add is not None

    @property
    def kernel(self) -> np.ndarray:
        """The weight as [outputs, inputs per group, *taps], in float32."""
        stored = constant(self.node.inputs[1]).astype(np.float32, copy=False)
        return self._swap(stored)

    def _swap(self, array: np.ndarray) -> np.ndarray:
        if self.stored_output_axis == 0:
            return array
        grouped = array.reshape(self.groups, -1, *array.shape[1:]).swapaxes(1, 2)
        return grouped.reshape(-1, *grouped.shape[2:])

    @property
    def bias_value(self) -> ir.Value | None:
        if self.bias_add is None:
            return operand(self.node, 2)
        return next(value for value in self.bias_add.inputs if value is not self.node.outputs[0])

    @property
    def bias(self) -> np.ndarray:
        stored = constant(self.bias_value)
        return np.zeros(len(self.kernel), np.float32) if stored is None else stored.reshape(-1).astype(np.float32)

    def write(self, kernel: np.ndarray, bias: np.ndarray) -> None:
        set_constant(self.node.inputs[1], self._swap(kernel))
        if self.bias_value is not None:
            set_constant(self.bias_value, bias.reshape(constant(self.bias_value).shape))
        elif self.takes_bias:
            set_operand(self.node, 2, bias.astype(constant(self.node.inputs[1]).dtype))


def linear(node: ir.Node | None) -> Linear | None:
    """The node as a linear layer whose weights are its own to change."""
    if node is None or operator(node) not in (*CONVOLUTIONS, "Gemm", "MatMul"):
        return None
    stored = constant(node.inputs[1])
    if stored is None or stored.dtype.kind != "f" or len(node.inputs[1].uses()) > 1:
        return None
    if node.op_type == "MatMul":
        return Linear(node, _bias_add(node, stored.shape[1])) if stored.ndim == 2 else None
    if attribute(node, "transA") or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return None
    layer = Linear(node, None)
    bias = operand(node, 2)
    return layer if bias is None or _is_row(constant(bias), len(layer.kernel)) else None


def _is_row(array: np.ndarray | None, size: int) -> bool:
    return array is not None and array.shape[-1:] == (size,) and array.size == size


def _bias_add(node: ir.Node, size: int) -> ir.Node | None:
    user = sole_user(node.outputs[0])
    return user if operator(user) == "Add" and any(_is_row(constant(v), size) for v in user.inputs) else None


def producing_layer(value: ir.Value) -> Linear | None:
    node = value.producer()
    candidates = [node, *(source.producer() for source in node.inputs)] if operator(node) == "Add" else [node]
    return next((layer for layer in map(linear, candidates) if layer and layer.output is value), None)
