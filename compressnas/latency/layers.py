"""A graph as the layers that a runtime times: one costly node, with the cheap ones that follow it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import onnx_ir as ir

from compressnas.graph.activations import ELEMENTWISE
from compressnas.graph.nodes import CONVOLUTIONS, RECURRENT, ancestors, attribute, operator, reads, subgraphs, weight
from compressnas.graph.runtime import Trace
from compressnas.latency.table import Signature

FLOAT = "float"

# Runtimes fuse these into the node before them, or they only relabel memory.
_FREE = {"Relu", "Clip", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Dropout"}


@dataclass(frozen=True)
class Extent:
    """A size, and the axis of the value that it comes from; with no axis, all of that value's elements."""

    size: int
    value: str = ""
    axis: int | None = None


@dataclass
class Layer:
    """One costly node, with the names of the nodes that are timed with it."""

    node: ir.Node
    operation: str  # With kernel, stride and grouping.
    positions_in: int
    positions: int
    inputs: Extent
    outputs: Extent
    members: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        counts = sorted(Counter(self.fused).items())
        return self.operation + "".join(f" +{name}*{count}" if count > 1 else f" +{name}" for name, count in counts)

    def signature(self) -> Signature:
        sizes = self.positions_in, self.positions, self.inputs.size, self.outputs.size
        return Signature(self.kind, FLOAT, *(max(size, 1) for size in sizes))


def convolution_name(op_type: str, kernel: tuple[int, ...], strides: tuple[int, ...], grouping: str = "") -> str:
    return f"{op_type} {'x'.join(map(str, kernel))}/{'x'.join(map(str, strides))}{grouping}"


def _weighted(node: ir.Node, seen: Trace) -> Layer:
    x = node.inputs[0]
    y = node.outputs[0]
    w = node.inputs[1]

    def extent(value: ir.Value, axis: int) -> Extent:
        return Extent(seen.shape(value)[axis], value.name, axis % len(seen.shape(value)))

    if node.op_type in RECURRENT:
        steps = prod(seen.shape(x)[:2])
        name = f"{node.op_type} {attribute(node, 'direction', 'forward')}"
        return Layer(node, name, steps, steps, extent(x, 2), extent(node.inputs[2], 2))
    axis = 1 if node.op_type in CONVOLUTIONS else -1
    name = "MatMul"
    inputs, outputs = extent(x, axis), extent(y, axis)
    positions_in, positions = prod(seen.shape(x)) // inputs.size, prod(seen.shape(y)) // outputs.size
    if node.op_type in CONVOLUTIONS:
        kernel = seen.shape(w)[2:]
        groups = attribute(node, "group", 1)
        grouping = "" if groups == 1 else " depthwise" if groups == inputs.size else " grouped"
        if max(attribute(node, "dilations", [1])) > 1:
            grouping += " dilated"
        # A runtime has other kernels for the few channels of an image.
        if groups == 1 and inputs.size <= 4 and not any(weight(earlier) is not None for earlier in ancestors([x])):
            grouping += " stem"
        name = convolution_name(node.op_type, kernel, tuple(attribute(node, "strides", [1] * len(kernel))), grouping)
        if groups > 1:
            inputs = extent(w, 1) if node.op_type == "Conv" else Extent(inputs.size // groups)
    return Layer(node, name, positions_in, positions, inputs, outputs)


def _plain(node: ir.Node, seen: Trace) -> Layer:
    touched = [value for value in (*node.outputs, *reads(node)) if value.const_value is None]
    # A Resize works for each element that it writes, however many it could read.
    largest = max(touched[:1] if node.op_type == "Resize" else touched, key=lambda value: prod(seen.shape(value)))
    name = operator(node)
    if "kernel_shape" in node.attributes:
        name = convolution_name(name, attribute(node, "kernel_shape"), attribute(node, "strides", ()))
    elif subgraphs(node):  # Nothing but the same subgraphs says how long these take.
        name += f" of {sum(len(graph) for graph in subgraphs(node))} nodes"
    elif name in ("MatMul", "Resize"):
        name += " of activations" if name == "MatMul" else f" {attribute(node, 'mode', 'nearest')}"
    return Layer(node, name, 1, 1, Extent(1), Extent(prod(seen.shape(largest)), largest.name))


def layers_of(model: ir.Model, seen: Trace) -> list[Layer]:
    layers: list[Layer] = []
    home: dict[ir.Node, int] = {}
    waiting: list[str] = []
    from_shapes: set[ir.Node] = set()
    for node in model.graph:
        sources = [home[value.producer()] for value in reads(node) if value.producer() in home]
        arithmetic_on_sizes = all(v.name in seen.small and v.name not in seen.floats for v in node.outputs)
        computed = [value.producer() for value in reads(node) if value.const_value is None]
        if operator(node) == "Shape" or from_shapes.issuperset(computed):
            from_shapes.add(node)
            arithmetic_on_sizes = all(value.name in seen.small for value in node.outputs)
        if operator(node) in _FREE or (arithmetic_on_sizes and operator(node) not in ("TopK", "NonMaxSuppression")):
            if not layers:
                waiting.append(node.name)
                continue
            home[node] = max(sources, default=len(layers) - 1)
        elif operator(node) in ELEMENTWISE and sources and _same_size(node, layers[max(sources)], seen):
            home[node] = max(sources)
            if not (node.op_type == "Add" and any(value.const_value is not None for value in node.inputs)):
                layers[home[node]].fused.append(node.op_type)
        else:
            home[node] = len(layers)
            has_matrix = weight(node) is not None and (node.op_type != "MatMul" or len(seen.shape(node.inputs[1])) == 2)
            layers.append(_weighted(node, seen) if has_matrix else _plain(node, seen))
        layers[home[node]].members += [*waiting, node.name]
        waiting = []
    return layers


def deciding_layers(layers: Sequence[Layer]) -> dict[str, str | None]:
    """For each layer, the one whose precision it shares: itself if it has weights, or else the one that feeds it."""
    by_node: dict[str, str | None] = {}
    for layer in layers:
        source = layer.node.inputs[0].producer() if layer.node.inputs else None
        deciding = layer.node.name if weight(layer.node) is not None else source and by_node.get(source.name)
        by_node |= dict.fromkeys(layer.members, deciding or None)
    return {layer.node.name: by_node[layer.node.name] for layer in layers}


def _same_size(node: ir.Node, layer: Layer, seen: Trace) -> bool:
    return prod(seen.shape(node.outputs[0])) == prod(seen.shape(layer.node.outputs[0]))
