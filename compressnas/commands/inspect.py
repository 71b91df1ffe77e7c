"""What can shrink, what cannot, and why."""

import os
from typing import Any

from compressnas.compression.frozen import frozen_parts
from compressnas.core.goals import parse_shapes
from compressnas.core.model import load_model
from compressnas.devices.opening import open_device
from compressnas.graph.structure import residual_branches
from compressnas.latency import profiling


def inspect(
    model: Any,
    *,
    target: str | os.PathLike[str] = "local",
    threads: int | None = None,
    batch: int | None = None,
    ort_library: str | os.PathLike[str] | None = None,
    data: Any = None,
    shape: Any = None,
    preprocess: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    outputs: Any = None,
) -> dict[str, Any]:
    """The kinds of the model's outputs, and its width groups, branches and frozen parts with their shares of time."""
    with open_device(target, threads, batch, ort_library) as device:
        loaded = load_model(
            model, data, parse_shapes(shape), preprocess, batch=batch, outputs=outputs, tokenizer=tokenizer
        )
        measured, _ = profiling.profile_model(device, loaded.model, loaded.layers, loaded.feed)
    latency_ms = sum(ms for _, ms in measured)
    shares = [ms / latency_ms for _, ms in measured]
    share_of = {layer.node.name: float(share) for layer, share in zip(loaded.layers, shares, strict=True)}
    return {
        "model": loaded.name,
        "shapes": loaded.shapes,
        "latency_ms": latency_ms,
        "quantised": loaded.quantised,
        "outputs": [{"name": name, "kind": kind.name} for name, kind in loaded.kinds.items()],
        "groups": [
            {
                "layers": list(group.producers),
                "units": len(group.units),
                "channels_per_unit": group.channels_per_unit,
                "latency_share": sum(
                    share_of.get(name, 0) for name in {*group.producers, *(r.node for r in group.readers)}
                ),
            }
            for group in loaded.coupling.groups
        ],
        "branches": [
            {"join": branch.join, "latency_share": sum(share_of.get(name, 0) for name in branch.nodes)}
            for branch in residual_branches(loaded.model, loaded.seen)
        ],
        "frozen": frozen_parts(loaded, shares),
    }
