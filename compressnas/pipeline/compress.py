"""The main job: the most accurate model that can be found under a latency goal."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from compressnas.devices.local import LocalCpu
from compressnas.devices.targets import open_device
from compressnas.errors import InputError
from compressnas.graph.runtime import open_session
from compressnas.latency import timing
from compressnas.latency.table import read_table
from compressnas.latency.timing import Comparison, Estimate
from compressnas.pipeline import goals
from compressnas.pipeline.goals import Floor, Goal
from compressnas.pipeline.job import Bench, Job, passes
from compressnas.pipeline.progress import Clock
from compressnas.pipeline.report import Verdict, curve_of, result_of
from compressnas.pipeline.result import check_folder, publish
from compressnas.pipeline.subject import Subject, load_subject
from compressnas.pipeline.times import predicted_ms
from compressnas.pipeline.workshop import Candidate, Workshop
from compressnas.recovery.compute import compute_device, reuse_freed_memory
from compressnas.recovery.fidelity import Judge, Metric
from compressnas.recovery.teacher import Teacher

# Gains flatten once the samples have been through the model about this often, whatever the time limit.
USEFUL_PASSES, LEAST_USEFUL_SECONDS = 200, 12
MOST_VERIFICATION_SECONDS = 3.0


def compress(
    model: Any,
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    budget: str | Sequence[str] | None = None,
    speedup: float | str | Sequence[float] | None = None,
    max_drop: float | None = None,
    target: str | os.PathLike[str] | None = None,
    table: str | os.PathLike[str] | None = None,
    threads: int | None = None,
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
    clock = Clock(goals.parse_seconds(time_limit), progress, started)
    wanted, floor = goals.parse_goals(budget, speedup, max_drop), goals.parse_floor(min_fidelity, max_drop)
    names, compute = goals.parse_levers(levers), compute_device(device)
    if strategy != "greedy":
        raise InputError(f"There is no strategy '{strategy}'; use greedy.")
    if seed < 0:
        raise InputError(f"--seed is {seed}; give 0 or more.")
    if data is None:
        raise InputError("There are no samples; give some with --data.")
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        check_folder(folder, [model, data, table])
    given = None if table is None else read_table(Path(table))
    timer = open_device(target or "local", threads or (given.identity.threads if given and not target else threads))
    with clock.stage("Loading", announce=False):
        subject = load_subject(model, data, goals.parse_shapes(shape), preprocess, seed)
        if subject.quantised:
            raise InputError(
                f"{subject.name} is already quantised; pass the float model, and int8 will be chosen where it gains."
            )
        if other := subject.weight_types - {"FLOAT", "FLOAT16"}:
            raise InputError(f"{subject.name} has {other.pop().lower()} weights; export it in float32 or float16.")
        by_table = predicted_ms(subject, given) if given else 0.0
        # A table from elsewhere, with no target named, stands in for a device that is not here.
        absent = given is not None and target is None and given.identity != timer.identity
        original_ms = by_table if absent else timing.measure(timer, subject.content, subject.feed, 0.5).value
        run = _Run(
            subject, names, Bench(None if absent else timer, given, original_ms), floor, metric, compute, clock, seed
        )
    verdicts = [run.pursue(goal, len(wanted) - position) for position, goal in enumerate(wanted)]
    assert subject.samples is not None
    facts = {
        "samples": {split: len(getattr(subject.samples, split)) for split in ("fit", "choose", "verify")},
        "seed": seed,
        "seconds": {"total": round(clock.elapsed, 2), **clock.stages},
    }
    identity = given.identity if given and absent else timer.identity
    results = [result_of(verdict, subject, identity, run.judge.metric_name, facts) for verdict in verdicts]
    for result, verdict in zip(results, verdicts, strict=True):
        result.baked_batch = run.teacher.relaxed_batch if verdict.candidate else None
    if folder is not None:
        publish(results, folder, curve_of(results))
    return results if len(results) > 1 else results[0]


class _Run:
    """Takes each goal to a verdict: the job proposes, and only the checks here decide."""

    def __init__(
        self,
        subject: Subject,
        levers: Sequence[str],
        bench: Bench,
        floor: Floor,
        metric: Metric | None,
        compute: torch.device,
        clock: Clock,
        seed: int,
    ) -> None:
        assert subject.samples is not None
        self._subject, self._samples, self._levers, self._bench = subject, subject.samples, levers, bench
        self._floor, self._compute, self._clock, self._seed = floor, compute, clock, seed
        self._goals = 1  # Still to pursue.
        self._runs_on = bench.device or LocalCpu(1)
        session = open_session(subject.content)
        self.judge = Judge(subject.original, lambda feed: session.run(None, feed), self._samples, metric)
        self.judge.check_labels()

    @cached_property
    def teacher(self) -> Teacher:
        reuse_freed_memory()
        if self._samples.lacks_states:
            self.judge.supply_states()
        return Teacher(self._subject.model, self._subject.seen, self._samples, self._compute)

    @cached_property
    def _job(self) -> Job:
        clock = self._clock
        useful = LEAST_USEFUL_SECONDS + USEFUL_PASSES * len(self._samples.fit) * self.teacher.seconds_per_sample
        clock.limit = min(clock.limit, clock.elapsed + useful * self._goals)
        workshop = Workshop(self.teacher, self.judge, self._runs_on, clock, self._seed)
        return Job(self._subject, self._levers, self._bench, workshop, clock, self._seed)

    def pursue(self, goal: Goal, goals_left: int) -> Verdict:
        self._goals = goals_left
        if goal.limits_latency and goal.share(self._bench.original_ms) >= 1:
            verdict = self._verify(goal, None)
            if verdict.in_time:
                return verdict
        job, clock = self._job, self._clock
        job.prepare(goal)
        checking = 1.5 * self._verification_seconds + 3 * len(self._samples.verify) * self.teacher.seconds_per_sample
        checking += 3.5 + 0.03 * clock.limit / goals_left  # For a second look at the time, and to write and exit.
        deadline = clock.elapsed + clock.left / goals_left - checking
        if not goal.limits_latency:
            verdicts = (self._verify(goal, candidate) for candidate in [*job.fastest(self._floor, deadline), None])
            return next(
                v for v in verdicts if v.candidate is None or (passes(v.floor, v.quality) and v.timing.speedup.low > 1)
            )
        candidate = job.under(goal, self._floor, deadline)
        verdict = self._verify(goal, candidate)
        planned = candidate.proposal.timing
        if not verdict.in_time and planned is not None and goal.load(planned) <= 1:
            # The plan fitted when it was timed, and the file does not: select again by the file's own time.
            margin = goal.load(verdict.timing) / goal.load(planned) * 1.01
            verdict = self._verify(goal, job.under(goal, self._floor, clock.elapsed + 0.08 * clock.limit, margin))
        return verdict

    @property
    def _verification_seconds(self) -> float:
        return min(MOST_VERIFICATION_SECONDS, max(0.03 * self._clock.limit, 1))

    def _verify(self, goal: Goal, candidate: Candidate | None) -> Verdict:
        """Time this very file on the target, and judge the outputs that it gives there."""
        subject, device = self._subject, self._bench.device
        with self._clock.stage("Verifying"):
            if candidate is None:
                ms = self._bench.original_ms
                own = timing.measure(device, subject.content, subject.feed) if device else Estimate(ms, ms, ms)
                times = Comparison(own, own, Estimate(1, 1, 1))
            else:
                plan, seconds = candidate.proposal.plan, self._verification_seconds
                times = candidate.planner.time(plan, candidate.content, seconds, loads=3)
                if 1 < goal.load(times) < 1.05:  # Too close to call: a longer look decides.
                    times = candidate.planner.time(plan, candidate.content, 2 * seconds, loads=5)
            runner = self._runs_on.load(candidate.content if candidate else subject.content)
            quality = self.judge.assess(runner, self._samples.verify)
        return Verdict(goal, self._floor, candidate, times, quality, measured=device is not None)
