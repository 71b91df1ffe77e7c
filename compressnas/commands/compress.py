"""The main job: the most accurate model that can be found under a latency goal."""

from collections.abc import Mapping, Sequence
from typing import Any

from compressnas.compression.run import CompressionRun, Settings
from compressnas.core import goals
from compressnas.core.clock import Clock
from compressnas.core.measuring import open_measurer
from compressnas.core.model import load_model
from compressnas.core.report import command_line, curve_of, result_of
from compressnas.core.result import Result, checked_folder, publish
from compressnas.devices.targets import TargetName
from compressnas.errors import InputError
from compressnas.levers.catalogue import parse_levers
from compressnas.quality.floor import DEFAULT_CONFIDENCE
from compressnas.quality.metric import Metric
from compressnas.recovery.handover import Train
from compressnas.strategies.catalogue import check_strategy
from compressnas.training.compute import compute_device, without_tf32


@without_tf32()
def compress(
    model: Any,
    data: Any,
    out: TargetName | None = None,
    *,
    budget: str | Sequence[str] | None = None,
    speedup: float | str | Sequence[float] | None = None,
    max_drop: float | None = None,
    target: TargetName | None = None,
    table: TargetName | None = None,
    threads: int | None = None,
    batch: int | None = None,
    percentile: float | str | None = None,
    ort_library: TargetName | None = None,
    levers: str | Sequence[str] | None = None,
    strategy: str = "greedy",
    time_limit: str | float = "10m",
    min_fidelity: float | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    outputs: str | Sequence[str] | Mapping[str, str] | None = None,
    seed: int = 0,
    shape: Any = None,
    preprocess: str | None = None,
    tokenizer: TargetName | None = None,
    labels: Any = None,
    device: str = "auto",
    metric: Metric | None = None,
    train: Train | None = None,
    progress: bool = False,
    started: float | None = None,
) -> Any:
    """Shrink a model, and return a `Result`, or a list of them for several goals. A miss is a status, not an error.

    The options are the command's. `metric(outputs, labels)` gives the task's own score in points, higher being better;
    `train(module)` may train the float model before its precision is lowered, outside the time limit.
    `labels` may be one for each sample; `started` is the `time.monotonic()` from which the time limit counts.
    """
    command = command_line(compress, locals())
    clock = Clock(goals.parse_seconds(time_limit), progress, started)
    wanted = goals.parse_goals(budget, speedup, max_drop)
    floor = goals.parse_floor(min_fidelity, max_drop, confidence)
    named = check_strategy(strategy, also="greedy")
    compute = compute_device(device)
    settings = Settings(parse_levers(levers), named, floor, metric, compute, goals.check_seed(seed), train)
    if named != "greedy" and not wanted[0].limits_latency:
        raise InputError(f"--strategy {named} needs a latency goal; give --budget or --speedup.")
    if train is not None and not callable(train):
        raise InputError(f"train is a {type(train).__name__}; give a function that takes the module.")
    if train is not None and not wanted[0].limits_latency:
        raise InputError("train needs a latency goal; give budget or speedup.")
    if data is None:
        raise InputError("There are no samples; give some with --data.")
    folder = checked_folder(out, [model, data, table, labels])
    results: list[Result] = []
    try:
        with open_measurer(target, table, threads, batch, goals.parse_percentile(percentile), ort_library) as measurer:
            with clock.stage("Loading", announce=False):
                sized = batch or measurer.identity.stated_batch
                loaded = load_model(
                    model, data, goals.parse_shapes(shape), preprocess, seed, sized, outputs, tokenizer, labels
                )
                run = CompressionRun(loaded, measurer, settings, clock)
            while len(results) < len(wanted) and not run.interrupted:
                verdict = run.pursue(wanted[len(results)], len(wanted) - len(results))
                facts = {"interrupted": run.interrupted, "seed": seed, "command": command, "seconds": clock.summary()}
                result = result_of(verdict, loaded, measurer, facts)
                result.baked_batch = run.teacher.relaxed_batch if verdict.changed else None
                results.append(result)
    except KeyboardInterrupt:
        if not results:
            raise
        results[-1].report["interrupted"] = True
    finally:  # Whatever stops a later goal, the finished ones are written.
        if results and folder is not None:
            publish(results, folder, curve_of(results, command) if len(wanted) > 1 else None)
    return results if len(wanted) > 1 else results[0]
