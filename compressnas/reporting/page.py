"""`report.html`: one file that opens offline, made from `report.json` alone."""

import base64
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import ChainableUndefined, Environment

from compressnas.reporting import plots

Chart = tuple[str, bytes]


def _budget_ms(report: dict[str, Any]) -> float | None:
    goal = report.get("goal", {})
    if not goal.get("speedup"):
        return goal.get("budget_ms")
    # From the measured ratio, which the verdict rests on and which is not quite that of the two medians.
    return (report["latency_ms"] or report["predicted_ms"]) * report["speedup"] / goal["speedup"]


def _trade_off(report: dict[str, Any]) -> Iterator[Chart]:
    def pair(own: dict[str, Any]) -> tuple[float, float]:
        return own["latency_ms"] or own["predicted_ms"], own["fidelity"]

    labels = "latency, ms", "fidelity"
    if curve := report.get("curve"):
        yield "The trade-off across the goals", plots.points([], labels, sorted(map(pair, curve)))
    if tried := report.get("candidates"):
        cloud = [*map(pair, tried), (report["original_ms"], 1)]
        caption = "The original and the candidates, on the choosing split; the result, on the verifying split"
        yield caption, plots.points(cloud, labels, chosen=pair(report), budget=_budget_ms(report))
    if tried and report["latency_ms"]:
        cloud = [(own["latency_ms"], own["predicted_ms"]) for own in tried]
        span = [(own, own) for own in (0, report["original_ms"])]
        chosen = report["latency_ms"], report["predicted_ms"]
        yield "Predicted against measured", plots.points(cloud, ("measured, ms", "predicted, ms"), span, chosen)


def _search(report: dict[str, Any]) -> Iterator[Chart]:
    trials = [(number, own) for number, own in enumerate(report.get("trials", ()), 1) if own["score"] is not None]
    if fitting := [(number, own["score"]) for number, own in trials if own["fits"]]:
        best = list(
            zip([number for number, _ in fitting], accumulate((score for _, score in fitting), max), strict=True)
        )
        yield "Progress: each score, and the best so far", plots.points(fitting, ("evaluation", "score"), best)
    landscape = report.get("landscape") or {}
    for name, front in landscape.get("pareto", {}).items():
        budget = _budget_ms(report) if name == "latency_ms" else None
        drawn = plots.points(front["sample"], (name, "score"), [own[:2] for own in front["front"]], budget=budget)
        yield f"The Pareto front of score against {name}", drawn
    if walk := landscape.get("autocorrelation"):
        line = [(lag**0.5, own) for lag, own in walk]
        yield "Random-walk autocorrelation", plots.points([], ("square root of the steps", "correlation"), line)
    if distances := [own for own in landscape.get("fitness_distance", ()) if own[1] is not None]:
        labels = "within this many edits of the best", "correlation"
        yield "Fitness-distance correlation", plots.points([], labels, distances)


def _embedded(svg: bytes) -> str:
    """As an image, in which nothing can run."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def render(report: dict[str, Any]) -> str:
    environment = Environment(autoescape=True, undefined=ChainableUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"embedded": _embedded, "figure": lambda x: "–" if x is None else f"{x:.4g}"}
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8")).render(
        report=report,
        budget_ms=_budget_ms(report),
        charts=[*_trade_off(report), *_search(report)],
        drawing=report.get("drawing") and plots.graph(report["drawing"]),
    )
