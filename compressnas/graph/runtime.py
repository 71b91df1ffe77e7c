"""Run a graph with ONNX Runtime on this machine, to learn its shapes and constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from compressnas.graph.nodes import constant, reads

type Feed = dict[str, np.ndarray]
type Runner = Callable[[Feed], list[np.ndarray]]

SMALL = 256  # Elements.

# ONNX Runtime's errors share no base class.
_EXPORTED = vars(ort.capi.onnxruntime_pybind11_state).values()
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    MemoryError,
    *(kind for kind in _EXPORTED if isinstance(kind, type) and issubclass(kind, Exception)),
)


def session_options(threads: int = 0) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return options


def open_session(model: bytes, *, optimise: bool = True, threads: int = 0) -> ort.InferenceSession:
    options = session_options(threads)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores next.
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _declared(name: str, example: np.ndarray | list[np.ndarray]) -> onnx.ValueInfoProto:
    helper = onnx.helper
    if isinstance(example, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(example[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), None)


def _initializer(value: ir.Value) -> onnx.TensorProto:
    tensor = ir.serde.serialize_tensor(value.const_value)
    tensor.name = value.name
    return tensor


def fragment(model: ir.Model, nodes: Sequence[ir.Node], feed: Feed, outputs: Sequence[str]) -> bytes:
    """Some of a model's nodes as a model of their own, which takes arrays of the types in `feed`."""
    helper = onnx.helper
    stored = {v.name: v for node in nodes for v in reads(node) if v.const_value is not None and v.name not in feed}
    graph = helper.make_graph(
        [ir.serde.serialize_node(node) for node in nodes],  # `to_proto` takes longer to tell what it is given.
        "fragment",
        [_declared(name, example) for name, example in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [_initializer(value) for value in stored.values()],
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=max(model.ir_version, 4)).SerializeToString()


def evaluate(model: ir.Model, nodes: Sequence[ir.Node], feed: Feed, outputs: Sequence[str]) -> dict[str, Any]:
    # Large weights go in as inputs, which are not copied.
    stored = {v.name: constant(v) for node in nodes for v in reads(node) if v.const_value is not None}
    feed = {name: array for name, array in stored.items() if array.size > SMALL and array.dtype == np.float32} | feed
    session = open_session(fragment(model, nodes, feed, outputs), optimise=False)
    return dict(zip(outputs, session.run(None, feed), strict=True))


@dataclass(frozen=True)
class Trace:
    """A trace is what one run showed of every value. Shape inference fails silently on real exports; a run cannot."""

    shapes: dict[str, tuple[int, ...]]
    floats: frozenset[str]
    small: dict[str, np.ndarray]  # Contents of the values that could be sizes, axes or bounds.

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        return self.shapes.get(value.name, ())

    def argument(self, node: ir.Node, name: str, index: int, default: Any = None) -> Any:
        """A list that older opsets give as an attribute and newer ones as an input."""
        if name in node.attributes:
            return list(node.attributes[name].value)
        value = node.inputs[index] if index < len(node.inputs) else None
        return self.small[value.name].reshape(-1).tolist() if value is not None else default

    def slices(self, node: ir.Node) -> list[tuple[int, slice]]:
        starts = self.argument(node, "starts", 1)
        ends = self.argument(node, "ends", 2)
        axes = self.argument(node, "axes", 3, range(len(ends)))
        steps = self.argument(node, "steps", 4, [1] * len(ends))
        return list(zip(axes, map(slice, starts, ends, steps, strict=True), strict=True))

    def pads(self, node: ir.Node) -> list[tuple[int, int, int]]:
        """Each axis of a Pad, with what it gains before and after."""
        pads = self.argument(node, "pads", 1)
        axes = self.argument(node, "axes", 3, range(len(pads) // 2))
        return list(zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True))


def trace(model: ir.Model, feed: Feed) -> Trace:
    names = [value.name for node in model.graph for value in node.outputs if value.name]
    values = evaluate(model, list(model.graph), feed, names) | feed
    values |= {name: constant(value) for name, value in model.graph.initializers.items()}
    arrays = {name: array for name, array in values.items() if isinstance(array, np.ndarray)}
    return Trace(
        shapes={name: array.shape for name, array in arrays.items()},
        floats=frozenset(name for name, array in arrays.items() if array.dtype.kind == "f"),
        small={name: array for name, array in arrays.items() if array.size <= SMALL},
    )
