"""Faults that take too long for the tests, on the digits example (python -m compressnas.example FOLDER).

python benchmarks/faults.py kills FOLDER     kill each long command at random moments, then let it finish
python benchmarks/faults.py shared FOLDER    two runs at once, with one cache and one output folder
python benchmarks/faults.py busy MODEL SMALLER    verdicts beside a busy process on the same core
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import typer

from compressnas.core.goals import Goal
from compressnas.core.measuring import open_measurer
from compressnas.core.model import load_model
from compressnas.latency.table import read_table

app = typer.Typer()


def check_whole(folder: Path) -> None:
    for table in (*folder.glob("cache/tables/*.json"), *folder.glob("table.json")):
        read_table(table)
    for model in (*folder.glob("out/model.onnx"), *folder.glob("out/previous/model.onnx")):
        onnx.checker.check_model(model)
        assert json.loads(model.with_name("report.json").read_text())["status"] == "met"


@app.command()
def kills(digits: Path, count: int = 20, only: str = "compress,profile,search") -> None:
    model = digits.resolve() / "model.onnx"
    data = digits.resolve() / "samples.npz"
    random = np.random.default_rng(0)
    searching = ["--evaluations=16", "--steps=5", "--epochs=1", "--out=out"]
    lines = [
        ["compress", model, "--data", data, "--speedup", "2", "--time-limit", "10s", "--out", "out"],
        ["profile", model, "--out", "table.json"],
        ["search", "--space", "nb201", "--data", data, "--teacher", model, *searching],
    ]
    for line in (words for words in lines if words[0] in only):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "compressnas", *line]
            options = {"cwd": folder, "env": os.environ | {"COMPRESSNAS_CACHE": f"{folder}/cache"}}
            options |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
            killed = 0
            while killed < count:
                with subprocess.Popen(command, **options) as run:
                    try:
                        assert run.wait(random.uniform(1, 4 if line[0] == "profile" else 9)) == 0
                        shutil.rmtree(Path(folder, "cache"))  # It finished, so the next run starts anew.
                        Path(folder, "table.json").unlink(missing_ok=True)
                    except subprocess.TimeoutExpired:
                        os.killpg(run.pid, 9)
                        killed += 1
                check_whole(Path(folder))
            status = subprocess.run(command, **options).returncode
            check_whole(Path(folder))
            print(f"{line[0]}: {killed} kills, then exit {status}", flush=True)


@app.command()
def shared(digits: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        line = [
            sys.executable,
            "-m",
            "compressnas",
            "compress",
            digits / "model.onnx",
            "--data",
            digits / "samples.npz",
        ]
        environment = os.environ | {"COMPRESSNAS_CACHE": f"{folder}/cache"}
        lines = ([*line, f"--speedup={goal}", "--time-limit=15s", f"--out={folder}/out"] for goal in (2, 3))
        runs = [subprocess.Popen(words, env=environment) for words in lines]
        print("exits", [run.wait() for run in runs])
        check_whole(Path(folder))


@app.command()
def busy(original: Path, smaller: Path, runs: int = 30) -> None:
    """The goal is 4% beyond what `smaller` reaches on a quiet machine, so every `met` is a false one."""
    loaded = load_model(original)
    content = smaller.read_bytes()
    os.sched_setaffinity(0, {0})
    with open_measurer("local", None, None, None, None, None) as measurer:
        # A virtual machine's host is not always quiet, so the baseline is the look at which the original was quickest.
        looks = [measurer.compare(loaded.content, content, loaded.feed, Goal(), 1) for _ in range(10)]
        quiet = min(looks, key=lambda look: look.original_ms.value)
        goals = Goal(speedup=1.04 * quiet.speedup.value), Goal(budget_ms=quiet.latency_ms.value / 1.04)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            time.sleep(0.2)
            found = [measurer.compare(loaded.content, content, loaded.feed, goals[0], 1) for _ in range(runs)]
            neighbour.kill()
    speedups = [look.speedup.value for look in found]
    wrong = sum(goal.load(look) <= 1 for look in found for goal in goals)
    print(
        f"quiet {quiet.speedup.value:.2f}x; busy {min(speedups):.2f}x to {max(speedups):.2f}x; {wrong} false verdicts"
    )


if __name__ == "__main__":
    app()
