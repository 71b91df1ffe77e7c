"""`report.json`, and the verdict in words."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from inspect import signature
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer
from compressnas.core.model import LoadedModel
from compressnas.core.result import TOOL, Result
from compressnas.devices.base import Engine
from compressnas.latency.timing import Comparison
from compressnas.quality.floor import Floor

if TYPE_CHECKING:
    from compressnas.quality.judge import Judge, Quality

_UNKNOWN = ("original_ms", "latency_ms", "predicted_ms", "speedup", "fidelity", "metric")


@dataclass(frozen=True)
class Verdict:
    """What the final checks found."""

    goal: Goal
    floor: Floor
    content: bytes
    float_model: ir.Model
    timing: Comparison
    quality: "Quality"
    metric: str | None
    measured: bool
    engine: Engine | None = None
    changed: bool = True
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def in_time(self) -> bool:
        return self.goal.load(self.timing) <= 1

    @property
    def status(self) -> str:
        if not (self.in_time and self.floor.passes(self.quality)):
            return "missed"
        return "met" if self.measured else "predicted"


def judged(
    goal: Goal,
    floor: Floor,
    content: bytes,
    float_model: ir.Model,
    timing: Comparison,
    loaded: LoadedModel,
    measurer: Measurer,
    judge: "Judge",
) -> Verdict:
    """Judge the outputs that a timed file gives on the target. If it passes, fetch its engine."""
    assert loaded.samples is not None
    device = measurer.device
    held_out = loaded.samples.verify[: device and device.most_checked]
    quality = judge.assess(measurer.runner(content, loaded.feed, final=True), held_out)
    verdict = Verdict(goal, floor, content, float_model, timing, quality, judge.metric_name, device is not None)
    return (
        replace(verdict, engine=device.engine(content, loaded.feed)) if device and verdict.status == "met" else verdict
    )


def _message(verdict: Verdict, percentile: float | None) -> str:
    timing, quality, floor = verdict.timing, verdict.quality, verdict.floor
    how = "measured" if verdict.measured else "predicted by the table, not measured"
    how += f" at the {percentile:g}th percentile" if percentile else ""
    before, after = timing.original_ms.value, timing.latency_ms.value
    speed = f"{after:.3g} ms against {before:.3g} ms, {timing.speedup.value:.2f}x ({how})"
    low, high = quality.interval
    kept = f"fidelity {quality.fidelity:.3f} ({low:.3f} to {high:.3f}, {quality.samples} held-out samples)"
    if quality.score is not None:
        kept += f", {verdict.metric} {quality.original_score:.4g} before and {quality.score:.4g} after"
    if not verdict.in_time:
        parts = [
            f"{part['reason']} ({part['fixed_share']:.0%} of the time)"
            for part in verdict.details.get("frozen", ())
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
    if not verdict.changed:
        cause = (
            "already meets the goal" if verdict.goal.limits_latency else "is the fastest found within the quality floor"
        )
        return f"The model {cause} at {before:.3g} ms ({how}), and comes back unchanged."
    return f"The goal is {'met' if verdict.measured else 'predicted to be met'}: {speed}, {kept}."


def command_line(function: Callable[..., Any], arguments: Mapping[str, Any]) -> str | None:
    """The command that repeats a call; None if it had Python objects that no command can name."""
    words = [TOOL, function.__name__]
    for name, parameter in signature(function).parameters.items():
        value = arguments[name]
        if name in ("progress", "started") or value is parameter.default:
            continue
        parts = list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(part, str | int | float | os.PathLike) for part in parts):
            return None
        texts = (
            [*map(str, parts)]
            if name == "shape" and all(isinstance(p, str) for p in parts)
            else [",".join(map(str, parts))]
        )
        flag = f"--{name.replace('_', '-')}"
        for text in texts if value != parameter.default else ():
            words += [text] if name == "model" else [flag] if value is True else [flag, text]
    return shlex.join(words)


def new_report(status: str, message: str, **facts: Any) -> dict[str, Any]:
    """The keys that every report has are null until they are known."""
    heading = {"tool": TOOL, "version": version(TOOL), "status": status, "message": message}
    return heading | dict.fromkeys(_UNKNOWN) | {"changes": [], "interface_changes": [], "frozen": []} | facts


def target_facts(measurer: Measurer, engine: Engine | None) -> dict[str, Any]:
    return {
        "target": measurer.identity.model_dump(),
        "device_state": measurer.device.board.state.record() if measurer.device else {},
        "percentile": measurer.percentile or 50,
        "engine": engine and engine.record,
    }


def result_of(verdict: Verdict, loaded: LoadedModel, measurer: Measurer, facts: dict[str, Any]) -> Result:
    timing, quality, latency = verdict.timing, verdict.quality, verdict.timing.latency_ms
    assert loaded.samples is not None
    report = new_report(
        verdict.status,
        _message(verdict, measurer.percentile),
        goal={"label": verdict.goal.label, **asdict(verdict.goal), **asdict(verdict.floor)},
        original_ms=timing.original_ms.value,
        original_interval_ms=[timing.original_ms.low, timing.original_ms.high] if verdict.measured else None,
        latency_ms=latency.value if verdict.measured else None,
        latency_interval_ms=[latency.low, latency.high] if verdict.measured else None,
        speedup=timing.speedup.value,
        speedup_interval=[timing.speedup.low, timing.speedup.high] if verdict.measured else None,
        fidelity=quality.fidelity,
        fidelity_interval=list(quality.interval),
        metric=verdict.metric and {"name": verdict.metric, "original": quality.original_score, "result": quality.score},
        model=loaded.name,
        shapes=loaded.shapes,
        samples={"fit": len(loaded.samples.fit), "choose": len(loaded.samples.choose), "verify": quality.samples},
    )
    report |= target_facts(measurer, verdict.engine) | verdict.details | facts
    return Result(report, verdict.content, verdict.float_model, verdict.engine)


def curve_of(results: Sequence[Result], command: str | None) -> dict[str, Any]:
    """The trade-off across several goals."""
    points = [
        {"folder": own.report["goal"]["label"], **{key: own.report[key] for key in ("status", *_UNKNOWN)}}
        for own in results
    ]
    statuses = [result.status for result in results]
    message = f"{len(statuses) - statuses.count('missed')} of {len(statuses)} goals are within reach."
    return new_report("missed" if "missed" in statuses else statuses[0], message, curve=points, command=command)
