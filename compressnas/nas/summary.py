"""A search's trials, and the landscape of its scores, for the report."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from compressnas.scoring.workers import Outcome
from compressnas.spaces.benchmark import Benchmark
from compressnas.spaces.family import Family, Task
from compressnas.strategies import landscape
from compressnas.strategies.search import FAILED, Search
from compressnas.strategies.space import Plan

ENOUGH_SCORES = 20
MAX_DOTS, MAX_COUNTED = 1500, 60


def trials_of(found: Search, family: Family, outcomes: list[Outcome]) -> list[dict[str, Any]]:
    errors = [outcome.get("error") for outcome in outcomes] + [None] * len(found.trials)
    return [
        {
            "architecture": family.describe(trial.plan),
            "score": trial.score if trial.score > FAILED else None,
            "latency_ms": trial.latency if found.feasible.latency and np.isfinite(trial.latency) else None,
            "fits": trial.fits,
            **({"error": error} if error else {}),
        }
        for trial, error in zip(found.trials.values(), errors, strict=False)
    ]


def summary_of(search: Search, family: Family, winner: Plan) -> dict[str, Any]:
    scored = [trial for trial in search.trials.values() if trial.score > FAILED]
    best = max((trial for trial in scored if trial.fits), key=lambda trial: trial.score, default=None)
    trial = search.trials.get(search.space.key(winner))
    return {
        "evaluations": len(search.trials),
        "failed": len(search.trials) - len(scored),
        "winner_score": trial.score if trial and trial.score > FAILED else None,
        "best_observed": best and {"architecture": family.describe(best.plan), "score": best.score},
    } | search.notes


def parameters(family: Family, plan: Plan, task: Task) -> float:
    with suppress(Exception), torch.device("meta"):  # Users' code may not build without memory.
        return sum(weight.numel() for weight in family.build(plan, task).parameters())
    return np.nan


def _landscape(
    family: Family, plans: np.ndarray, scores: np.ndarray, costs: Mapping[str, np.ndarray], lookup: landscape.Lookup
) -> dict[str, Any]:
    fronts = {}
    random = np.random.default_rng(0)
    for name, cost in costs.items():
        if len(known := np.flatnonzero(np.isfinite(cost))):
            front = known[landscape.pareto_front(cost[known], scores[known])]
            fronts[name] = {
                "front": [[float(cost[i]), float(scores[i]), family.describe(plans[i])] for i in front],
                "sample": np.column_stack([cost, scores])[random.permutation(known)[:MAX_DOTS]].tolist(),
            }
    return {
        "scores": len(scores),
        "pareto": fronts,
        "autocorrelation": landscape.autocorrelation(family, plans, lookup, random),
        "fitness_distance": landscape.fitness_distance(family, plans, scores),
        "replacements": landscape.replacements(family, plans, scores, lookup),
    }


def of_benchmark(table: Benchmark, score: str, costs: Mapping[str, str]) -> dict[str, Any] | None:
    """The whole table's."""
    if len(table.plans) < ENOUGH_SCORES:
        return None
    columns = {name: table.columns[column] for name, column in costs.items()}
    return _landscape(
        table.family, table.plans, table.columns[score], columns, lambda plans: table.look_up(score, plans)
    )


def of_trials(search: Search, family: Family, task: Task) -> dict[str, Any] | None:
    trials = [trial for trial in search.trials.values() if trial.score > FAILED]
    if len(trials) < ENOUGH_SCORES:
        return None
    plans = np.array([trial.plan for trial in trials])
    scores = np.array([trial.score for trial in trials])
    counts = np.full(len(plans), np.nan)
    known = {trial.plan.tobytes(): trial.score for trial in trials}
    for index in scores.argsort()[::-1][:: -(-len(plans) // MAX_COUNTED)]:
        counts[index] = parameters(family, plans[index], task)
    costs = {"latency_ms": np.array([trial.latency for trial in trials])} if search.feasible.latency else {}
    costs |= {"parameters": counts, "training_seconds": np.array([trial.seconds for trial in trials])}
    return _landscape(
        family, plans, scores, costs, lambda plans: np.array([known.get(plan.tobytes(), np.nan) for plan in plans])
    )
