"""ONNX files in, bytes out."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from compressnas.errors import InputError, first_line
from compressnas.graph.nodes import constant, operand, subgraphs

MAX_MODEL_BYTES = 2**31 - 1  # One protobuf message, since the result is one file.
MAX_NODES, MAX_NESTING, MAX_VALUE_BYTES = 50_000, 8, 2**32


def read_model(path: Path) -> bytes:
    """The model as one message: the file itself, unless its weights lie beside it."""
    if not path.is_file():
        raise InputError(f"There is no model file at {path}; check the path.")
    if not 0 < path.stat().st_size <= MAX_MODEL_BYTES:
        raise InputError(f"{path} is {'over 2 GB' if path.stat().st_size else 'empty'}; export the model again.")
    try:
        content = path.read_bytes()
        proto = onnx.load_from_string(content)
        alone = proto.ByteSize()
        onnx.load_external_data_for_model(proto, str(path.parent))
    except DecodeError as error:
        raise InputError(f"{path} is truncated or is not ONNX; copy or export it again.") from error
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"Cannot read {path} with its weights ({first_line(error)}); restore the files.") from error
    if not proto.graph.node or not proto.graph.output or not proto.opset_import:
        raise InputError(f"{path} is truncated: it lacks a graph or an opset; copy or export it again.")
    if sum(len(tensor.raw_data) for tensor in proto.graph.initializer) > MAX_MODEL_BYTES:
        raise InputError(f"{path} has over 2 GB of weights, which do not fit one ONNX file; split the model.")
    return content if proto.ByteSize() == alone else proto.SerializeToString()


def check_limits(model: ir.Model, name: str) -> None:
    """Before the model is loaded into a runtime, which would fold its constants at any cost."""
    level, count = [model.graph, *(function.graph for function in model.functions.values())], 0
    for _ in range(MAX_NESTING + 1):
        found = [node for graph in level for node in graph]
        level, count = [graph for node in found for graph in subgraphs(node)], count + len(found)
        for node in found:
            sized = {"ConstantOfShape": 0, "Expand": 1}.get(node.op_type, len(node.inputs))
            shape = constant(operand(node, sized))
            if shape is not None and 4 * shape.astype(float).prod() > MAX_VALUE_BYTES:
                raise InputError(f"'{node.name}' in {name} makes an array over the limit of 4 GB; export it smaller.")
    if level:
        raise InputError(f"{name} nests subgraphs more than {MAX_NESTING} deep, which is the limit; flatten it.")
    if count > MAX_NODES:
        raise InputError(f"{name} has {count} nodes, over the limit of {MAX_NODES}; export it without unrolling loops.")


def from_bytes(content: bytes) -> ir.Model:
    return ir.from_proto(onnx.load_from_string(content))


def to_bytes(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()
