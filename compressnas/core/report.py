"""What goes into `report.json`."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from inspect import signature
from typing import Any

from compressnas.core.measuring import Measurer
from compressnas.core.messages import describe
from compressnas.core.model import LoadedModel
from compressnas.core.result import TOOL, Result
from compressnas.core.verifier import Verdict
from compressnas.devices.base import Engine

_POSITIONAL = ("model", "original", "other")
_UNKNOWN = ("original_ms", "latency_ms", "predicted_ms", "speedup", "fidelity", "metric")


def command_line(function: Callable[..., Any], arguments: Mapping[str, Any]) -> str | None:
    """The command that repeats a call; None if it had Python objects that no command can name."""
    words = [TOOL, function.__name__]
    for name, parameter in signature(function).parameters.items():
        value = arguments[name]
        if name in ("progress", "started") or value is parameter.default:
            continue
        parts = list(value) if isinstance(value, list | tuple) else [value]
        if name == "labels" and not isinstance(value, str | os.PathLike):
            return None
        if not all(isinstance(part, str | int | float | os.PathLike) for part in parts):
            return None
        repeated = name in ("shape", "outputs") and all(isinstance(part, str) for part in parts)
        texts = [*map(str, parts)] if repeated else [",".join(map(str, parts))]
        flag = f"--{name.replace('_', '-')}"
        for text in texts if value != parameter.default else ():
            words += [text] if name in _POSITIONAL else [flag] if value is True else [flag, text]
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


def _quality_facts(verdict: Verdict, loaded: LoadedModel) -> dict[str, Any]:
    quality, floor, samples = verdict.quality, verdict.floor, loaded.samples
    if quality is None or samples is None:
        return {}
    outputs: dict[str, dict[str, Any]] = {
        name: {"name": name, "kind": "state", "fidelity": None, "bound": None} for name in loaded.interface.outputs
    }
    for output in quality.outputs:
        bound = output.bound(floor.confidence) if verdict.changed else None
        for name in output.outputs:
            outputs[name] |= {"kind": output.kind, "fidelity": output.fidelity, "bound": bound}
    metric = quality.metric and {
        "name": quality.metric.name,
        "original": quality.metric.original,
        "result": quality.metric.result,
        "drop_bound": quality.metric.drop_bound(floor.confidence) if floor.max_drop is not None else None,
    }
    unshown = not verdict.good_enough and floor.looks_met(quality)
    return {
        "fidelity": quality.fidelity,
        "fidelity_interval": list(quality.interval) if verdict.changed else [quality.fidelity] * 2,
        "fidelity_bound": quality.bound(floor.confidence) if verdict.changed else quality.fidelity,
        "confidence": floor.confidence,
        "outputs": list(outputs.values()),
        "metric": metric,
        "samples": {
            "fit": len(samples.fit),
            "choose": len(samples.choose),
            "verify": quality.samples,
            "independent": quality.independent,
        },
        "samples_needed": floor.samples_needed(quality) if unshown else None,
        "notes": list(samples.notes),
        "differences": [difference.record for difference in verdict.differences],
    }


def result_of(verdict: Verdict, loaded: LoadedModel, measurer: Measurer, facts: dict[str, Any]) -> Result:
    timing, latency = verdict.timing, verdict.timing.latency_ms
    content = verdict.submission.content
    untaught = verdict.changed and content is loaded.content  # A network from a search may have no original.
    report = new_report(
        verdict.status,
        describe(verdict, measurer.percentile),
        goal={"label": verdict.goal.label, **asdict(verdict.goal), **asdict(verdict.floor)},
        original_ms=timing.original_ms.value,
        original_interval_ms=[timing.original_ms.low, timing.original_ms.high] if verdict.measured else None,
        latency_ms=latency.value if verdict.measured else None,
        latency_interval_ms=[latency.low, latency.high] if verdict.measured else None,
        speedup=timing.speedup.value,
        speedup_interval=[timing.speedup.low, timing.speedup.high] if verdict.measured else None,
        original_bytes=None if untaught else len(loaded.content),
        result_bytes=len(content),
        model=loaded.name,
        shapes=loaded.shapes,
    )
    report |= _quality_facts(verdict, loaded) | target_facts(measurer, verdict.engine) | verdict.details | facts
    pictures = [difference.pictures for difference in verdict.differences]
    return Result(report, content, verdict.submission.float_model, verdict.engine, pictures=pictures)


def curve_of(results: Sequence[Result], command: str | None) -> dict[str, Any]:
    """The trade-off across several goals."""
    points = [
        {"folder": result.report["goal"]["label"], **{key: result.report[key] for key in ("status", *_UNKNOWN)}}
        for result in results
    ]
    statuses = [result.status for result in results]
    message = f"{len(statuses) - statuses.count('missed')} of {len(statuses)} goals are within reach."
    return new_report("missed" if "missed" in statuses else statuses[0], message, curve=points, command=command)
