"""Remove the nodes that only add and drop axes of size 1. In a small model, each costs as much as a layer."""

from itertools import accumulate
from typing import Any

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.linear import linear
from compressnas.graph.nodes import attribute, constant, insert, listed_axes, operator, sole_user, with_axis
from compressnas.graph.proofs import proven_sizes
from compressnas.graph.runtime import Feed, Trace, trace

_REDUCING = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
_UNARY = ("Cast", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "Softplus")


def drop_unit_axes(model: ir.Model, feed: Feed, seen: Trace) -> bool:
    """In place. Returns whether anything changed, which leaves `seen` out of date."""
    graph = model.graph
    idle = [node for node in graph if operator(node) in _REDUCING and _reduces_nothing(model, node, seen)]
    sunk = [_sink_past_pointwise(node, seen) for node in list(graph) if operator(node) == "Unsqueeze"]
    if not idle and not any(sunk):
        return False
    for node in idle:
        if attribute(node, "keepdims", 1):
            nodes.become(node, "Identity", node.inputs[:1])
        else:
            nodes.supersede(node.outputs[0], with_axis(node, "Squeeze", node.inputs[0], *listed_axes(node)))
    nodes.remove_unused(graph)
    seen = trace(model, feed)
    ends = [node for node in graph if _moves_axes(node) and not _moves_axes(sole_user(node.outputs[0]))]
    for node in reversed(ends):
        _merge_chain(node, seen)
    return True


def _reduces_nothing(model: ir.Model, node: ir.Node, seen: Trace) -> bool:
    source, axes = node.inputs[0], listed_axes(node)
    if not axes or (min(axes) < 0 and nodes.opset(model.graph) < 11):  # An older Squeeze counts only from the front.
        return False
    if source.name not in seen.floats or any(seen.shape(source)[axis] != 1 for axis in axes):
        return False
    sizes = proven_sizes(model, source)
    return bool(sizes) and all(sizes[axis] == 1 for axis in axes)


def _is_pointwise(node: ir.Node | None) -> bool:
    layer = linear(node) if operator(node) == "Conv" else None
    return bool(layer and layer.groups == 1 and layer.kernel.shape[2:] == (1,) and not any(attribute(node, "pads", ())))


def _sink_past_pointwise(widening: ir.Node, seen: Trace) -> bool:
    """A 1-wide convolution of rows that were given a length of 1 is a Gemm of those rows."""
    if listed_axes(widening) not in ([2], [-1]) or len(seen.shape(widening.inputs[0])) != 2:
        return False
    chain = [widening]
    while operator(user := sole_user(chain[-1].outputs[0])) in _UNARY or _is_pointwise(user):
        chain.append(user)
    if not any(map(_is_pointwise, chain)):
        return False
    rows = widening.inputs[0]
    for node in chain[1:]:
        if layer := linear(node):
            kernel = constant(node.inputs[1])[:, :, 0]
            rows = _in_place_of(node, "Gemm", [rows, kernel, layer.bias.astype(kernel.dtype)], transB=1)
        else:
            rows = _in_place_of(node, node.op_type, [rows], **{k: attr.value for k, attr in node.attributes.items()})
    nodes.supersede(chain[-1].outputs[0], with_axis(chain[-1], "Unsqueeze", rows, 2))
    return True


def _in_place_of(node: ir.Node, op_type: str, inputs: list[ir.Value | np.ndarray], **attributes: Any) -> ir.Value:
    value = insert(node, op_type, inputs, **attributes)
    value.producer().name, node.name = node.name, value.producer().name
    return value


def _moves_axes(node: ir.Node | None) -> bool:
    return operator(node) in ("Squeeze", "Unsqueeze") and bool(listed_axes(node))


def _merge_chain(last: ir.Node, seen: Trace) -> None:
    """Squeezes and Unsqueezes in a row become one node or none, where they undo each other."""
    chain = [last]
    while _moves_axes(chain[0].inputs[0].producer()) and sole_user(chain[0].inputs[0]):
        chain.insert(0, chain[0].inputs[0].producer())
    source = chain[0].inputs[0]
    rank = len(seen.shape(source))
    origins: list[int | None] = [*range(rank)]  # For each axis, the source's that it is.
    for node in chain:
        listed = listed_axes(node)
        if node.op_type == "Squeeze":
            origins = [origin for at, origin in enumerate(origins) if not {at, at - len(origins)} & set(listed)]
        else:
            for at in sorted(axis % (len(origins) + len(listed)) for axis in listed):
                origins.insert(at, None)
    dropped = _by_gap([axis in origins for axis in range(rank)])
    added = _by_gap([origin is not None for origin in origins])
    # An axis that goes and one that comes between the same two others are the same.
    dropping = [axis for gap, axis in dropped.items() if gap not in added]
    adding = [axis for gap, axis in added.items() if gap not in dropped]
    if len(chain) == 1 or (dropping and adding):
        return
    if dropping or adding:
        result = with_axis(last, "Squeeze" if dropping else "Unsqueeze", source, *dropping, *adding)
    else:
        result = insert(last, "Identity", [source])
    nodes.supersede(last.outputs[0], result)


def _by_gap(staying: list[bool]) -> dict[tuple[int, int], int]:
    """The other axes, keyed by how many staying axes come before them, and by their place in that gap."""
    gaps = list(accumulate(staying))
    others = [axis for axis, stays in enumerate(staying) if not stays]
    places = [gaps[axis] for axis in others]
    return {(gaps[axis], places[:at].count(gaps[axis])): axis for at, axis in enumerate(others)}
