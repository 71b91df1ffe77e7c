"""The limits on a model's size, checked before a runtime loads it and folds its constants at any cost."""

from contextlib import suppress
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from compressnas.errors import InputError
from compressnas.graph import nodes
from compressnas.graph.nodes import RANDOM, operand, operator, subgraphs
from compressnas.graph.runtime import RUNTIME_ERRORS, SMALL, evaluate

MAX_NODES = 50_000
MAX_NESTING = 8
MAX_VALUE_BYTES = 2**32
MAX_COMPUTED_ELEMENTS = 2**22  # A larger constant is not computed just to learn a size.

# For each of these, the input whose product is a lower bound on the number of elements in the output.
_SIZE_LISTS = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1, "Resize": 3}
# The operators whose output's size is given by numbers, rather than by the size of an input.
_GROWING = (*_SIZE_LISTS, "Range", "Pad", "Upsample", "OneHot", "CenterCropPad", "AffineGrid", "MaxUnpool", "Col2Im")
_INFERENCE_ERRORS: tuple[type[Exception], ...] = (
    *RUNTIME_ERRORS,
    TypeError,
    KeyError,
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
)


def check_limits(model: ir.Model, name: str) -> None:
    """Refuse a model that has too many nodes, nests too deep or makes too large an array. Its nodes get sorted."""
    _check_nodes([model.graph, *(function.graph for function in model.functions.values())], name)
    model.graph.sort()
    if model.functions:
        model = passes.InlinePass()(nodes.copy(model)).model
        _check_nodes([model.graph], name)
    _SizeCheck(model, name).visit(model.graph)


def _check_nodes(level: list[ir.Graph], name: str) -> None:
    count = 0
    for _ in range(MAX_NESTING + 1):
        count += sum(map(len, level))
        level = [inner for graph in level for node in graph for inner in subgraphs(node)]
    if level:
        raise InputError(f"{name} nests subgraphs more than {MAX_NESTING} deep, which is the limit; flatten it.")
    if count > MAX_NODES:
        raise InputError(f"{name} has {count} nodes, over the limit of {MAX_NODES}; export it without unrolling loops.")


@dataclass(frozen=True)
class _Tensor:
    """What is known of a tensor before a run: its element type, and its sizes with None for a dynamic one."""

    dtype: int
    dims: tuple[int | None, ...]

    @property
    def least_elements(self) -> int:
        return prod(size for size in self.dims if size is not None)

    def proto(self) -> onnx.TypeProto:
        return onnx.helper.make_tensor_type_proto(self.dtype, self.dims)


