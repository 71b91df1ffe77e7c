"""What can shrink, what cannot, and why."""

import os
from collections.abc import Iterable
from typing import Any

from compressnas.channels.rules import RULES
from compressnas.devices.opening import open_device
from compressnas.graph import nodes
from compressnas.graph.structure import post_processing, residual_branches
from compressnas.latency import profiling
from compressnas.pipeline.goals import parse_shapes
from compressnas.pipeline.subject import Subject, load_subject


def frozen_parts(subject: Subject, shares: Iterable[float]) -> list[dict[str, Any]]:
    """The layers whose outputs cannot narrow, by reason, the costliest first."""
    coupling, after = subject.coupling, post_processing(subject.model)
    narrowing = {value for group in coupling.groups for value, _ in group.places}
    parts: dict[str, dict[str, Any]] = {}
    for layer, share in zip(subject.layers, shares, strict=True):
        node = layer.node
        reason = "it is post-processing" if node in after else coupling.frozen.get(node.name)
        if reason is None and nodes.operator(node) not in RULES:
            reason = f"{nodes.operator(node)} has no channel rule"
        if reason is not None:
            part = parts.setdefault(reason, {"reason": reason, "layers": [], "latency_share": 0.0, "fixed_share": 0.0})
            part["layers"].append(node.name)
            part["latency_share"] += float(share)
            part["fixed_share"] += float(share) * (layer.inputs.value not in narrowing)
    return sorted(parts.values(), key=lambda part: -part["latency_share"])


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
) -> dict[str, Any]:
    """The model's width groups, residual branches and frozen parts, each with its share of the latency."""
    with open_device(target, threads, batch, ort_library) as device:
        subject = load_subject(model, data, parse_shapes(shape), preprocess, batch=batch)
        measured, _ = profiling.profile_model(device, subject.model, subject.layers, subject.feed)
    latency_ms = sum(ms for _, ms in measured)
    shares = [ms / latency_ms for _, ms in measured]
    share_of = {layer.node.name: float(share) for layer, share in zip(subject.layers, shares, strict=True)}
    return {
        "model": subject.name,
        "shapes": subject.shapes,
        "latency_ms": latency_ms,
        "quantised": subject.quantised,
        "groups": [
            {
                "layers": list(group.producers),
                "units": len(group.units),
                "channels_per_unit": group.channels_per_unit,
                "latency_share": sum(
                    share_of.get(name, 0) for name in {*group.producers, *(r.node for r in group.readers)}
                ),
            }
            for group in subject.coupling.groups
        ],
        "branches": [
            {"join": branch.join, "latency_share": sum(share_of.get(name, 0) for name in branch.nodes)}
            for branch in residual_branches(subject.model, subject.seen)
        ],
        "frozen": frozen_parts(subject, shares),
    }
