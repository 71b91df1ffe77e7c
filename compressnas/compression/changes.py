"""What a candidate changed in the model, for its report."""

from typing import Any

from compressnas.compression.candidates import Candidate
from compressnas.compression.frozen import frozen_parts
from compressnas.compression.plan_latency import PlanLatency, Slot
from compressnas.compression.plans import Plans
from compressnas.core.model import LoadedModel
from compressnas.graph.flow.guard import SHRUNK, guard_of
from compressnas.graph.nodes import rewrites
from compressnas.graph.storage import from_bytes
from compressnas.latency.layers import FLOAT
from compressnas.latency.table import Signature
from compressnas.strategies.space import Plan


def _changes(plans: Plans, plan: Plan) -> list[dict[str, Any]]:
    matters = plans.matters(plan[None])[0]
    changes = [
        {"lever": "graph", "at": at, "from": was, "to": now} for at, was, now in rewrites(plans.loaded.model.graph)
    ]
    for lever in plans.levers:
        levels = {local: int(plan[index]) for local, index in enumerate(plans.span(lever.name)) if matters[index]}
        changes += lever.changes(levels)
    return changes


def interface_notes(loaded: LoadedModel, content: bytes) -> list[str]:
    before, after = loaded.original, from_bytes(content)
    notes = []
    if before.ir_version != after.ir_version:
        notes.append(f"IR version {before.ir_version} became {after.ir_version}.")
    for domain, number in after.opset_imports.items():
        if before.opset_imports.get(domain) == number:
            continue
        if domain:
            operators = sorted({node.op_type for node in after.graph.all_nodes() if node.domain == domain})
            notes.append(f"Uses {domain}'s {', '.join(operators)}.")
        else:
            notes.append(f"Opset {before.opset_imports['']} became {number}.")
    if guard := guard_of(loaded.model):
        notes.append(f"It is faster where {guard.words}; on other inputs it computes what the original does.")
    names = {node.name.removeprefix(SHRUNK) for node in after.graph.all_nodes()}
    narrowed = [name for name in loaded.interface.states if f"{name}.live" in names]
    return notes + [f"The state '{name}' keeps its shape; its removed units come back as zeros." for name in narrowed]


def _in_words(slot: Slot, signature: Signature) -> str:
    """A layer's widths and precision, as in "32 → 64 at 196, int8". Two factors' words join into one phrase."""
    words = f"{signature.inputs} → " if signature.inputs > 1 and slot.half != 1 else ""
    words += str(signature.outputs)
    if slot.half == 0:
        return f"{words} → "
    if signature.positions > 1:
        words += f" at {signature.positions}"
    return words if signature.precision.startswith(FLOAT) else f"{words}, {signature.precision}"


def _by_layer(latency: PlanLatency, plan: Plan, unit: float) -> dict[str, tuple[str, float]]:
    """For each of the original's layers that the plan keeps: its widths and precision in words, and its time."""
    times = dict(zip(map(id, latency.layers.slots), latency.by_slot(plan[None])[0].tolist(), strict=True))
    found: dict[str, tuple[str, float]] = {}
    for slot, signature in latency.layers.listing(plan):
        words, ms = found.get(slot.owner, ("", 0.0))
        found[slot.owner] = words + _in_words(slot, signature), ms + times[id(slot)] * unit
    return found


def details_of(loaded: LoadedModel, candidate: Candidate) -> dict[str, Any]:
    planner, plan = candidate.planner, candidate.proposal.plan
    original = planner.plans.original
    unit = planner.predicted_ms(original) / planner.latency.one(original)
    before = _by_layer(planner.latency, original, unit)
    after = _by_layer(planner.latency, plan, unit)
    kinds = {slot.owner: slot.layer.kind for slot in reversed(planner.latency.layers.slots)}  # As they were.
    layers = []
    for name in before | after:
        was, was_ms = before.get(name, ("absent", 0))
        now, now_ms = after.get(name, ("removed", 0))
        layers.append({"name": name, "kind": kinds[name], "from": was, "to": now, "from_ms": was_ms, "to_ms": now_ms})
    total = sum(ms for _, ms in before.values())
    return {
        "predicted_ms": planner.predicted_ms(plan),
        "changes": _changes(planner.plans, plan),
        "dropped_levers": planner.plans.still_dropped,
        "interface_changes": interface_notes(loaded, candidate.content),
        "frozen": frozen_parts(loaded, [before[layer.node.name][1] / total for layer in loaded.layers]),
        "layers": layers,
    }
