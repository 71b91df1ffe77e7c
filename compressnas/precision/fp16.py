"""Lower a float model to fp16."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from compressnas.graph.nodes import attribute, operator
from compressnas.graph.storage import from_proto, to_proto


@contextmanager
def _quiet() -> Iterator[None]:
    """The converter advises the root logger to run steps that canonical graphs do not need."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _with_interface_of(model: ir.Model, proto: onnx.ModelProto) -> bytes:
    """The converter signs the model and infers its outputs' shapes anew; a drop-in replacement keeps the original's."""
    lowered = from_proto(proto)
    lowered.graph.sort()
    lowered.producer_name, lowered.producer_version = model.producer_name, model.producer_version
    lowered.metadata_props.clear()
    lowered.metadata_props.update(model.metadata_props)
    for ours, theirs in zip(lowered.graph.outputs, model.graph.outputs, strict=True):
        ours.shape = theirs.shape
    used = {node.domain for node in lowered.graph.all_nodes()} | set(model.opset_imports)
    for domain in set(lowered.opset_imports) - used:
        del lowered.opset_imports[domain]
    return to_proto(lowered).SerializeToString()


def _moves_batch_into_product(node: ir.Node) -> bool:
    """ONNX Runtime 1.32 crashes as it fuses such a Transpose in fp16 with its MatMul on a CPU."""
    order = attribute(node, "perm", []) if operator(node) == "Transpose" else []
    return len(order) > 2 and order[0] != 0 and any(user.op_type == "MatMul" for user in node.outputs[0].consumers())


def to_fp16(model: ir.Model, floats: Collection[str]) -> bytes:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    unsafe = [node for node in model.graph if node.op_type.startswith("Random") or _moves_batch_into_product(node)]
    blocked = [*floats, *(node.name for node in unsafe)]
    with _quiet():
        proto = convert_float_to_float16(to_proto(model), keep_io_types=True, node_block_list=blocked)
    return _with_interface_of(model, proto)
