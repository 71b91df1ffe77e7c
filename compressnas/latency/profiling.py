"""Fill a table from the runtime's own profile of whole models, which times every layer in context."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from compressnas.devices.base import Device, Kernel
from compressnas.graph.runtime import Feed
from compressnas.latency.table import Signature, Table
from compressnas.latency.timing import quiet_rounds

CANDIDATE_STEPS = (1, 2, 4, 8, 16, 32)
STEP_TOLERANCE = 1.1
_TAG = re.compile(r"@(\d+)@")
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Cast", "ReorderInput", "ReorderOutput")


def tag(name: str, layer: int) -> str:
    """Runtimes name a fused kernel after one of its nodes or outputs, so a tag in those names finds its layer."""
    return f"@{layer}@{name}"


def tag_layers(model: ir.Model, layer_of: dict[str, int]) -> None:
    for node in model.graph:
        if node.name in layer_of:
            for value in node.outputs:
                if value.name and not value.is_graph_output():
                    value.name = tag(value.name, layer_of[node.name])
            node.name = tag(node.name, layer_of[node.name])


def layer_times(kernels: Sequence[Kernel], converted: Sequence[bool]) -> np.ndarray:
    """Each layer's share of a run. A conversion is charged to the neighbour that made it necessary."""
    found = [None if k.operator in _CONVERSIONS else _TAG.search(k.name) for k in kernels]
    owners = [int(match[1]) if match else None for match in found]
    following, upcoming = [], None
    for owner in reversed(owners):
        upcoming = upcoming if owner is None else owner
        following.append(upcoming)
    times = np.zeros(len(converted))
    previous = None
    for kernel, owner, after in zip(kernels, owners, reversed(following), strict=True):
        previous = previous if owner is None else owner
        forward = after is not None and (converted[after] or kernel.operator == "ReorderInput")
        charged = after if previous is None or (forward and not converted[previous]) else previous
        times[charged or 0] += kernel.ms
    return times


def profile_variant(
    device: Device, job: tuple[bytes, Feed], signatures: Sequence[Signature], converted: Sequence[bool]
) -> tuple[list[tuple[Signature, float]], float]:
    """The layers' times, which sum to the end-to-end time, and the reference's time beside them."""
    kernels, rounds = device.profile(job, _stack("convolution", 32))
    total, reference = np.median(quiet_rounds(rounds), axis=0)
    times = layer_times(kernels, converted)
    return list(zip(signatures, (times * total / max(times.sum(), 1e-9)).tolist(), strict=True)), float(reference)


def record(table: Table, measured: Sequence[tuple[Signature, float]], reference_ms: float) -> None:
    table.reference_ms = table.reference_ms or reference_ms
    table.add((signature, ms * table.reference_ms / reference_ms) for signature, ms in measured)


@cache
def _stack(family: str, width: int) -> tuple[bytes, Feed]:
    """A few layers of one width; for convolutions, with a depthwise one, which is the fussiest about widths."""
    helper, random = onnx.helper, np.random.default_rng(0)
    layers: list[tuple[str, tuple[int, ...], dict[str, Any]]]
    if family == "convolution":
        shape = [1, width, 20, 20]
        layers = [("Conv", (width, width, 3, 3), {"pads": [1] * 4}), ("Conv", (width, width, 1, 1), {})]
        layers.insert(1, ("Conv", (width, 1, 3, 3), {"pads": [1] * 4, "group": width}))
    else:
        shape, layers = [64, width], [("MatMul", (width, width), {})] * 6
    nodes, weights = [], []
    for index, (op_type, dims, attributes) in enumerate(layers * 2):
        array = random.normal(size=dims) / np.sqrt(np.prod(dims[1:]))
        weights.append(onnx.numpy_helper.from_array(array.astype(np.float32), f"w{index}"))
        nodes.append(helper.make_node(op_type, [f"x{index}", f"w{index}"], [f"x{index + 1}"], **attributes))
    ends = [helper.make_tensor_value_info(f"x{index}", onnx.TensorProto.FLOAT, shape) for index in (0, len(nodes))]
    graph = helper.make_graph(nodes, "stack", ends[:1], ends[1:], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return model.SerializeToString(), {"x0": random.normal(size=shape).astype(np.float32)}


def measure_width_step(device: Device, family: str) -> int:
    """The smallest step whose odd multiples cost about as little for their work as any width does."""
    widths = [64 + step for step in CANDIDATE_STEPS]
    rounds = quiet_rounds(device.time([_stack(family, width) for width in widths], 0.25))
    cost = np.median(rounds, axis=0) / np.square(widths)
    return CANDIDATE_STEPS[int(np.argmax(cost <= STEP_TOLERANCE * cost.min()))]
