"""Write small graphs node by node."""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper

from compressnas.graph.runtime import Feed


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(65521, np.float32)


def filler(*shape: int, fan: int = 0) -> np.ndarray:
    """Weights that keep activations near 1, since denormal numbers would distort the times."""
    return np.resize(_noise() * np.float32((fan or prod(shape[1:])) ** -0.5), shape)


class Builder:
    """A builder writes a graph: `add("Relu", x)` adds a node and returns its output's name. Arrays become constants."""

    def __init__(self, opset: int = 13, prefix: str = "") -> None:
        self.feed: Feed = {}
        self.prefix = prefix
        self._inputs: list[onnx.ValueInfoProto] = []
        self._opset = opset
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, array: np.ndarray, dynamic: Sequence[int] = (), name: str = "") -> str:
        name = name or f"{self.prefix}x{len(self.feed)}"
        shape = [f"size{axis}" if axis in dynamic else size for axis, size in enumerate(array.shape)]
        self._inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        self.feed[name] = array
        return name

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self._constants.append(onnx.numpy_helper.from_array(array, f"{self.prefix}w{len(self._constants)}"))
        return self._constants[-1].name

    def several(self, count: int, op_type: str, *inputs: Any, **attributes: Any) -> list[str]:
        name = f"{self.prefix}n{len(self._nodes)}"
        outputs = [f"{name}y{index}" for index in range(count)]
        self._nodes.append(helper.make_node(op_type, [*map(self._name, inputs)], outputs, name, **attributes))
        return outputs

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def model(self, *outputs: str) -> onnx.ModelProto:
        ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self._nodes, "built", self._inputs, ends, self._constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self._opset)], ir_version=8 + (self._opset > 18)
        )
