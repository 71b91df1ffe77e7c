"""Score against speed-up for every tool, from the rows that goals.py recorded.

python benchmarks/plot.py results/results.jsonl docs/score-against-speedup.svg
"""

import json
from pathlib import Path

import typer
from matplotlib import rcParams
from matplotlib.figure import Figure

MARKERS = {"compressnas": "o", "ONNX Runtime int8": "s", "Torch-Pruning": "^", "onnxsim": "v", "original": "*"}


def main(results: Path, out: Path) -> None:
    rows = map(json.loads, results.read_text().splitlines())
    latest = {(row["tool"], row["workload"], row.get("row")): row for row in rows if "score" in row}
    workloads = sorted({workload for _, workload, _ in latest})
    rcParams["svg.fonttype"] = "none"
    figure = Figure((11, 6), layout="constrained")
    for axes, workload in zip(figure.subplots(2, -(-len(workloads) // 2)).flat, workloads, strict=False):
        for tool, marker in MARKERS.items():
            runs = [row for row in latest.values() if (row["tool"], row["workload"]) == (tool, workload)]
            axes.plot([row["speedup"] for row in runs], [row["score"] for row in runs], marker, label=tool)
        goals = [row for row in latest.values() if row["workload"] == workload and row.get("goal")]
        axes.plot([row["speedup"] for row in goals], [row["goal"] for row in goals], "k_", label="goal")
        unit = "bits a character" if "lstm" in workload else "top-1"
        axes.set(title=workload, xlabel="measured speed-up", ylabel=unit)
        axes.yaxis.set_inverted("lstm" in workload)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(out, metadata={"Date": None} if out.suffix == ".svg" else None)


if __name__ == "__main__":
    typer.run(main)
