"""How often a verdict is false, and how often a good model is refused.

python benchmarks/verdicts.py [--seed N] [--only TASK ...] [--out FILE]

Each task's model is damaged, by noise or by pruning, until its fidelity on thousands of fresh samples lies near the
floor. The verifier then judges each such candidate from a few samples, as `compress` would with every default.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import torch
import typer
from onnx import numpy_helper
from verdict_tasks import TASKS, Task

from compressnas.core.evidence import Evidence
from compressnas.core.goals import parse_floor
from compressnas.core.measuring import Measurer, run_here
from compressnas.core.model import load_model
from compressnas.core.verifier import Submission
from compressnas.quality.judge import Judge

FLOOR = parse_floor(None, None)
OFFSETS = (-0.05, -0.02, -0.005, 0.02, 0.05)  # Of the true fidelity, from the floor.
SAMPLE_COUNTS = (32, 100, 250, 500, 1000)
POWER_SAMPLES, POWER_REPEATS = 500, 4
TUNING_SAMPLES, TRUTH_SAMPLES = 1200, 5000
STRENGTHS = {"noise": np.geomspace(0.02, 2, 14), "pruning": np.linspace(0.05, 0.96, 14)}


def damaged(model: onnx.ModelProto, how: str, strength: float, seed: int) -> bytes:
    copy, random = onnx.ModelProto(), np.random.default_rng(seed)
    copy.CopyFrom(model)
    for tensor in (tensor for tensor in copy.graph.initializer if len(tensor.dims) > 1):
        weights = numpy_helper.to_array(tensor)
        if how == "noise":
            changed = weights + strength * weights.std() * random.normal(size=weights.shape)
        else:
            changed = weights * (np.abs(weights) > np.quantile(np.abs(weights), strength))
        tensor.CopyFrom(numpy_helper.from_array(changed.astype(np.float32), tensor.name))
    return copy.SerializeToString()


def candidates(task: Task, model: onnx.ModelProto, seed: int) -> Iterator[tuple[float, float, bytes]]:
    """Each with the offset that it was made for, and its true fidelity."""
    loaded = load_model(model, {"x": task.draw(TUNING_SAMPLES + TRUTH_SAMPLES)[0].numpy()})
    judge = Judge(loaded.reference, loaded.kinds)
    tuning, fresh = np.split(np.arange(TUNING_SAMPLES + TRUTH_SAMPLES), [TUNING_SAMPLES])
    for how, strengths in STRENGTHS.items():
        curve = [judge.assess(run_here(damaged(model, how, strength, seed)), tuning).fidelity for strength in strengths]
        for offset in OFFSETS:
            strength = np.interp(-FLOOR.min_fidelity - offset, np.maximum.accumulate(-np.array(curve)), strengths)
            content = damaged(model, how, float(strength), seed)
            yield offset, judge.assess(run_here(content), fresh).fidelity, content


def is_met(task: Task, model: onnx.ModelProto, content: bytes, count: int) -> bool:
    loaded = load_model(model, {"x": task.draw(count)[0].numpy()})
    evidence = Evidence(loaded, FLOOR, seconds=600)
    evidence.cover_classes()
    return evidence.verifier(Measurer(None)).clears_floor(Submission(content, loaded.model))


def summary(rows: list[dict]) -> dict:
    met = [row for row in rows if row["met"]]
    below = [row["met"] for row in rows if row["truth"] < FLOOR.min_fidelity]
    # Those that were made to be 0.05 above the floor, and are no more than 0.01 off that.
    good = [row["met"] for row in rows if row["samples"] == POWER_SAMPLES and abs(row["truth"] - 0.95) <= 0.01]
    return {
        "verdicts": len(rows),
        "met": len(met),
        "false": sum(row["truth"] < FLOOR.min_fidelity for row in met),
        "below the floor": len(below),
        "0.05 above, from 500": len(good),
        "of those met": sum(good),
    }


def main(
    seed: int = 0,
    only: Annotated[list[str] | None, typer.Option(help=", ".join(TASKS))] = None,
    out: Annotated[Path | None, typer.Option(help="Append every verdict to this file, as lines of JSON.")] = None,
) -> None:
    rows: list[dict] = []
    for name in only or TASKS:
        torch.manual_seed(seed)
        task, start = TASKS[name], len(rows)
        model = task.trained()
        for offset, truth, content in candidates(task, model, seed):
            counts = [*SAMPLE_COUNTS, *([POWER_SAMPLES] * POWER_REPEATS if offset == OFFSETS[-1] else [])]
            rows += [
                {"task": name, "truth": truth, "samples": n, "met": is_met(task, model, content, n)} for n in counts
            ]
        print(name, json.dumps(summary(rows[start:])), flush=True)
    print("all", json.dumps(summary(rows)))
    if out:
        with out.open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    typer.run(main)
