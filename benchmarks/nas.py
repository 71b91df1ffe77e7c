"""The search methods on NAS-Bench-201's table. Test accuracy only ever judges a finished search.

python benchmarks/nas.py tau TABLE TEACHER SAMPLES         Kendall's tau of the RMI score on random cells
python benchmarks/nas.py rmi TABLE TEACHER SAMPLES         whole searches, with no budget and on three devices
python benchmarks/nas.py lookups TABLE                     the strategies, looking validation accuracy up
python benchmarks/nas.py nb101                             enumerate NAS-Bench-101
"""

import json
import resource
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer
from scipy.stats import kendalltau

import compressnas
from compressnas.nas.dataset import SearchDataset
from compressnas.nas.scores import Scoring
from compressnas.scoring.workers import open_workers
from compressnas.spaces.benchmark import Benchmark
from compressnas.spaces.nb101 import enumerate_cells
from compressnas.spaces.nb201 import Nb201
from compressnas.strategies.catalogue import STRATEGIES
from compressnas.strategies.feasible import Feasible
from compressnas.strategies.search import Options, Search

app = typer.Typer()

TEST = "cifar10_test_acc"
VALIDATION = "cifar10_val_acc"
BUDGETS = {"none": None, "edgegpu": 4.40, "pixel3": 7.50, "raspi4": 19.29}


@app.command()
def tau(table: Path, teacher: Path, samples: Path, cells: int = 200, published: bool = False) -> None:
    family = Nb201()
    outcomes = {}
    listed = Benchmark(table, family, [TEST])
    rows = np.random.default_rng(2).choice(len(listed.plans), cells, replace=False)
    dataset = SearchDataset(samples, teacher, {}, None, None, 0, torch.device("cpu"))
    evaluator = Scoring.of("rmi", family, True, published, None).evaluator(family, dataset, "auto")
    with open_workers(evaluator, None, None, 600) as workers:
        workers.score(listed.plans[rows], lambda plan, outcome: outcomes.update({plan.tobytes(): outcome}))
    found = [outcomes[plan.tobytes()] for plan in listed.plans[rows]]
    scores = [-np.inf if outcome["score"] is None else outcome["score"] for outcome in found]
    agreement = kendalltau(scores, listed.columns[TEST][rows])[0]
    seconds = np.mean([outcome["seconds"] for outcome in found])
    print(json.dumps({"cells": cells, "tau": round(agreement, 3), "core_seconds": round(seconds, 2)}))


@app.command()
def rmi(
    table: Path, teacher: Path, samples: Path, seeds: str = "0,1,2", only: str = "", evaluations: int | None = None
) -> None:
    family = Nb201()
    listed = Benchmark(table, family, [TEST])
    for seed in map(int, seeds.split(",")):
        for name in only.split(",") if only else BUDGETS:
            limit = BUDGETS[name] and {
                "benchmark": table,
                "latency_column": f"cifar10_{name}_ms",
                "budget": f"{BUDGETS[name]}ms",
            }
            options = {"data": samples, "teacher": teacher, "epochs": 0, "seed": seed, "evaluations": evaluations}
            report = compressnas.search("nb201", **options, **limit or {}).report
            (test,) = listed.look_up(TEST, family.parse(report["architecture"])[None])
            row = {"budget": name, "seed": seed, "test": test, "ms": report["predicted_ms"]}
            row |= {"evaluations": report["search"]["evaluations"], "seconds": report["seconds"]["total"]}
            print(json.dumps(row | {"cell": report["architecture"]}), flush=True)


@app.command()
def lookups(table: Path, seeds: int = 100, only: str = "random,evolution,rmi,reinforce") -> None:
    torch.set_num_threads(1)
    listed = Benchmark(table, Nb201(), [VALIDATION, "cifar10_edgegpu_ms"])
    for budget in (np.inf, BUDGETS["edgegpu"]):
        for name in only.split(","):
            feasible = Feasible(listed, partial(listed.look_up, "cifar10_edgegpu_ms"), budget)
            best = []
            for seed in range(seeds):
                found = Search(STRATEGIES[name], feasible, Options(200, seed=seed))
                best.append(found.run(lambda plan: listed.look_up(VALIDATION, plan[None])[0]).ranking()[0].score)
            print(f"{budget:4} ms {name:10} {np.mean(best):.2f} ± {np.std(best) / seeds**0.5:.2f}", flush=True)


@app.command()
def nb101() -> None:
    start = time.perf_counter()
    count = sum(len(enumerate_cells(vertices)[1]) for vertices in range(2, 8))
    print(f"{count} cells in {time.perf_counter() - start:.1f} s, {resource.getrusage(0).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    app()
