"""Score against speed-up on a folder of workloads, beside the peers (the `benchmarks` extra).

python benchmarks/goals.py WORKLOADS --out results/ [--only NAME ...]

A workload is a folder with model.onnx, samples.npz and a labelled test.npz; flickr.npz is an optional second test set.
Each run starts with an empty cache. Rows are appended to results.jsonl as they finish, and a later command on the same
folder takes the original's and the peer's figures from there.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from judging import processor, run_command, score, single_feeds, speedup
from peers import onnx_runtime_int8, onnxsim_pruned

PRUNING = "width,depth"
NO_PRECISION = "width,depth,rank,resolution"
DISTILLING = 0.6  # Of a time limit.


@dataclass(frozen=True)
class Row:
    """A row is one run: a workload, the levers that it may use, and the speed-up and score to reach."""

    workload: str
    levers: str
    speedup: float
    time_limit: str
    goal: float | None
    times_peer: bool = False  # The speed-up is a multiple of the one that int8 gives on this machine.


ROWS = {
    "resnet56-quick": Row("resnet56", PRUNING, 1.5, "90s", 88),
    "resnet18-quick": Row("resnet18", PRUNING, 1.5, "4m", 63),
    "ptb_lstm-quick": Row("ptb_lstm", PRUNING, 2.5, "45s", 1.90),
    "mobilenetv2-quick": Row("mobilenetv2", PRUNING, 1.3, "90s", None),
    "resnet18-twice": Row("resnet18", "all", 2, "10m", 77.5, times_peer=True),
    "resnet50-twice": Row("resnet50", "all", 2, "15m", 82.0, times_peer=True),
    "mobilenetv2-twice": Row("mobilenetv2", "all", 2, "10m", 78.0, times_peer=True),
    "resnet56-twice": Row("resnet56", "all", 2, "10m", 92.2, times_peer=True),
    "resnet56-thrice": Row("resnet56", "all", 3, "10m", 91.0, times_peer=True),
    "ptb_lstm-twice": Row("ptb_lstm", "all", 2, "5m", 1.570, times_peer=True),
    "mobilenetv3": Row("mobilenetv3", "all", 2, "10m", 79.0),
    "resnet18-int8": Row("resnet18", "all", 0.9, "1m", 79.3, times_peer=True),
    "resnet18-float": Row("resnet18", NO_PRECISION, 2.5, "10m", 74.5),
    "resnet18-pruned": Row("resnet18", PRUNING, 1.5, "10m", 69.0),
    "resnet56-pruned": Row("resnet56", PRUNING, 1.5, "5m", 91.0),
    "ptb_lstm-pruned": Row("ptb_lstm", "width", 2.5, "5m", 1.62),
}


def judged(workload: Path, model: Path) -> dict[str, float]:
    original = workload / "model.onnx"
    test = workload / "test.npz"
    second = workload / "flickr.npz"
    figures = {"speedup": 1 if model == original else speedup(original, model, next(single_feeds(test)))}
    figures["score"] = score(model, test)
    if second.exists():
        figures["second_score"] = score(model, second)
    return {name: round(value, 3) for name, value in figures.items()}


def _record(out: Path, row: dict) -> dict:
    row = row | {"processor": processor()}
    print(json.dumps(row), flush=True)
    with (out / "results.jsonl").open("a") as file:
        file.write(json.dumps(row) + "\n")
    return row


def _peer(workload: Path, out: Path) -> dict:
    """ONNX Runtime's int8 model with weights of seven or of eight bits, whichever scores better."""
    known = {"tool": "ONNX Runtime int8", "workload": workload.name, "processor": processor()}
    for row in map(json.loads, (out / "results.jsonl").read_text().splitlines()):
        if known.items() <= row.items():
            return row
    _record(out, {"tool": "original", "workload": workload.name, **judged(workload, workload / "model.onnx")})
    models = [onnx_runtime_int8(workload, out / f"{workload.name}-int{bits}.onnx", bits == 7) for bits in (7, 8)]
    best = min if "lstm" in workload.name else max
    model = best(models, key=lambda model: score(model, workload / "test.npz"))
    return _record(out, known | {"seven_bits": model == models[0], **judged(workload, model)})


def _pruners(row: Row, workload: Path, out: Path, time_limit: str, weights: Path | None) -> None:
    """Each tuned to the row's speed-up. Torch-Pruning distils for as long as compressnas can, at most."""
    from torch_pruning_peer import torch_pruned

    seconds = DISTILLING * float(time_limit[:-1]) * {"s": 1, "m": 60}[time_limit[-1]]
    models = {
        "onnxsim": onnxsim_pruned(workload, out / f"{workload.name}-onnxsim.onnx", row.speedup),
        "Torch-Pruning": torch_pruned(workload, out / f"{workload.name}-pruned.onnx", row.speedup, seconds, weights),
    }
    for tool, model in models.items():
        _record(out, {"tool": tool, "workload": workload.name, "time_limit": time_limit, **judged(workload, model)})


def main(
    workloads: Path,
    out: Annotated[Path, typer.Option()],
    only: Annotated[list[str] | None, typer.Option(help=", ".join(ROWS))] = None,
    time_limit: Annotated[str | None, typer.Option(help="In place of each row's own.")] = None,
    samples: Annotated[Path | None, typer.Option(help="In place of the workload's own.")] = None,
    device: str = "auto",
    strategy: str = "greedy",
    pruners: Annotated[bool, typer.Option(help="Run the pruning peers in our place, on the ResNets' rows.")] = False,
    resnet56_weights: Annotated[Path | None, typer.Option(help="As safetensors, for Torch-Pruning.")] = None,
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.jsonl").touch()
    for name in only or ROWS:
        row = ROWS[name]
        workload = workloads / row.workload
        if pruners:
            if row.levers == PRUNING and row.workload.startswith("resnet"):
                _pruners(row, workload, out, time_limit or row.time_limit, resnet56_weights)
            continue
        peer = _peer(workload, out)
        asked = round(row.speedup * (peer["speedup"] if row.times_peer else 1), 2)
        arguments = ["compress", workload / "model.onnx", "--data", samples or workload / "samples.npz"]
        arguments += ["--out", out / name, "--strategy", strategy]
        arguments += ["--speedup", asked, "--levers", row.levers, "--time-limit", time_limit or row.time_limit]
        with tempfile.TemporaryDirectory() as empty:
            run = run_command([*arguments, "--min-fidelity", 0, "--device", device], Path(empty), out / f"{name}.log")
        figures = {}
        if run["exit"] == 0:
            fidelity = json.loads((out / name / "report.json").read_text())["fidelity"]
            figures = judged(workload, out / name / "model.onnx") | {"fidelity": round(fidelity, 3)}
        _record(
            out,
            {
                "tool": "compressnas",
                "row": name if strategy == "greedy" else f"{name} by {strategy}",
                "workload": row.workload,
                "samples": samples and sum(1 for _ in single_feeds(samples)),
                "asked": asked,
                "goal": row.goal,
                "time_limit": time_limit or row.time_limit,
            }
            | figures
            | run,
        )


if __name__ == "__main__":
    typer.run(main)
