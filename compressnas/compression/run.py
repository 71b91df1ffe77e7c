"""Take each goal of one compression to a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from compressnas.compression.candidates import Candidate, CandidateBuilder
from compressnas.compression.changes import details_of
from compressnas.compression.goal_runs import LatencyGoalRun, fastest
from compressnas.compression.stages import Job
from compressnas.core.clock import Clock
from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer, run_here
from compressnas.core.model import LoadedModel
from compressnas.core.prediction import predicted_ms
from compressnas.core.report import Verdict, judged
from compressnas.latency import timing
from compressnas.latency.predictor import Predictor
from compressnas.latency.timing import Comparison, Estimate
from compressnas.quality.floor import Floor
from compressnas.quality.judge import Judge, Metric
from compressnas.training.compute import reuse_freed_memory
from compressnas.training.teacher import Teacher

# Gains flatten once the samples have been through the model about this often, whatever the time limit.
USEFUL_PASSES, LEAST_USEFUL_SECONDS = 200, 12
MOST_VERIFICATION_SECONDS = 3.0
RETRIES = 2


@dataclass(frozen=True)
class Settings:
    levers: Sequence[str]
    strategy: str
    floor: Floor
    metric: Metric | None
    compute: torch.device
    seed: int


class CompressionRun:
    """Takes each goal to a verdict: the job proposes, and only the checks here decide."""

    def __init__(self, loaded: LoadedModel, measurer: Measurer, settings: Settings, clock: Clock) -> None:
        assert loaded.samples is not None
        loaded.check_shrinkable()
        self._loaded, self._samples, self._measurer = loaded, loaded.samples, measurer
        self._settings, self._clock = settings, clock
        self._goals = 1  # Still to pursue.
        self.interrupted = False
        self.judge = Judge(loaded.original, run_here(loaded.content), self._samples, settings.metric)
        self.judge.check_labels()
        by_table = predicted_ms(loaded, Predictor(measurer.given)) if measurer.given else 0.0
        self._original_ms, self._tail_ratio = by_table, 1.0
        if (device := measurer.device) is not None:
            device.shape_ranges, clock.uncounted = loaded.shape_ranges, lambda: device.build_seconds
            self._original_ms = timing.measure(device, loaded.content, loaded.feed, 0.4, loads=1).value
        if measurer.percentile:
            self._tail_ratio = max(measurer.measure(loaded.content, loaded.feed).value / self._original_ms, 1)

    @cached_property
    def teacher(self) -> Teacher:
        reuse_freed_memory()
        if self._samples.lacks_states:
            self.judge.supply_states()
        return Teacher(self._loaded, self._settings.compute)

    @cached_property
    def _job(self) -> Job:
        clock, settings = self._clock, self._settings
        useful = LEAST_USEFUL_SECONDS + USEFUL_PASSES * len(self._samples.fit) * self.teacher.seconds_per_sample
        clock.limit = min(clock.limit, clock.elapsed + useful * self._goals)
        builder = CandidateBuilder(self.teacher, self.judge, self._measurer, clock, settings.seed)
        return Job(self._loaded, settings.levers, self._measurer, self._original_ms, builder, clock)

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
        goal_run = LatencyGoalRun(self._job, aim, self._settings.floor, self._settings.strategy)
        candidate = goal_run.best(deadline)
        verdict = self._verify(goal, candidate)
        for _ in range(RETRIES):
            planned = candidate.proposal.timing
            if verdict.in_time or planned is None or aim.load(planned) > 1:
                break
            # The plan fitted when it was timed, and the file does not: select again by the file's own time.
            margin = goal.load(verdict.timing) / aim.load(planned) * 1.01
            candidate = goal_run.again(candidate, 0.08 * self._clock.limit, margin)
            verdict = self._verify(goal, candidate)
        return verdict

    @property
    def _verification_seconds(self) -> float:
        return min(MOST_VERIFICATION_SECONDS, max(0.03 * self._clock.limit, 1))

    def _verify(self, goal: Goal, candidate: Candidate | None) -> Verdict:
        """Time this very file on the target, and judge the outputs that it gives there."""
        loaded, measurer, ms = self._loaded, self._measurer, self._original_ms
        details: dict[str, Any]
        with self._clock.stage("Verifying"):
            if candidate is None:
                own = measurer.measure(loaded.content, loaded.feed) if measurer.device else Estimate(ms, ms, ms)
                times, details = Comparison(own, own, Estimate(1, 1, 1)), {"predicted_ms": own.value}
            else:
                times = (
                    measurer.compare(loaded.content, candidate.content, loaded.feed, goal, self._verification_seconds)
                    if measurer.device
                    else candidate.planner.time(candidate.proposal.plan)
                )
                details = details_of(loaded, candidate) | {"candidates": self._job.tried}
            shipped = (candidate.content, candidate.float_model) if candidate else (loaded.content, loaded.model)
            verdict = judged(goal, self._settings.floor, *shipped, times, loaded, measurer, self.judge)
        return replace(verdict, changed=candidate is not None, details=details)
