"""Rewrite the tables of docs/benchmarks.md that come from benchmarks/results.jsonl, and draw them.

python benchmarks/tables.py

results.jsonl holds the rows that goals.py recorded. Of several runs with the same settings, the last counts.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from goals import ROWS
from matplotlib import rcParams
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
RESULTS = Path(__file__).parent / "results.jsonl"
PEER = "ONNX Runtime int8"
MARKERS = {"compressnas": "o", PEER: "s", "original": "*"}
CURVE = "resnet56-thrice"
CURVE_SAMPLES = 10_000  # Those of that row's workload.
DEFAULT_FLOOR = 0.9


def latest_runs() -> list[dict]:
    runs = map(json.loads, RESULTS.read_text().splitlines())
    settings = ("tool", "workload", "row", "time_limit", "samples")
    return list({tuple(map(run.get, settings)): run for run in runs if "score" in run}.values())


def is_as_defined(run: dict) -> bool:
    return run.get("row") in ROWS and run["time_limit"] == ROWS[run["row"]].time_limit and not run["samples"]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def scores(run: dict) -> str:
    return "; ".join(f"{run[key]:g}" for key in ("score", "second_score") if key in run)


def row_table(runs: list[dict]) -> str:
    others = {(run["tool"], run["workload"]): run for run in runs}
    ours = {run["row"]: run for run in runs if is_as_defined(run)}
    rows = []
    for run in (ours[name] for name in ROWS if name in ours):
        original, peer = (others[tool, run["workload"]] for tool in ("original", PEER))
        rows.append(
            (
                f"`{run['row']}`",
                scores(original),
                f"{peer['speedup']:.2f}x at {scores(peer)}",
                f"{run['asked']:.2f}x",
                f"{run['speedup']:.2f}x at {scores(run)}",
                f"{run['fidelity']:.3f}" + ("" if run["fidelity"] >= DEFAULT_FLOOR else ", refused"),
                f"{run['seconds']:.0f} s of {run['time_limit']}",
                f"{run['peak_gb']:.1f} GB",
            )
        )
    return markdown(("Row", "Original", PEER, "Asked", "Result", "Fidelity", "Time", "Memory"), rows)


def curve_table(runs: list[dict]) -> str:
    points = {
        (run["samples"] or CURVE_SAMPLES, int(run["time_limit"].removesuffix("m"))): run
        for run in runs
        if run.get("row") == CURVE
    }
    rows = [
        (f"{samples:,}", f"{minutes} min", f"{run['speedup']:.2f}x", scores(run), f"{run['fidelity']:.3f}")
        for (samples, minutes), run in sorted(points.items())
    ]
    return markdown(("Samples", "Time limit", "Speed-up", "Top-1", "Fidelity"), rows)


def draw(runs: list[dict], out: Path) -> None:
    workloads = sorted({run["workload"] for run in runs})
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "compressnas"})
    figure = Figure((11, 6), layout="constrained")
    for axes, workload in zip(figure.subplots(2, -(-len(workloads) // 2)).flat, workloads, strict=False):
        for tool, marker in MARKERS.items():
            shown = [run for run in runs if (run["tool"], run["workload"]) == (tool, workload)]
            shown = [run for run in shown if "row" not in run or is_as_defined(run)]
            axes.plot([run["speedup"] for run in shown], [run["score"] for run in shown], marker, label=tool)
        unit = "bits a character" if "lstm" in workload else "top-1"
        axes.set(title=workload, xlabel="measured speed-up", ylabel=unit)
        axes.yaxis.set_inverted("lstm" in workload)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(MARKERS))
    figure.savefig(out, metadata={"Date": None})


def main() -> None:
    runs, page = latest_runs(), DOCS / "benchmarks.md"
    text = page.read_text()
    for name, table in (("rows", row_table(runs)), ("curves", curve_table(runs))):
        text = re.sub(rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1\n{table}\n\n\2", text, count=1, flags=re.DOTALL)
    page.write_text(text)
    draw(runs, DOCS / "score-against-speedup.svg")


if __name__ == "__main__":
    main()
