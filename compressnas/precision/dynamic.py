"""int8 weights for the nodes that find their inputs' range as they run, and for large embedding tables."""

from functools import partial

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.nodes import attribute, constant, operator
from compressnas.precision.rounding import round_plainly, weight_steps
from compressnas.precision.weights import Weights

LARGE_TABLE = 2**18  # Elements.
_LSTM_OPERANDS = 8
_RUNTIME_DOMAIN = "com.microsoft"


def has_dynamic_form(node: ir.Node) -> bool:
    if operator(node) == "LSTM":
        return all(constant(value) is not None for value in node.inputs[1:3]) and not attribute(node, "layout")
    return operator(node) == "MatMul" and np.ndim(constant(node.inputs[1])) == 2


def _product(node: ir.Node, weights: Weights, rounded: dict[ir.Value, ir.Node]) -> None:
    """In the pattern that ONNX Runtime fuses into one kernel. Products of one input share its rounding."""
    add, source = partial(nodes.insert, node), node.inputs[0]
    if source not in rounded:
        names = [nodes.fresh_name(node.graph, f"{node.name}.{part}") for part in ("uint8", "step", "zero")]
        outputs = [ir.Value(name=name) for name in names]
        rounded[source] = ir.node("DynamicQuantizeLinear", [source], outputs=outputs, name=names[0])
        node.prepend(rounded[source])
    integers, step, zero = rounded[source].outputs
    matrix, steps = weights.of(node)
    sums = add("MatMulInteger", [integers, matrix, zero, np.zeros(len(steps), np.int8)])
    nodes.become(node, "Mul", [add("Cast", [sums], to=int(ir.DataType.FLOAT)), add("Mul", [step, steps])])


def _lstm(node: ir.Node, saturating: bool) -> None:
    node.resize_inputs(_LSTM_OPERANDS)
    for index in (1, 2):
        stored = constant(node.inputs[index])
        rows = stored.reshape(-1, stored.shape[-1])
        rounded = round_plainly(rows, weight_steps(rows, saturating))
        nodes.set_operand(node, index, rounded.integers.reshape(stored.shape).swapaxes(1, 2))
        nodes.set_operand(node, len(node.inputs), rounded.steps.reshape(stored.shape[:2]))
        nodes.set_operand(node, len(node.inputs), np.zeros(stored.shape[:2], np.int8))
    node.attributes.pop("layout", None)
    node.op_type, node.domain, node.version = "DynamicQuantizeLSTM", _RUNTIME_DOMAIN, None
    node.graph.opset_imports.setdefault(_RUNTIME_DOMAIN, 1)


def write_dynamic(layers: list[ir.Node], weights: Weights) -> None:
    rounded: dict[ir.Value, ir.Node] = {}
    for node in layers:
        if node.op_type == "LSTM":
            _lstm(node, weights.saturating)
        else:
            _product(node, weights, rounded)


def store_tables(model: ir.Model) -> None:
    """Each row has its own step, and only the rows that are looked up become floats again."""
    for node in [node for node in model.graph if operator(node) == "Gather" and not attribute(node, "axis")]:
        table, picks = constant(node.inputs[0]), node.inputs[1]
        is_large = np.ndim(table) == 2 and table.dtype == np.float32 and table.size >= LARGE_TABLE
        if is_large and len(node.inputs[0].uses()) == 1:
            add = partial(nodes.insert, node)
            rounded = round_plainly(table, weight_steps(table, saturating=False))
            rows = add("Cast", [add("Gather", [rounded.integers, picks])], to=int(ir.DataType.FLOAT))
            nodes.become(node, "Mul", [rows, add("Gather", [rounded.steps[:, None], picks])])
