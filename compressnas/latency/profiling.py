"""Fill a table from the runtime's own profile of whole models, which times every layer in context."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice

import numpy as np
import onnx
import onnx_ir as ir

from compressnas.devices.base import Device, Job, Kernel
from compressnas.graph import nodes
from compressnas.graph.builder import Builder, filler
from compressnas.graph.flow.guard import set_guard
from compressnas.graph.runtime import Feed
from compressnas.graph.storage import to_bytes
from compressnas.latency.layers import Layer
from compressnas.latency.table import Signature, Table, TableFile
from compressnas.latency.timing import median_ms

CANDIDATE_STEPS = (1, 2, 4, 8, 16, 32)
STEP_TOLERANCE = 1.1
NOTICED_DRIFT = 1.12
RETAKING_SECONDS = 0.8
_TAG = re.compile(r"@(\d+)@")

type Taken = tuple[list[tuple[Signature, float]], float]  # The layers' times, and the reference's beside them.


def tag(name: str, layer: int) -> str:
    """Runtimes name a fused kernel after one of its nodes or outputs, so a tag in those names finds its layer."""
    return f"@{layer}@{name}"


def tag_layers(model: ir.Model, layer_of: dict[str, int]) -> None:
    """Make a model ready for the profiler. Its guard goes, since some profilers show an If as one kernel."""
    set_guard(model, None)
    for node in model.graph:
        if node.name in layer_of:
            for value in node.outputs:
                if value.name and not value.is_graph_output():
                    value.name = tag(value.name, layer_of[node.name])
            node.name = tag(node.name, layer_of[node.name])


def _named_layers(kernel: Kernel) -> list[int]:
    return [] if kernel.conversion else sorted({int(layer) for layer in _TAG.findall(kernel.name)})


def _layers_of_kernels(kernels: Sequence[Kernel], converted: Sequence[bool]) -> Iterator[list[int]]:
    """For each kernel, the layers that pay for it."""
    named = [_named_layers(kernel) for kernel in kernels]
    unnamed = set(range(len(converted))).difference(*named)
    before = None
    for index, (kernel, layers) in enumerate(zip(kernels, named, strict=True)):
        after = next((later[0] for later in islice(named, index + 1, None) if later), None)
        covered = set(layers)
        if kernel.region:  # It also holds the layers around it that no kernel names.
            neighbours = [-1 if before is None else before, len(converted) if after is None else after]
            ends = layers if len(layers) > 1 else layers + neighbours
            covered |= unnamed.intersection(range(min(ends), max(ends)))
        if covered:
            yield sorted(covered)
        elif before is None or after is None:
            yield [before or after or 0]
        else:  # A conversion is charged to the neighbour that made it necessary.
            forward = (converted[after] or kernel.serves_next) and not converted[before]
            yield [after if forward else before]
        if layers:
            before = layers[-1]


def layer_times(kernels: Sequence[Kernel], converted: Sequence[bool], work: Sequence[float] = ()) -> np.ndarray:
    """Each layer's share of a run. A kernel of several layers is shared out by their `work`, or else evenly."""
    weights = np.array(work, float) if work else np.ones(len(converted))
    times = np.zeros(len(converted))
    for kernel, layers in zip(kernels, _layers_of_kernels(kernels, converted), strict=True):
        times[layers] += kernel.ms * weights[layers] / weights[layers].sum()
    return times


def profile_variant(device: Device, job: Job, signatures: Sequence[Signature], converted: Sequence[bool]) -> Taken:
    """The layers' times sum to the end-to-end time."""
    kernels, taken = device.profile(job, reference())
    total_ms, reference_ms = (float(median_ms(rounds)[0]) for rounds in taken)
    times = layer_times(kernels, converted, [signature.work for signature in signatures])
    return list(zip(signatures, (times * total_ms / max(times.sum(), 1e-9)).tolist(), strict=True)), reference_ms


def profile_model(device: Device, model: ir.Model, layers: Sequence[Layer], feed: Feed) -> Taken:
    """`profile_variant` for a canonical model as it is."""
    model = nodes.copy(model)
    tag_layers(model, {name: index for index, layer in enumerate(layers) for name in layer.members})
    signatures = [layer.signature() for layer in layers]
    return profile_variant(device, (to_bytes(model), feed), signatures, [False] * len(layers))


def undisturbed(take: Callable[[], Taken], table: Table) -> Taken:
    """Take again for a while if the reference shows that something slows the device, which is seldom for long."""
    deadline = time.monotonic() + RETAKING_SECONDS
    best = take()
    while best[1] > NOTICED_DRIFT * (table.reference_ms or np.inf) and time.monotonic() < deadline:
        best = min(best, take(), key=lambda taken: taken[1])
    return best


def record(table: Table, measured: Sequence[tuple[Signature, float]], reference_ms: float) -> float:
    """The table keeps to the device at its quickest, and so does the total that is returned.

    A drift within the reference's own noise is left alone.
    """
    drift = reference_ms / (table.reference_ms or reference_ms)
    if table.reference_ms is None or drift < 1 / NOTICED_DRIFT:
        table.entries = [entry.scaled(drift) for entry in table.entries]
        table.reference_ms = reference_ms
    measured = [(signature, ms / drift if drift > NOTICED_DRIFT else ms) for signature, ms in measured]
    table.add(measured)
    return sum(ms for _, ms in measured)


def _add_stack(add: Builder, family: str, width: int) -> str:
    """A few layers of one width; for convolutions, with a depthwise one, which is the fussiest about widths."""
    x = add.input(filler(*((1, width, 20, 20) if family == "convolution" else (64, width)), fan=1))
    for _ in range(2 if family == "convolution" else 12):
        if family == "convolution":
            x = add("Conv", x, filler(width, width, 3, 3), pads=[1] * 4)
            x = add("Conv", x, filler(width, 1, 3, 3), pads=[1] * 4, group=width)
            x = add("Conv", x, filler(width, width, 1, 1))
        else:
            x = add("MatMul", x, np.eye(width, dtype=np.float32) + filler(width, width) / 4)
    return x


@cache
def stacks(family: str, *widths: int) -> Job:
    add = Builder()
    outputs = []
    for index, width in enumerate(widths):
        add.prefix = tag("", index)
        outputs.append(_add_stack(add, family, width))
    return onnx.shape_inference.infer_shapes(add.model(*outputs)).SerializeToString(), add.feed


def reference() -> Job:
    return stacks("convolution", 32)


def time_widths(device: Device, family: str, widths: Sequence[int]) -> np.ndarray:
    if device.capabilities.slow_builds:  # Side by side in one model, for the sake of one build.
        return layer_times(device.profile(stacks(family, *widths), reference())[0], [False] * len(widths))
    return median_ms(device.time([stacks(family, width) for width in widths], 0.04 * len(widths)))


def measure_width_step(device: Device, family: str) -> int:
    """The smallest step whose odd multiples cost about as little for their work as any width does."""
    widths = [64 + step for step in CANDIDATE_STEPS]
    cost = time_widths(device, family, widths) / np.square(widths)
    return CANDIDATE_STEPS[int(np.argmax(cost <= STEP_TOLERANCE * cost.min()))]


def measure_steps(device: Device, file: TableFile) -> None:
    for family in ("convolution", "matrix"):
        if family not in file.table.width_steps:
            step = measure_width_step(device, family)
            with file as table:
                table.width_steps.setdefault(family, step)
