"""What it takes to use ONNX Runtime's conversion tools on a model that must stay a drop-in replacement."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from compressnas.graph.storage import from_proto, to_proto


@contextmanager
def quiet() -> Iterator[None]:
    """The tools advise the root logger to run steps that canonical graphs do not need."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def with_interface_of(model: ir.Model, proto: onnx.ModelProto) -> bytes:
    """The tools sign the model and infer its outputs' shapes anew; a drop-in replacement keeps the original's."""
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
