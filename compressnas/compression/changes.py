"""What a candidate changed in the model, for its report."""

from typing import Any

from compressnas.compression.candidates import Candidate
from compressnas.compression.frozen import frozen_parts
from compressnas.compression.plan_latency import PlanLatency
from compressnas.core.model import LoadedModel
from compressnas.graph.storage import from_bytes
from compressnas.strategies.space import Plan


def _changes(candidate: Candidate) -> list[dict[str, Any]]:
    plans, plan = candidate.planner.plans, candidate.proposal.plan
    live = plans.matters(plan[None])[0]
    changes = [
        {"lever": lever.name, "at": choice.name, "from": choice.levels[0] or None, "to": choice.levels[plan[index]]}
        for lever in plans.levers
        if lever.name != "precision"
        for index, choice in zip(plans.span(lever.name), lever.choices, strict=True)
        if plan[index] and live[index]
    ]
    if precision := plans.precision(plan):
        floats = [plans.choices[index].name for index in plans.span("precision")[1:] if live[index] and not plan[index]]
        changes.append({"lever": "precision", "to": precision, "except": floats})
    return changes


def interface_notes(loaded: LoadedModel, content: bytes) -> list[str]:
    before, after = loaded.original, from_bytes(content)
    notes = [f"IR version {before.ir_version} became {after.ir_version}."] * (before.ir_version != after.ir_version)
    for domain, number in after.opset_imports.items():
        if before.opset_imports.get(domain) != number:
            own = sorted({node.op_type for node in after.graph if node.domain == domain})
            notes.append(
                f"Uses {domain}'s {', '.join(own)}." if domain else f"Opset {before.opset_imports['']} became {number}."
            )
    narrowed = [name for name in loaded.interface.states if any(n.name == f"{name}.live" for n in after.graph)]
    return notes + [f"The state '{name}' keeps its shape; its removed units come back as zeros." for name in narrowed]


def _by_layer(latency: PlanLatency, plan: Plan, unit: float) -> dict[str, tuple[str, float]]:
    """For each of the original's layers that the plan keeps: its widths and precision in words, and its time."""
    listing, found = latency.layers.listing(plan), dict[str, tuple[str, float]]()
    times = dict(zip(map(id, latency.layers.slots), latency.by_slot(plan[None])[0].tolist(), strict=True))
    for slot, own in listing:
        text, ms = found.get(slot.owner, (f"{own.inputs} → " * (own.inputs > 1), 0.0))
        text += f"{own.outputs}" + (" → " if slot.half == 0 else f" at {own.positions}" * (own.positions > 1))
        low = slot.half != 0 and not own.precision.startswith("float")
        found[slot.owner] = text + f", {own.precision}" * low, ms + times[id(slot)] * unit
    return found


def details_of(loaded: LoadedModel, candidate: Candidate) -> dict[str, Any]:
    planner, plan = candidate.planner, candidate.proposal.plan
    original = planner.plans.original
    unit = planner.predicted_ms(original) / planner.latency.one(original)
    before, after = (_by_layer(planner.latency, own, unit) for own in (original, plan))
    kinds = {slot.owner: slot.layer.kind for slot in planner.latency.layers.slots if slot.half is None}
    layers = []
    for name in before | after:
        (was, was_ms), (now, now_ms) = before.get(name, ("absent", 0)), after.get(name, ("removed", 0))
        layers.append({"name": name, "kind": kinds[name], "from": was, "to": now, "from_ms": was_ms, "to_ms": now_ms})
    total = sum(ms for _, ms in before.values())
    return {
        "predicted_ms": planner.predicted_ms(plan),
        "changes": _changes(candidate),
        "interface_changes": interface_notes(loaded, candidate.content),
        "frozen": frozen_parts(loaded, [before[layer.node.name][1] / total for layer in loaded.layers]),
        "layers": layers,
    }
