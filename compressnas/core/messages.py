"""A verdict in words."""

from typing import TYPE_CHECKING

from compressnas.core.verifier import Verdict
from compressnas.quality.floor import Floor

if TYPE_CHECKING:
    from compressnas.quality.judge import Quality

NOTABLE_SHARE = 0.03  # Of the time, from which a frozen part is named.


def _how_timed(verdict: Verdict, percentile: float | None) -> str:
    how = "measured" if verdict.measured else "predicted by the table, not measured"
    return f"{how} at the {percentile:g}th percentile" if percentile else how


def describe_quality(quality: Quality, floor: Floor) -> str:
    evidence = f"{100 * floor.confidence:g}% confidence"
    text = f"fidelity {quality.fidelity:.3f} (at least {quality.bound(floor.confidence):.3f} with {evidence}, "
    text += f"from {quality.independent} independent held-out samples)"
    if quality.metric is not None:
        text += f", {quality.metric.name} {quality.metric.original:.4g} before and {quality.metric.result:.4g} after"
        if floor.max_drop is not None:
            text += f" (a drop of at most {quality.metric.drop_bound(floor.confidence):.3g})"
    return text


def _limit(quality: Quality, floor: Floor) -> str:
    """The option that is not met."""
    by_fidelity = Floor(floor.min_fidelity, None, floor.confidence)
    if floor.max_drop is None or not by_fidelity.is_shown(quality):
        return f"--min-fidelity {floor.min_fidelity:g}"
    return f"--max-drop {floor.max_drop:g}"


def _where_damaged(quality: Quality, floor: Floor) -> str:
    for output in quality.outputs:
        least, name = floor.least_fidelity(output, quality), f"'{output.outputs[0]}' ({output.kind})"
        if output.ceiling < least and output.ceiling <= output.fidelity < output.errors.kept:
            return f" Some classes or channels of {name} are lost."
        if output.elsewhere < least <= output.fidelity:
            return f" On the samples that were not held out, {name} has a fidelity of only {output.elsewhere:.3f}."
        if output.fidelity < least and len(quality.outputs) > 1:
            return f" The output that falls short is {name}."
    return ""


def describe_shortfall(quality: Quality, floor: Floor) -> tuple[str, str]:
    """Why the floor is not shown, as the start of a sentence, and whole sentences on what would show it."""
    limit = _limit(quality, floor)
    if not floor.looks_met(quality):
        return f"The quality is below {limit}", _where_damaged(quality, floor)
    unshown = f"The samples cannot show that the quality is within {limit}"
    for output in quality.outputs:
        if output.lacking and floor.least_fidelity(output, quality) > 0:
            return unshown, f" For '{output.outputs[0]}', {output.lacking}; add samples of every sort."
    needed = floor.samples_needed(quality)
    if needed is None:
        return unshown, " It is too near the floor for more samples to help."
    return unshown, f" It would take about {needed} independent samples like these."


def _frozen_parts(verdict: Verdict) -> str:
    parts = [
        f"{part['reason']} ({part['fixed_share']:.0%} of the time)"
        for part in verdict.details.get("frozen", ())
        if part["fixed_share"] >= NOTABLE_SHARE
    ]
    return f" Frozen: {'; '.join(parts[:3])}." if parts else ""


def _allowed_speedup(verdict: Verdict) -> str:
    allowed = verdict.details.get("allowed_speedup")
    if allowed is None:
        return ""
    if allowed <= 1:
        return " On these samples the floor allows no speed-up."
    return f" By estimate, the floor allows --speedup {allowed:g}."


def _speed(verdict: Verdict, percentile: float | None) -> str:
    timing = verdict.timing
    times = f"{timing.latency_ms.value:.3g} ms against {timing.original_ms.value:.3g} ms"
    return f"{times}, {timing.speedup.value:.2f}x ({_how_timed(verdict, percentile)})"


def describe_comparison(verdict: Verdict, name: str, percentile: float | None) -> str:
    """Of a model that the user brought."""
    assert verdict.quality is not None
    text = f"{name} takes {_speed(verdict, percentile)}, at {describe_quality(verdict.quality, verdict.floor)}."
    if verdict.fault:
        return f"{text} It is no drop-in replacement: {verdict.fault}."
    if verdict.good_enough:
        return f"{text} That is within the floor."
    cause, advice = describe_shortfall(verdict.quality, verdict.floor)
    return f"{text} {cause}.{advice}"


def describe(verdict: Verdict, percentile: float | None) -> str:
    timing = verdict.timing
    quality = verdict.quality
    floor = verdict.floor
    how = _how_timed(verdict, percentile)
    before, after = timing.original_ms.value, timing.latency_ms.value
    if quality is None:
        return f"The model takes {after:.3g} ms ({how}), and the target's outputs match the ONNX file's."
    speed = _speed(verdict, percentile)
    kept = describe_quality(quality, floor)
    if not verdict.in_time:
        reachable = f"the lowest reachable latency is {speed}, at {kept}"
        advice = _frozen_parts(verdict) + _allowed_speedup(verdict)
        return f"The goal {verdict.goal.label} is out of reach: {reachable}.{advice}"
    if verdict.fault:
        return f"The result is no drop-in replacement: {verdict.fault}. Leave out a lever with --levers."
    if verdict.status == "missed":
        cause, advice = describe_shortfall(quality, floor)
        return (
            f"{cause}: what is reachable at {speed} is {kept}.{advice}{_allowed_speedup(verdict)} "
            "Ask for less speed, give more samples or time, or lower the floor."
        )
    if not verdict.changed:
        cause = (
            "already meets the goal" if verdict.goal.limits_latency else "is the fastest shown to be within the floor"
        )
        needed = verdict.details.get("samples_needed")
        advice = f" To show that a faster one is, it would take about {needed} independent samples." if needed else ""
        return f"The model {cause} at {before:.3g} ms ({how}), and comes back unchanged.{advice}"
    return f"The goal is {'met' if verdict.measured else 'predicted to be met'}: {speed}, {kept}."
