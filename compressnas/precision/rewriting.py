"""Spell parts of a float graph in the ways for which ONNX Runtime has its fastest kernels beside int8."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.activations import SPELLING, smooth_activations
from compressnas.graph.linear import Linear, linear
from compressnas.graph.nodes import attribute, operator
from compressnas.graph.runtime import evaluate
from compressnas.precision.calibration import Calibration

GELU_SLOPE = 1.702  # x·sigmoid(1.702x) is within 0.021 of GELU (Hendrycks and Gimpel, 2016).
COLOURS = 3
PIXEL_CORRELATION = 0.9


def write_as_gates(model: ir.Model, floats: Collection[str], slopes: Mapping[str, float]) -> None:
    """After a convolution, GELU and HardSwish become x times a gate, for which there are integer kernels."""
    for activation in smooth_activations(model):
        source, last = activation.source, activation.members[-1]
        convolved = source.producer().op_type == "Conv" and source.producer().name not in floats
        if not convolved or activation.name not in ("gelu", "hardswish"):
            continue
        last.metadata_props.setdefault(SPELLING, " ".join(node.op_type for node in activation.members))
        if activation.name == "gelu":
            steeper = nodes.insert(last, "Mul", [source, np.array(slopes.get(source.name, GELU_SLOPE), np.float32)])
            nodes.become(last, "Mul", [source, nodes.insert(last, "Sigmoid", [steeper])])
        else:
            nodes.become(last, "Mul", [source, nodes.insert(last, "HardSigmoid", [source], alpha=1 / 6)])
    nodes.remove_unused(model.graph)


def _has_even_sides(model: ir.Model, image: ir.Value) -> bool:
    """At every size that the model takes."""
    needed = nodes.ancestors([image])
    sources = [x for x in model.graph.inputs if x is image or not needed.isdisjoint(x.consumers())]
    if len(sources) != 1 or sources[0].shape is None or any(sources[0].shape.is_dynamic(a) for a in (-3, -2, -1)):
        return False
    (source,) = sources
    example = np.zeros([size if isinstance(size, int) else 1 for size in source.shape], source.dtype.numpy())
    if image is not source:
        example = evaluate(model, [n for n in model.graph if n in needed], {source.name: example}, [image.name])[
            image.name
        ]
    return not any(size % 2 for size in example.shape[2:])


def _works_on_blocks(model: ir.Model, layer: Linear) -> bool:
    node, kernel = layer.node, layer.kernel
    if node.op_type != "Conv" or kernel.ndim != 4 or kernel.shape[1] != COLOURS or layer.groups > 1:
        return False
    even = [*kernel.shape[2:], *attribute(node, "strides", [1]), *attribute(node, "pads", [])]
    plain = max(attribute(node, "dilations", [1])) == 1 and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    first = not any(nodes.weight(earlier) is not None for earlier in nodes.ancestors(node.inputs[:1]))
    return plain and first and not any(size % 2 for size in even) and _has_even_sides(model, node.inputs[0])


def block_stems(model: ir.Model, floats: Collection[str], calibration: Calibration) -> None:
    """A stem whose window moves by whole 2×2 blocks reads those as 12 channels, which is twice as fast as 3."""
    for layer in filter(None, map(linear, list(model.graph))):
        node = layer.node
        if node.name in floats or node.inputs[0].name not in calibration.ranges or not _works_on_blocks(model, layer):
            continue
        image, kernel = node.inputs[0], layer.kernel
        outputs, _, height, width = kernel.shape
        by_block = kernel.reshape(outputs, COLOURS, height // 2, 2, width // 2, 2).transpose(0, 3, 5, 1, 2, 4)
        layer.write(by_block.reshape(outputs, -1, height // 2, width // 2), layer.bias)
        blocks = nodes.insert(node, "SpaceToDepth", [image], blocksize=2)
        halved = {name: [size // 2 for size in attribute(node, name, [0] * 4)] for name in ("strides", "pads")}
        nodes.become(node, "Conv", [blocks, *node.inputs[1:]], **halved)
        calibration.ranges[blocks.name] = calibration.ranges[image.name]
        if node.name in calibration.moments:
            mean, covariance = calibration.moments[node.name]
            alike = PIXEL_CORRELATION + (1 - PIXEL_CORRELATION) * np.eye(4)
            calibration.moments[node.name] = np.tile(mean, 4), np.kron(alike, covariance)


def part_sums_from_norms(model: ir.Model) -> None:
    """ONNX Runtime's CPU kernel for an Add with its LayerNormalization is slower than the two. It leaves Sum alone."""
    for node in model.graph:
        source = node.inputs[0].producer() if operator(node) == "LayerNormalization" else None
        if source and operator(source) == "Add" and all(value.const_value is None for value in source.inputs):
            source.op_type = "Sum"
