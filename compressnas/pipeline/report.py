"""`report.json`, and the verdict in words."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

from compressnas.devices.base import Identity
from compressnas.graph.storage import from_bytes
from compressnas.latency.timing import Comparison
from compressnas.pipeline.goals import Floor, Goal
from compressnas.pipeline.inspection import frozen_parts
from compressnas.pipeline.job import passes
from compressnas.pipeline.result import TOOL, Result
from compressnas.pipeline.subject import Subject
from compressnas.pipeline.workshop import Candidate
from compressnas.recovery.fidelity import Quality


@dataclass(frozen=True)
class Verdict:
    """What the final checks found. Without a candidate, the original is the result."""

    goal: Goal
    floor: Floor
    candidate: Candidate | None
    timing: Comparison
    quality: Quality
    measured: bool

    @property
    def in_time(self) -> bool:
        return self.goal.load(self.timing) <= 1

    @property
    def status(self) -> str:
        return (
            "missed"
            if not (self.in_time and passes(self.floor, self.quality))
            else "met"
            if self.measured
            else "predicted"
        )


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


def _interface_notes(subject: Subject, candidate: Candidate) -> list[str]:
    before, after = subject.original, from_bytes(candidate.content)
    notes = [f"IR version {before.ir_version} became {after.ir_version}."] * (before.ir_version != after.ir_version)
    for domain, number in after.opset_imports.items():
        if before.opset_imports.get(domain) != number:
            own = sorted({node.op_type for node in after.graph if node.domain == domain})
            notes.append(
                f"Uses {domain}'s {', '.join(own)}." if domain else f"Opset {before.opset_imports['']} became {number}."
            )
    narrowed = [name for name in subject.interface.states if any(n.name == f"{name}.live" for n in after.graph)]
    return notes + [f"The state '{name}' keeps its shape; its removed units come back as zeros." for name in narrowed]


def _frozen(subject: Subject, candidate: Candidate) -> list[dict[str, Any]]:
    latency = candidate.planner.latency
    times = latency.by_slot(candidate.planner.plans.original[None])[0]
    ms = {slot.owner: own for slot, own in zip(latency.layers.slots, times, strict=True) if slot.half is None}
    return frozen_parts(subject, [ms[layer.node.name] / times.sum() for layer in subject.layers])


def _message(verdict: Verdict, metric: str | None, frozen: Sequence[dict[str, Any]]) -> str:
    timing, quality, floor = verdict.timing, verdict.quality, verdict.floor
    how = "measured" if verdict.measured else "predicted by the table, not measured"
    before, after = timing.original_ms.value, timing.latency_ms.value
    speed = f"{after:.3g} ms against {before:.3g} ms, {timing.speedup.value:.2f}x ({how})"
    low, high = quality.interval
    kept = f"fidelity {quality.fidelity:.3f} ({low:.3f} to {high:.3f}, {quality.samples} held-out samples)"
    if quality.score is not None:
        kept += f", {metric} {quality.original_score:.4g} before and {quality.score:.4g} after"
    if not verdict.in_time:
        parts = [
            f"{part['reason']} ({part['fixed_share']:.0%} of the time)"
            for part in frozen
            if part["fixed_share"] >= 0.03
        ]
        named = f" Frozen: {'; '.join(parts[:3])}." if parts else ""
        reachable = f"the lowest reachable latency is {speed}, at {kept}"
        return f"The goal {verdict.goal.label} is out of reach: {reachable}.{named}"
    if verdict.status == "missed":
        limit = (
            f"--min-fidelity {floor.min_fidelity:g}"
            if quality.fidelity < floor.min_fidelity
            else f"--max-drop {floor.max_drop:g}"
        )
        return (
            f"The quality is below {limit}: what is reachable at {speed} is {kept}. "
            "Ask for less speed, give more samples or time, or lower the floor."
        )
    if verdict.candidate is None:
        cause = (
            "already meets the goal" if verdict.goal.limits_latency else "is the fastest found within the quality floor"
        )
        return f"The model {cause} at {before:.3g} ms ({how}), and comes back unchanged."
    return f"The goal is {'met' if verdict.measured else 'predicted to be met'}: {speed}, {kept}."


def result_of(
    verdict: Verdict, subject: Subject, identity: Identity, metric: str | None, facts: dict[str, Any]
) -> Result:
    timing, quality, candidate = verdict.timing, verdict.quality, verdict.candidate
    frozen = _frozen(subject, candidate) if candidate else []
    latency = timing.latency_ms
    report = {
        "tool": TOOL,
        "version": version(TOOL),
        "status": verdict.status,
        "message": _message(verdict, metric, frozen),
        "goal": {"label": verdict.goal.label, **asdict(verdict.goal), **asdict(verdict.floor)},
        "original_ms": timing.original_ms.value,
        "latency_ms": latency.value if verdict.measured else None,
        "latency_interval_ms": [latency.low, latency.high] if verdict.measured else None,
        "predicted_ms": candidate.planner.predicted_ms(candidate.proposal.plan) if candidate else latency.value,
        "speedup": timing.speedup.value,
        "speedup_interval": [timing.speedup.low, timing.speedup.high] if verdict.measured else None,
        "fidelity": quality.fidelity,
        "fidelity_interval": list(quality.interval),
        "metric": metric and {"name": metric, "original": quality.original_score, "result": quality.score},
        "model": subject.name,
        "shapes": subject.shapes,
        "target": identity.model_dump(),
        "changes": _changes(candidate) if candidate else [],
        "interface_changes": _interface_notes(subject, candidate) if candidate else [],
        "frozen": frozen,
        **facts,
    }
    return Result(
        report,
        candidate.content if candidate else subject.content,
        candidate.float_model if candidate else subject.model,
    )


def curve_of(results: Sequence[Result]) -> dict[str, Any]:
    """The trade-off across several goals."""
    keys = ("status", "original_ms", "latency_ms", "predicted_ms", "speedup", "fidelity", "metric")
    points = [
        {"folder": result.report["goal"]["label"], **{key: result.report[key] for key in keys}} for result in results
    ]
    statuses = {result.status for result in results}
    return {
        "tool": TOOL,
        "version": version(TOOL),
        "status": "missed" if "missed" in statuses else statuses.pop(),
        "curve": points,
    }
