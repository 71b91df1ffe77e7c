"""The main job: the most accurate model that can be found under a latency goal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from compressnas.devices.targets import TargetName
from compressnas.errors import InputError
from compressnas.latency import timing
from compressnas.latency.predictor import Predictor
from compressnas.latency.timing import Comparison, Estimate
from compressnas.pipeline import goals
from compressnas.pipeline.bench import Bench, open_bench, run_here
from compressnas.pipeline.changes import details_of
from compressnas.pipeline.goals import Floor, Goal
from compressnas.pipeline.job import Job
from compressnas.pipeline.prediction import predicted_ms
from compressnas.pipeline.progress import Clock
from compressnas.pipeline.pursuit import Pursuit, fastest
from compressnas.pipeline.report import Verdict, command_line, curve_of, judged, result_of
from compressnas.pipeline.result import checked_folder, publish
from compressnas.pipeline.subject import Subject, load_subject
from compressnas.pipeline.workshop import Candidate, Workshop
from compressnas.recovery.compute import compute_device, reuse_freed_memory
from compressnas.recovery.fidelity import Judge, Metric
from compressnas.recovery.teacher import Teacher
from compressnas.strategies.catalogue import check_strategy

# Gains flatten once the samples have been through the model about this often, whatever the time limit.
USEFUL_PASSES, LEAST_USEFUL_SECONDS = 200, 12
MOST_VERIFICATION_SECONDS = 3.0
RETRIES = 2


@dataclass(frozen=True)
class _Settings:
    levers: Sequence[str]
    strategy: str
    floor: Floor
    metric: Metric | None
    compute: torch.device
    seed: int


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
    seed: int = 0,
    shape: Any = None,
    preprocess: str | None = None,
    device: str = "auto",
    metric: Metric | None = None,
    progress: bool = False,
    started: float | None = None,
) -> Any:
    """Shrink a model, and return a `Result`, or a list of them for several goals. A miss is a status, not an error.

    The options are the command's. `metric(outputs, labels)` gives the task's own score in points, higher being better;
    `started` is the `time.monotonic()` from which the time limit counts.
    """
    command = command_line(compress, locals())
    clock = Clock(goals.parse_seconds(time_limit), progress, started)
    wanted, floor = goals.parse_goals(budget, speedup, max_drop), goals.parse_floor(min_fidelity, max_drop)
    named = check_strategy(strategy, also="greedy")
    settings = _Settings(
        goals.parse_levers(levers), named, floor, metric, compute_device(device), goals.check_seed(seed)
    )
    if named != "greedy" and not wanted[0].limits_latency:
        raise InputError(f"--strategy {named} needs a latency goal; give --budget or --speedup.")
    if data is None:
        raise InputError("There are no samples; give some with --data.")
    folder = checked_folder(out, [model, data, table])
    with open_bench(target, table, threads, batch, goals.parse_percentile(percentile), ort_library) as bench:
        with clock.stage("Loading", announce=False):
            sized = batch or bench.identity.stated_batch
            subject = load_subject(model, data, goals.parse_shapes(shape), preprocess, seed, sized)
            run = _Run(subject, bench, settings, clock)
        verdicts: list[Verdict] = []
        while len(verdicts) < len(wanted) and not run.interrupted:
            verdicts.append(run.pursue(wanted[len(verdicts)], len(wanted) - len(verdicts)))
        facts = {"interrupted": run.interrupted, "seed": seed, "command": command, "seconds": clock.summary()}
        results = [result_of(verdict, subject, bench, facts) for verdict in verdicts]
    for result, verdict in zip(results, verdicts, strict=True):
        result.baked_batch = run.teacher.relaxed_batch if verdict.changed else None
    if folder is not None:
        publish(results, folder, curve_of(results, command) if len(wanted) > 1 else None)
    return results if len(wanted) > 1 else results[0]


class _Run:
    """Takes each goal to a verdict: the job proposes, and only the checks here decide."""

    def __init__(self, subject: Subject, bench: Bench, settings: _Settings, clock: Clock) -> None:
        assert subject.samples is not None
        subject.check_shrinkable()
        self._subject, self._samples, self._bench = subject, subject.samples, bench
        self._settings, self._clock = settings, clock
        self._goals = 1  # Still to pursue.
        self.interrupted = False
        self.judge = Judge(subject.original, run_here(subject.content), self._samples, settings.metric)
        self.judge.check_labels()
        by_table = predicted_ms(subject, Predictor(bench.given)) if bench.given else 0.0
        self._original_ms, self._tail_ratio = by_table, 1.0
        if (device := bench.device) is not None:
            device.shape_ranges, clock.uncounted = subject.shape_ranges, lambda: device.build_seconds
            self._original_ms = timing.measure(device, subject.content, subject.feed, 0.4, loads=1).value
        if bench.percentile:
            self._tail_ratio = max(bench.measure(subject.content, subject.feed).value / self._original_ms, 1)

    @cached_property
    def teacher(self) -> Teacher:
        reuse_freed_memory()
        if self._samples.lacks_states:
            self.judge.supply_states()
        return Teacher(self._subject.model, self._subject.seen, self._samples, self._settings.compute)

    @cached_property
    def _job(self) -> Job:
        clock, settings = self._clock, self._settings
        useful = LEAST_USEFUL_SECONDS + USEFUL_PASSES * len(self._samples.fit) * self.teacher.seconds_per_sample
        clock.limit = min(clock.limit, clock.elapsed + useful * self._goals)
        workshop = Workshop(self.teacher, self.judge, self._bench, clock, settings.seed)
        return Job(self._subject, settings.levers, self._bench, self._original_ms, workshop, clock)

    def pursue(self, goal: Goal, goals_left: int) -> Verdict:
        self._goals = goals_left
        # Plans are timed by their medians, which must leave room for a tail like the original's.
        aim = replace(goal, budget_ms=goal.budget_ms / self._tail_ratio) if goal.budget_ms else goal
        if goal.limits_latency and aim.share(self._original_ms) >= 1:
            verdict = self._verify(goal, None)
            if verdict.in_time:
                return verdict
        job, clock = self._job, self._clock
        job.prepare(aim)
        checking = 1.5 * self._verification_seconds + 3 * len(self._samples.verify) * self.teacher.seconds_per_sample
        checking += 4 + 0.03 * clock.limit / goals_left  # For a second look at the time, and to write and exit.
        deadline = clock.elapsed + clock.left / goals_left - checking
        try:
            return self._under(goal, aim, deadline) if goal.limits_latency else self._fastest(goal, deadline)
        except KeyboardInterrupt:
            best = job.best_so_far(aim, self._settings.floor)
            if best is None:
                raise
            self.interrupted = True
            clock.say("Interrupted: verifying the best model so far. Ctrl-C again drops it.")
            return self._verify(goal, best)

    def _fastest(self, goal: Goal, deadline: float) -> Verdict:
        candidates = [*fastest(self._job, self._settings.floor, deadline), None]
        verdicts = (self._verify(goal, candidate) for candidate in candidates)
        return next(v for v in verdicts if not v.changed or (v.floor.passes(v.quality) and v.timing.speedup.low > 1))

    def _under(self, goal: Goal, aim: Goal, deadline: float) -> Verdict:
        pursuit = Pursuit(self._job, aim, self._settings.floor, self._settings.strategy)
        candidate = pursuit.best(deadline)
        verdict = self._verify(goal, candidate)
        for _ in range(RETRIES):
            planned = candidate.proposal.timing
            if verdict.in_time or planned is None or aim.load(planned) > 1:
                break
            # The plan fitted when it was timed, and the file does not: select again by the file's own time.
            margin = goal.load(verdict.timing) / aim.load(planned) * 1.01
            candidate = pursuit.again(candidate, 0.08 * self._clock.limit, margin)
            verdict = self._verify(goal, candidate)
        return verdict

    @property
    def _verification_seconds(self) -> float:
        return min(MOST_VERIFICATION_SECONDS, max(0.03 * self._clock.limit, 1))

    def _verify(self, goal: Goal, candidate: Candidate | None) -> Verdict:
        """Time this very file on the target, and judge the outputs that it gives there."""
        subject, bench, ms = self._subject, self._bench, self._original_ms
        details: dict[str, Any]
        with self._clock.stage("Verifying"):
            if candidate is None:
                own = bench.measure(subject.content, subject.feed) if bench.device else Estimate(ms, ms, ms)
                times, details = Comparison(own, own, Estimate(1, 1, 1)), {"predicted_ms": own.value}
            else:
                times = (
                    bench.compare(subject.content, candidate.content, subject.feed, goal, self._verification_seconds)
                    if bench.device
                    else candidate.planner.time(candidate.proposal.plan)
                )
                details = details_of(subject, candidate) | {"candidates": self._job.tried}
            shipped = (candidate.content, candidate.float_model) if candidate else (subject.content, subject.model)
            verdict = judged(goal, self._settings.floor, *shipped, times, subject, bench, self.judge)
        return replace(verdict, changed=candidate is not None, details=details)
