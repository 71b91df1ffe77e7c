"""`report.html`: one file that opens offline, made from `report.json` and the pictures of a few samples."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any

from jinja2 import ChainableUndefined, Environment

from compressnas.reporting import plots

type Chart = tuple[str, bytes | None]  # A caption, and an image unless there was too little to draw.
type Pictures = Mapping[str, bytes]  # JPEG files of one sample, by their captions.


def _budget_ms(report: dict[str, Any]) -> float | None:
    goal = report.get("goal", {})
    if not goal.get("speedup"):
        return goal.get("budget_ms")
    # From the measured ratio, which the verdict rests on and which is not quite that of the two medians.
    return (report["latency_ms"] or report["predicted_ms"]) * report["speedup"] / goal["speedup"]


def _latency_and_fidelity(entry: dict[str, Any]) -> tuple[float, float]:
    return entry["latency_ms"] or entry["predicted_ms"], entry["fidelity"]


def _trade_off(report: dict[str, Any]) -> Iterator[Chart]:
    labels = "latency, ms", "fidelity"
    curve = [point for point in map(_latency_and_fidelity, report.get("curve", ())) if None not in point]
    yield "The trade-off across the goals", plots.points([], labels, sorted(curve), ceiling=1)
    if not (tried := report.get("candidates")):
        return
    cloud = [*map(_latency_and_fidelity, tried), (report["original_ms"], 1)]
    drawn = plots.points(cloud, labels, chosen=_latency_and_fidelity(report), budget=_budget_ms(report), ceiling=1)
    yield "The original and the candidates, on the choosing split; the result, on the verifying split", drawn
    cloud = [(candidate["latency_ms"], candidate["predicted_ms"]) for candidate in tried]
    if report["latency_ms"] and len(set(cloud)) > 1:  # The diagonal would make a chart of a single point.
        diagonal = [(ms, ms) for ms in (0, report["original_ms"])]
        chosen = report["latency_ms"], report["predicted_ms"]
        yield "Predicted against measured", plots.points(cloud, ("measured, ms", "predicted, ms"), diagonal, chosen)


def _search(report: dict[str, Any]) -> Iterator[Chart]:
    trials = enumerate(report.get("trials", ()), 1)
    scores = {number: trial["score"] for number, trial in trials if trial["score"] is not None and trial["fits"]}
    best = list(zip(scores, accumulate(scores.values(), max), strict=True))
    yield "Progress: each score, and the best so far", plots.points(list(scores.items()), ("evaluation", "score"), best)
    landscape = report.get("landscape") or {}
    for name, front in landscape.get("pareto", {}).items():
        budget = _budget_ms(report) if name == "latency_ms" else None
        drawn = plots.points(front["sample"], (name, "score"), [point[:2] for point in front["front"]], budget=budget)
        yield f"The Pareto front of score against {name}", drawn
    walk = [(lag**0.5, correlation) for lag, correlation in landscape.get("autocorrelation") or ()]
    yield "Random-walk autocorrelation", plots.points([], ("square root of the steps", "correlation"), walk)
    distances = [point for point in landscape.get("fitness_distance", ()) if point[1] is not None]
    labels = "within this many edits of the best", "correlation"
    yield "Fitness-distance correlation", plots.points([], labels, distances)


def _embedded(image: bytes, kind: str = "svg+xml") -> str:
    """As an image, in which nothing can run."""
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def render(report: dict[str, Any], pictures: Sequence[Pictures] = ()) -> str:
    environment = Environment(autoescape=True, undefined=ChainableUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"embedded": _embedded, "figure": lambda x: "–" if x is None else f"{x:.4g}"}
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8")).render(
        report=report,
        differences=list(zip_longest(report.get("differences", ()), pictures)),
        budget_ms=_budget_ms(report),
        charts=[(caption, image) for caption, image in (*_trade_off(report), *_search(report)) if image],
        drawing=report.get("drawing") and plots.graph(report["drawing"]),
    )
