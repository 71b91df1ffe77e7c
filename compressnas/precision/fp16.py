"""Lower a float model to fp16."""

from collections.abc import Collection

import onnx_ir as ir

from compressnas.graph.nodes import attribute, operator
from compressnas.graph.storage import to_proto
from compressnas.precision.runtime_tools import quiet, with_interface_of


def _moves_batch_into_product(node: ir.Node) -> bool:
    """ONNX Runtime 1.32 crashes as it fuses such a Transpose in fp16 with its MatMul on a CPU."""
    order = attribute(node, "perm", []) if operator(node) == "Transpose" else []
    return len(order) > 2 and order[0] != 0 and any(user.op_type == "MatMul" for user in node.outputs[0].consumers())


def to_fp16(model: ir.Model, floats: Collection[str]) -> bytes:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    unsafe = [node for node in model.graph if node.op_type.startswith("Random") or _moves_batch_into_product(node)]
    blocked = [*floats, *(node.name for node in unsafe)]
    with quiet():
        proto = convert_float_to_float16(to_proto(model), keep_io_types=True, node_block_list=blocked)
    return with_interface_of(model, proto)