class _SizeCheck:
    """A size check infers shapes node by node, and computes a constant only when a shape depends on it."""

    def __init__(self, model: ir.Model, name: str) -> None:
        self._model = model
        self._name = name
        self._tensors: dict[ir.Value, _Tensor] = {}
        self._arrays: dict[ir.Value, np.ndarray] = {}
        self._constant: set[ir.Value] = set()  # These follow from constants and fixed sizes alone.
        self._computable: dict[ir.Node, int] = {}  # The nodes that make small constants, with their order.
        growing = [node for node in model.graph.all_nodes() if operator(node) in _GROWING]
        self._needed = nodes.ancestors(value for node in growing for value in node.outputs)

    def visit(self, graph: ir.Graph) -> None:
        for value in graph.inputs:
            if value not in self._tensors and isinstance(value.type, ir.TensorType) and value.shape is not None:
                dims = [size if isinstance(size, int) and size > 0 else None for size in value.shape]
                if dims and dims[0] is None:
                    dims[0] = 1  # The least batch.
                self._tensors[value] = _Tensor(value.dtype, tuple(dims))
        for value in graph.initializers.values():
            self._store(value, value.const_value)
        for node in graph:
            if subgraphs(node):
                self._visit_control_flow(node)
            elif operator(node) == "Constant" and "value" in node.attributes:
                self._store(node.outputs[0], node.attributes["value"].value)
            elif node in self._needed or self._constant.issuperset(nodes.reads(node)):
                with suppress(IndexError):  # A malformed node is the runtime's to refuse.
                    self._visit_node(node)

    def _store(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        self._tensors[value] = _Tensor(tensor.dtype, tuple(tensor.shape))
        self._constant.add(value)
        if value.const_value is None:
            self._computable[value.producer()] = len(self._computable)
        if tensor.size <= SMALL and tensor.dtype != ir.DataType.STRING:
            self._arrays[value] = tensor.numpy()

    def _visit_control_flow(self, node: ir.Node) -> None:
        if operator(node) == "Loop":  # Its first pass starts from the node's inputs.
            for outer, inner in zip(node.inputs[2:], subgraphs(node)[0].inputs[2:], strict=False):
                self._pass_on(outer, inner)
        for graph in subgraphs(node):
            self.visit(graph)
        if operator(node) == "If" and (condition := self._contents(operand(node, 0))) is not None:
            branch = nodes.attribute(node, "then_branch" if condition.all() else "else_branch")
            for inner, outer in zip(branch.outputs if branch else (), node.outputs, strict=False):
                self._pass_on(inner, outer)

    def _pass_on(self, source: ir.Value, target: ir.Value) -> None:
        if source in self._tensors:
            self._tensors[target] = self._tensors[source]
        if source in self._constant:
            self._constant.add(target)
        if (array := self._contents(source)) is not None:
            self._arrays[target] = array

    def _visit_node(self, node: ir.Node) -> None:
        kind = operator(node)
        inputs = nodes.reads(node)
        if kind in _SIZE_LISTS and (sizes := self._contents(operand(node, _SIZE_LISTS[kind]))) is not None:
            self._check(node, sizes.astype(float).prod())
        made = self._infer(node)
        if not made or any(None in tensor.dims for tensor in made.values()):
            for value in inputs:
                self._contents(value)
            made = self._infer(node)
        self._tensors |= made
        for tensor in made.values():
            self._check(node, tensor.least_elements * onnx.helper.tensor_dtype_to_np_dtype(tensor.dtype).itemsize)
        if kind in ("Shape", "Size") and inputs[0] in self._tensors:
            self._read_sizes(node, self._tensors[inputs[0]].dims)
        elif self._constant.issuperset(inputs) and kind not in RANDOM:
            self._constant.update(node.outputs)
            small = [None not in t.dims and t.least_elements <= MAX_COMPUTED_ELEMENTS for t in made.values()]
            if made and all(small) and all(map(self._can_compute, inputs)):
                self._computable[node] = len(self._computable)

    def _read_sizes(self, node: ir.Node, dims: tuple[int | None, ...]) -> None:
        known = dims[nodes.attribute(node, "start") : nodes.attribute(node, "end")]
        if None not in known:
            sizes = np.array(known, np.int64)
            self._arrays[node.outputs[0]] = sizes if node.op_type == "Shape" else np.asarray(sizes.prod())
            self._constant.add(node.outputs[0])

    def _check(self, node: ir.Node, size_bytes: float) -> None:
        if size_bytes > MAX_VALUE_BYTES:
            where = f"{node.op_type} '{node.name or node.outputs[0].name}' in {self._name}"
            raise InputError(f"{where} makes an array over the limit of 4 GB; export it smaller.")

    def _infer(self, node: ir.Node) -> dict[ir.Value, _Tensor]:
        """The node's outputs whose rank can be told. A node that is wrong gives none, and the runtime says why."""
        inputs = nodes.reads(node)
        if not all(value in self._tensors for value in inputs):
            return {}
        try:
            types = {v.name: self._tensors[v].proto() for v in inputs}
            data = {v.name: onnx.numpy_helper.from_array(self._arrays[v]) for v in inputs if v in self._arrays}
            schema = onnx.defs.get_schema(node.op_type, self._model.opset_imports[node.domain], node.domain)
            inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        except _INFERENCE_ERRORS:
            return {}
        made = {}
        for value in node.outputs:
            tensor = inferred.get(value.name, onnx.TypeProto()).tensor_type
            if tensor.HasField("shape") and tensor.elem_type:
                dims = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor.shape.dim]
                made[value] = _Tensor(tensor.elem_type, tuple(dims))
        return made

    def _can_compute(self, value: ir.Value) -> bool:
        return value in self._arrays or value.const_value is not None or value.producer() in self._computable

    def _contents(self, value: ir.Value | None) -> np.ndarray | None:
        """The array of a small constant, computed on first demand. None for any other value."""
        if value is None or value in self._arrays:
            return self._arrays.get(value)
        if value.producer() not in self._computable or value not in self._tensors:
            return None
        if self._tensors[value].least_elements > SMALL:
            return None
        pending = [value]
        makers = set()
        feed = {}
        while pending:
            source = pending.pop()
            if source in self._arrays:
                feed[source.name] = self._arrays[source]
            elif source.const_value is None and source.producer() not in makers:
                makers.add(source.producer())
                pending += nodes.reads(source.producer())
        with suppress(*RUNTIME_ERRORS):
            ordered = sorted(makers, key=self._computable.__getitem__)
            self._arrays[value] = evaluate(self._model, ordered, feed, [value.name])[value.name]
        return self._arrays.get(value)
