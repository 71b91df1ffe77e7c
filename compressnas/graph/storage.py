"""ONNX files in, bytes out."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from compressnas.errors import InputError, first_line

MAX_MODEL_BYTES = 2**31 - 1  # One protobuf message, since the result is one file.
_MAP_TYPE = "compressnas.map_type"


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


def _typed_values(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*graph.input, *graph.output, *graph.value_info)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _typed_values(attribute.g)


def _holds_map(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _holds_map(getattr(kind, field).elem_type)
    return field == "map_type"


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """onnx-ir has no map type, which ZipMap's output needs, so that type waits in the value's metadata."""
    if any(_holds_map(value.type) for value in _typed_values(proto.graph)):
        proto = deepcopy(proto)
        for value in _typed_values(proto.graph):
            if _holds_map(value.type):
                value.metadata_props.add(key=_MAP_TYPE, value=value.type.SerializeToString().hex())
                value.ClearField("type")
    return ir.from_proto(proto)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The inverse of `from_proto`."""
    proto = ir.to_proto(model)
    for value in _typed_values(proto.graph):
        for entry in [entry for entry in value.metadata_props if entry.key == _MAP_TYPE]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    return proto


def from_bytes(content: bytes) -> ir.Model:
    return from_proto(onnx.load_from_string(content))


def to_bytes(model: ir.Model) -> bytes:
    return to_proto(model).SerializeToString()
