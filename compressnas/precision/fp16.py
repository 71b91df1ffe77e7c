"""Lower a float model to fp16."""

from collections.abc import Collection

import onnx_ir as ir

from compressnas.graph.storage import to_proto
from compressnas.precision.runtime_tools import quiet, with_interface_of


def to_fp16(model: ir.Model, floats: Collection[str]) -> bytes:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with quiet():
        proto = convert_float_to_float16(to_proto(model), keep_io_types=True, node_block_list=list(floats))
    return with_interface_of(model, proto)
