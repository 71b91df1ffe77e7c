"""The parts of a model that cannot narrow, and why."""

from collections.abc import Iterable
from typing import Any

from compressnas.channels.rules import RULES
from compressnas.core.model import LoadedModel
from compressnas.graph import nodes
from compressnas.graph.flow.guard import guard_of
from compressnas.graph.flow.inlining import why_kept
from compressnas.graph.structure import post_processing


def frozen_parts(loaded: LoadedModel, shares: Iterable[float]) -> list[dict[str, Any]]:
    """The layers whose outputs cannot narrow, by reason, the costliest first."""
    coupling, after = loaded.coupling, post_processing(loaded.model)
    narrowing = {value for group in coupling.groups for value, _ in group.places}
    parts: dict[str, dict[str, Any]] = {}
    for layer, share in zip(loaded.layers, shares, strict=True):
        node = layer.node
        reason = "it is post-processing" if node in after else coupling.frozen.get(node.name)
        if why_kept(node) and node not in after:
            reason = f"{node.op_type} '{node.name}' is kept as it is: {why_kept(node)}"
        if reason is None and nodes.operator(node) not in RULES:
            reason = f"{nodes.operator(node)} has no channel rule"
        if reason is not None:
            part = parts.setdefault(reason, {"reason": reason, "layers": [], "latency_share": 0.0, "fixed_share": 0.0})
            part["layers"].append(node.name)
            part["latency_share"] += float(share)
            part["fixed_share"] += float(share) * (layer.inputs.value not in narrowing)
    if guard := guard_of(loaded.model):
        reason = f"the original's layers are kept for other inputs than those on which {guard.words}"
        parts[reason] = {"reason": reason, "layers": list(guard.choices), "latency_share": 0.0, "fixed_share": 0.0}
    return sorted(parts.values(), key=lambda part: -part["latency_share"])
