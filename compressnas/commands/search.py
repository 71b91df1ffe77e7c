"""Find an architecture under a latency budget, train it, and verify it on the target."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compressnas.core import goals
from compressnas.core.clock import Clock
from compressnas.core.evidence import Evidence
from compressnas.core.measuring import open_measurer
from compressnas.core.report import command_line
from compressnas.core.result import Result, checked_folder, publish
from compressnas.devices.targets import TargetName
from compressnas.errors import InputError
from compressnas.files import content_key
from compressnas.nas import summary
from compressnas.nas.dataset import SearchDataset
from compressnas.nas.latency import SpaceLatency
from compressnas.nas.loop import SearchLoop
from compressnas.nas.scores import Scoring
from compressnas.nas.winner import WinnerSelection
from compressnas.quality.floor import DEFAULT_CONFIDENCE
from compressnas.scoring.workers import Outcome, open_workers
from compressnas.spaces.benchmark import Benchmark
from compressnas.spaces.catalogue import Numbers, open_space
from compressnas.spaces.family import Family
from compressnas.strategies.catalogue import FOR_WIDTHS, STRATEGIES, check_strategy
from compressnas.strategies.feasible import Feasible
from compressnas.strategies.search import Options, Search
from compressnas.training.compute import compute_device, without_tf32

EPOCHS = 30
VERIFYING_SECONDS = 3600  # What the checks are sized for. They come after the training, which has no time limit.
PROBING = 0.2  # A share of the time limit.
ABOVE_CHANCE = 0.05  # The default floor without a teacher: a network that has learned nothing is no result.


@without_tf32()
def search(
    space: Any,
    out: TargetName | None = None,
    *,
    data: Any = None,
    teacher: Any = None,
    budget: str | None = None,
    min_score: float | None = None,
    strategy: str | None = None,
    score: str | Callable[[Any], float] | None = None,
    evaluations: int | None = None,
    epochs: int | None = None,
    time_limit: str | float = "10m",
    published: bool = False,
    steps: int | None = None,
    benchmark: TargetName | None = None,
    score_column: str | None = None,
    latency_column: str | None = None,
    params_column: str | None = None,
    time_column: str | None = None,
    network: Any = None,
    min_widths: Numbers = None,
    max_widths: Numbers = None,
    width_steps: Numbers = None,
    encoding: str = "exponential",
    surrogate: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    candidate_timeout: str | float = "20m",
    target: TargetName | None = None,
    table: TargetName | None = None,
    threads: int | None = None,
    batch: int | None = None,
    percentile: float | str | None = None,
    ort_library: TargetName | None = None,
    min_fidelity: float | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    seed: int = 0,
    shape: Any = None,
    preprocess: str | None = None,
    device: str = "auto",
    progress: bool = False,
    started: float | None = None,
) -> Result:
    """The options are the command's. `score` may also be a function of an untrained network, higher being better."""
    command = command_line(search, locals())
    clock = Clock(goals.parse_seconds(time_limit), progress, started)
    floor = goals.parse_floor(
        ABOVE_CHANCE if min_fidelity is None and teacher is None else min_fidelity, None, confidence
    )
    goal = goals.Goal(None if budget is None else goals.parse_budget(budget))
    timeout = goals.parse_seconds(candidate_timeout, "--candidate-timeout")
    family = open_space(space, network, min_widths, max_widths, width_steps)
    strategy = check_strategy(strategy or ("ratio-greedy" if family.ordered else "rmi"))
    epochs = (0 if data is None else EPOCHS) if epochs is None else epochs
    costs = {"latency_ms": latency_column, "parameters": params_column, "training_seconds": time_column}
    named = {name: column for name, column in costs.items() if column}
    _check(family, strategy, encoding, {"evaluations": evaluations, "steps": steps, "workers": workers}, epochs)
    if (score_column or named) and not benchmark:
        raise InputError("A column is named, but no table; give --benchmark.")
    if score_column and score:
        raise InputError("--score and --score-column both say how to score; give one of them.")
    folder = checked_folder(out, [data, teacher, table, benchmark])
    needed = [column for column in (score_column, latency_column) if column]
    listed = Benchmark(Path(benchmark).expanduser(), family, needed, list(named.values())) if benchmark else None
    shapes, compute = goals.parse_shapes(shape), compute_device(device)
    dataset = SearchDataset(data, teacher, shapes, preprocess, batch, goals.check_seed(seed), compute)
    evidence = Evidence(dataset.loaded, floor, VERIFYING_SECONDS) if dataset.loaded else None
    family.check(dataset.task)
    if epochs or not (score_column or callable(score)):
        dataset.require_targets()
    scoring = Scoring.of(score, family, teacher is not None, published, steps)
    journal = scoring.journal(family, dataset)
    within = listed or family
    limit = goal.budget_ms or np.inf
    options = Options(evaluations or 1000, seed=seed, min_score=min_score, encoding=encoding, surrogate=surrogate)
    options = replace(options, trees=scoring.recipe.trees)
    outcomes: list[Outcome] = []

    with open_measurer(target, table, threads, batch, goals.parse_percentile(percentile), ort_library) as measurer:
        latency, feasible = SpaceLatency(family, dataset, measurer), Feasible(within)
        if listed and latency_column:
            feasible = Feasible(within, partial(listed.look_up, latency_column), limit)
        elif goal.budget_ms or min_score is not None or strategy in FOR_WIDTHS:
            with clock.stage("Measuring the latency table") as advance:
                feasible = latency.feasible(within, limit, PROBING * clock.limit, journal, advance)
        if not len(feasible.draw(np.random.default_rng(0), 1)):
            found = Search(STRATEGIES["random"], feasible, options)
        elif listed and score_column:
            found = Search(STRATEGIES[strategy], feasible, options)
            found.run(lambda plan: listed.look_up(score_column, plan[None])[0])
        else:
            start_workers = partial(open_workers, count=workers, address=ray, timeout=timeout)
            loop = SearchLoop(family, dataset, scoring, start_workers, device, clock)
            found, outcomes = loop.run(strategy, feasible, options, content_key(limit, latency.key))
        selection = WinnerSelection(family, dataset, measurer, latency, goal, clock, latency_column, evidence)
        result = selection.conclude(found, published and not score_column, epochs, floor)

    result.report["search"] |= {"strategy": strategy, "score": score_column or scoring.name}
    result.report["search"] |= {"journal": None if score_column else str(journal.path)}
    result.report |= {
        "trials": summary.trials_of(found, family, outcomes),
        "landscape": summary.of_benchmark(listed, score_column, named)
        if listed and score_column
        else summary.of_trials(found, family, dataset.task),
        "notes": list(dataset.samples.notes) if dataset.samples else [],
        "seed": seed,
        "command": command,
        "seconds": clock.summary(),
    }
    if folder is not None:
        publish([result], folder)
    return result


def _check(family: Family, strategy: str, encoding: str, counts: dict[str, int | None], epochs: int) -> None:
    if strategy in FOR_WIDTHS and not family.ordered:
        raise InputError(f"--strategy {strategy} is for widths; use --space widths, or another strategy.")
    if encoding not in ("linear", "exponential"):
        raise InputError(f"There is no encoding '{encoding}'; use linear or exponential.")
    for name, count in (counts | {"epochs": epochs or None}).items():
        if count is not None and count < 1:
            raise InputError(f"--{name} is {count}; give {int(name != 'epochs')} or more.")
