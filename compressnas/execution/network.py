"""The run loop. It keeps no activations: callers own a dictionary of values and advance it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from compressnas.execution import arithmetic, noise, recurrent, shaping, spatial  # noqa: F401 (they register operators)
from compressnas.execution.registry import OPERATORS, Unsupported
from compressnas.graph import nodes
from compressnas.graph.runtime import Feed, fragment, open_session

# Sizes and whatever follows from them alone stay in NumPy, so they never wait for a GPU or confuse an exporter.
type Values = dict[str, Any]
type Hook = Callable[[Callable[..., Any], list[Any]], Any]  # Called with a node's function and arguments, in its place.

_DIGESTS = " digests"  # Among the values of a run with repeatable noise.


def to_tensor(value: Any, device: torch.device | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    return torch.as_tensor(np.array(array, np.float32 if array.dtype == np.float16 else None, order="C"), device=device)


def _is_numeric(value: Any) -> bool:
    """False for strings, sequences and maps, which only ONNX Runtime handles."""
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU")


@dataclass
class Step:
    """A step is one node, prepared to run."""

    node: ir.Node
    function: Callable[..., Any] | None  # None: ONNX Runtime runs the node, and no gradient crosses it.
    python_inputs: frozenset[int]
    inputs: list[str | None]
    outputs: list[str]
    last_reads: list[str] = field(default_factory=list)
    session: Any = None


class Network(nn.Module):
    """A network runs an ONNX graph in torch, and computes `outputs`, by default the model's.

    With `baked_batch`, it takes larger batches than the model does. With `repeatable_noise`, what a random node draws
    for a sample follows from the node's name and the sample's first input, so a student meets its teacher's noise.
    """

    def __init__(
        self,
        model: ir.Model,
        outputs: Sequence[str] | None = None,
        baked_batch: int | None = None,
        repeatable_noise: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.input_names = [value.name for value in model.graph.inputs if value.const_value is None]
        self.output_names = list(outputs or (value.name for value in model.graph.outputs))
        wanted = set(self.output_names)
        needed = nodes.ancestors(value for node in model.graph for value in node.outputs if value.name in wanted)
        self.steps = [self._compile(node, baked_batch) for node in model.graph if node in needed]
        self.position = {name: index for index, step in enumerate(self.steps) for name in step.outputs}
        self._seeded = repeatable_noise and any(node.op_type in nodes.RANDOM for node in needed)
        self._half = any(value.dtype == ir.DataType.FLOAT16 for value in model.graph.initializers.values())

        self.weights = nn.ParameterList()
        self._slots: dict[str, int] = {}
        self._constants: Values = {}
        self._on_device: dict[tuple[str, torch.device], Tensor] = {}
        last_reader = {}
        for step in self.steps:
            sizes = [step.inputs[index] for index in step.python_inputs if index < len(step.inputs)]
            trainable = step.function is not None and step.node.op_type not in nodes.SHAPE_READING
            for value in nodes.reads(step.node):
                array = nodes.constant(value)
                if array is None:
                    last_reader[value.name] = step
                elif array.dtype.kind != "f" or array.size <= 1 or value.name in sizes or not trainable:
                    self._constants[value.name] = array
                elif value.name not in self._slots:
                    self._slots[value.name] = len(self.weights)
                    self.weights.append(nn.Parameter(laid_out(to_tensor(array))))
        for name, step in last_reader.items():
            if name not in wanted:
                step.last_reads.append(name)

    def _compile(self, node: ir.Node, baked_batch: int | None) -> Step:
        inputs = [None if value is None else value.name for value in node.inputs]
        outputs = [value.name for value in node.outputs]
        known = OPERATORS.get(nodes.operator(node))
        if known is None or not known.keywords.issuperset(node.attributes):
            return Step(node, None, frozenset(), inputs, outputs)
        context = {"opset": self.model.opset_imports[""], "output_count": len(outputs)}
        keywords = {name: attr.value for name, attr in node.attributes.items()}
        function = partial(known.function, **keywords, **{k: v for k, v in context.items() if k in known.keywords})
        if baked_batch and node.op_type == "Reshape":
            function = partial(_reshape_any_batch, function, baked_batch, nodes.constant(node.inputs[1]) is not None)
        return Step(node, function, known.python_inputs, inputs, outputs)

    @property
    def device(self) -> torch.device:
        return next((self.weight(name).device for name in self._slots), torch.device("cpu"))

    def weight(self, name: str) -> Tensor:
        return self.weights[self._slots[name]]

    def store(self) -> None:
        """Write the weights into the ONNX model."""
        for name in self._slots:
            array = self.weight(name).detach().cpu().contiguous().numpy()
            nodes.set_constant(self.model.graph.initializers[name], array.copy())

    def reload(self, node: ir.Node) -> None:
        """Take up a node's constants after they were changed in the ONNX model."""
        for value in nodes.reads(node):
            if value.name in self._slots:
                self.weight(value.name).data.copy_(to_tensor(nodes.constant(value)))
            elif value.name in self._constants:
                self._constants[value.name] = nodes.constant(value)
                self._on_device.clear()

    def start(self, feed: Mapping[str, Any]) -> Values:
        return {name: to_tensor(feed[name]).to(self.device) for name in self.input_names}

    def advance(
        self,
        values: Values,
        start: int = 0,
        stop: int | None = None,
        keep: Collection[str] = (),
        hooks: Mapping[str, Hook] | None = None,
    ) -> Values:
        """Run some steps on `values`, in place, dropping each value after its last use unless it is kept."""
        if self._seeded and start == 0:
            values[_DIGESTS] = noise.sample_digests(values[self.input_names[0]])
        for step in self.steps[start:stop]:
            results = self._run(step, values, hooks.get(step.node.name) if hooks else None)
            values.update(zip(step.outputs, results if isinstance(results, tuple | list) else [results], strict=False))
            for name in step.last_reads:
                if name not in keep:
                    values.pop(name, None)
        if stop is None or stop >= len(self.steps):
            for name in self.output_names:  # One that follows from sizes alone is still an array.
                if isinstance(values.get(name), np.ndarray) and _is_numeric(values[name]):
                    values[name] = to_tensor(values[name], self.device)
        return values

    def run(self, feed: Mapping[str, Any], keep: Collection[str] = ()) -> Values:
        return self.advance(self.start(feed), keep=keep)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        values = self.advance(dict(zip(self.input_names, inputs, strict=False)) | named)
        outputs = tuple(values[name] for name in self.output_names)
        return outputs[0] if len(outputs) == 1 else outputs

    def _lookup(self, name: str, values: Values) -> Any:
        if name in values:
            return values[name]
        return self.weight(name) if name in self._slots else self._constants[name]

    def _run(self, step: Step, values: Values, hook: Hook | None) -> Any:
        operands = [None if name is None else self._lookup(name, values) for name in step.inputs]
        if step.node.op_type == "Shape":
            span = slice(nodes.attribute(step.node, "start"), nodes.attribute(step.node, "end"))
            return np.array([int(size) for size in operands[0].shape[span]], np.int64)  # type: ignore[union-attr]
        tensor = next((operand for operand in operands if isinstance(operand, Tensor)), None)
        numeric = all(operand is None or _is_numeric(operand) for operand in operands)
        if step.function is not None and step.node.op_type in nodes.RANDOM:
            seeds = noise.seeds_for(step.node.name, values[_DIGESTS]) if self._seeded else None
            with suppress(Unsupported):
                return step.function(*(to_tensor(x, self.device) for x in operands), seeds=seeds).to(self.device)
            step.function = None
        if step.function is not None and tensor is not None and numeric:
            arguments = [
                x if x is None else x.tolist() if index in step.python_inputs else self._placed(name, x, tensor.device)
                for index, (name, x) in enumerate(zip(step.inputs, operands, strict=True))
            ]
            try:
                return step.function(*arguments) if hook is None else hook(step.function, arguments)
            except Unsupported:
                step.function = None
        return self._run_in_runtime(step, values)

    def _placed(self, name: Any, operand: Any, device: torch.device) -> Tensor:
        """A constant goes to a device once, since each upload makes the host wait for the GPU."""
        if operand is not self._constants.get(name) or torch.compiler.is_exporting() or torch.jit.is_tracing():
            return to_tensor(operand, device)
        if (name, device) not in self._on_device:
            with torch.inference_mode(False):
                self._on_device[name, device] = to_tensor(operand, device)
        return self._on_device[name, device]

    def _run_in_runtime(self, step: Step, values: Values) -> list[Any]:
        sources = {
            v.name: self._lookup(v.name, values) for v in nodes.reads(step.node) if v.name not in self._constants
        }
        feed: Feed = {name: self._to_array(source) for name, source in sources.items()}
        named = [name for name in step.outputs if name]
        if step.session is None:
            step.session = open_session(fragment(self.model, [step.node], feed, named), optimise=False, threads=1)
        results = dict(zip(named, step.session.run(None, feed), strict=True))
        if any(isinstance(source, Tensor | list) for source in sources.values()):
            results |= {name: to_tensor(result, self.device) for name, result in results.items() if _is_numeric(result)}
        return [results.get(name) for name in step.outputs]

    def _to_array(self, source: Any) -> np.ndarray:
        if not isinstance(source, Tensor):
            return source
        if source.is_floating_point() and source.dtype != torch.float64:
            source = source.to(torch.float16 if self._half else torch.float32)
        return source.detach().cpu().contiguous().numpy()

    def opaque_inputs(self) -> list[str]:
        """The activations that enter nodes which no gradient crosses. Complete only after a run."""
        graph = self.model.graph
        from_inputs = nodes.descendants(graph, graph.inputs)
        opaque = [s.node for s in self.steps if s.function is None and s.node.op_type not in nodes.SHAPE_READING]
        entering = [value for node in opaque for value in nodes.reads(node) if value in from_inputs]
        return [value.name for value in entering if value.name in self.position]


def laid_out(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _reshape_any_batch(reshape: Callable[..., Tensor], baked: int, fixed: bool, x: Tensor, shape: list[int]) -> Tensor:
    """A guess at where the batch went; callers check it against single runs."""
    if -1 not in shape and fixed:
        shape[shape.index(baked) if baked in shape else 0] = -1
    elif shape and shape[0] == baked:
        shape[0] = x.shape[0]
    return reshape(x, shape)
