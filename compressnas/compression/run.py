"""Take each goal of one compression to a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from compressnas.compression.candidates import Candidate, CandidateBuilder
from compressnas.compression.changes import details_of
from compressnas.compression.goal_runs import LatencyGoalRun, best_candidate, quality_goal_candidates
from compressnas.compression.plain_int8 import PlainInt8
from compressnas.compression.plans import LeverDropped
from compressnas.compression.reach import allowed_speedup
from compressnas.compression.resuming import SavedRecovery
from compressnas.compression.stages import Stages
from compressnas.core.clock import Clock
from compressnas.core.evidence import Evidence
from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer
from compressnas.core.model import LoadedModel
from compressnas.core.prediction import predicted
from compressnas.core.verifier import Verdict, Verifier
from compressnas.latency import timing
from compressnas.latency.predictor import Predictor
from compressnas.quality.floor import Floor
from compressnas.quality.metric import Metric
from compressnas.recovery.handover import Train
from compressnas.training.compute import reuse_freed_memory
from compressnas.training.teacher import Teacher

MOST_TIMING_SECONDS = 3.0
WRITING_SECONDS = 1.0
RETRIES = 2
RETRY, ESTIMATE, LONGER_TIMING = 0.08, 0.03, 0.02  # Shares of the time limit.
MOST_LONGER_TIMING_SECONDS = 4.5


@dataclass(frozen=True)
class Settings:
    """What the user chose for all the goals of a compression."""

    levers: Sequence[str]
    strategy: str
    floor: Floor
    metric: Metric | None
    compute: torch.device
    seed: int
    train: Train | None = None


class CompressionRun:
    """Takes each goal to a verdict: the stages propose candidates, and the verifier decides."""

    def __init__(self, loaded: LoadedModel, measurer: Measurer, settings: Settings, clock: Clock) -> None:
        loaded.check_shrinkable()
        self._loaded = loaded
        self._measurer = measurer
        self._settings = settings
        self._clock = clock
        self.interrupted = False
        self._original_ms = predicted(loaded, Predictor(measurer.given)).ms if measurer.given else 0.0
        if (device := measurer.device) is not None:
            device.shape_ranges = loaded.shape_ranges
            clock.uncounted = lambda: device.build_seconds
            self._original_ms = timing.measure(device, loaded.content, loaded.feed, 0.4, loads=1).value
        self._tail_ratio = 1.0
        if measurer.percentile:
            self._tail_ratio = max(measurer.measure(loaded.content, loaded.feed).value / self._original_ms, 1)
        self._evidence = Evidence(loaded, settings.floor, clock.limit, settings.metric)

    @cached_property
    def teacher(self) -> Teacher:
        reuse_freed_memory()
        self._evidence.cover_classes()
        self._loaded.reference.supply_states()
        return Teacher(self._loaded, self._settings.compute)

    @cached_property
    def _stages(self) -> Stages:
        clock, settings = self._clock, self._settings
        builder = CandidateBuilder(self.teacher, self._evidence, settings.floor, self._measurer, clock, settings.seed)
        return Stages(self._loaded, settings.levers, self._measurer, self._original_ms, builder, clock)

    @cached_property
    def _verifier(self) -> Verifier:
        return self._evidence.verifier(self._measurer)

    @cached_property
    def _plain_int8(self) -> PlainInt8:
        return PlainInt8(self._loaded, self._stages, self._evidence.judge)

    def pursue(self, goal: Goal, goals_left: int) -> Verdict:
        # Plans are timed by their medians, which must leave room for a tail like the original's.
        aim = replace(goal, budget_ms=goal.budget_ms / self._tail_ratio) if goal.budget_ms else goal
        if goal.limits_latency and aim.share(self._original_ms) >= 1:
            verdict = self._verify_original(goal)
            if verdict.in_time:
                return verdict
        stages, clock = self._stages, self._clock
        saved = self._saved_recovery(goal)
        stages.prepare(aim, saved.analysis_limit)
        deadline = clock.elapsed + clock.left / goals_left - self._closing_seconds(goals_left)
        try:
            verdict = self._with_the_levers_that_work(goal, aim, deadline, saved)
        except KeyboardInterrupt:
            best = best_candidate(stages.made, aim)
            if best is None:
                raise
            self.interrupted = True
            clock.say("Interrupted: verifying the best model so far. Ctrl-C again drops it.")
            return self._verify(goal, best)
        return self._with_plain_int8(verdict)

    def _saved_recovery(self, goal: Goal) -> SavedRecovery:
        settings, samples = self._settings, self.teacher.samples
        # Weights from another split may have learned the samples that verify this run.
        data = self._loaded.content, samples.key, np.sort(samples.fit).tobytes(), np.sort(samples.verify).tobytes()
        choices = goal, settings.levers, settings.strategy, settings.seed, self._measurer.identity
        return SavedRecovery(self._clock.limit, *data, *choices)

    def _closing_seconds(self, goals_left: int) -> float:
        """What a goal needs after its last candidate is made."""
        limit = self._clock.limit
        verifying = self._timing_seconds + self._evidence.verifying_seconds
        second_looks = min(MOST_LONGER_TIMING_SECONDS, LONGER_TIMING * limit) + ESTIMATE * limit / goals_left
        return verifying + second_looks + self._plain_int8.seconds + WRITING_SECONDS

    def _with_plain_int8(self, verdict: Verdict) -> Verdict:
        try:
            self._plain_int8.measure(verdict)
        except KeyboardInterrupt:
            self.interrupted = True
        return replace(verdict, details=verdict.details | {"plain_int8": self._plain_int8.record})

    def _with_the_levers_that_work(self, goal: Goal, aim: Goal, deadline: float, saved: SavedRecovery) -> Verdict:
        while True:
            try:
                if goal.limits_latency:
                    return self._under(goal, aim, deadline, saved)
                return self._fastest(goal, deadline)
            except LeverDropped as dropped:
                self._clock.say(f"Going on without {dropped}. {self._stages.dropped[str(dropped)]}")

    def _fastest(self, goal: Goal, deadline: float) -> Verdict:
        """Testing in a fixed order and stopping at the first failure keeps the confidence of a single test."""
        shown = None
        candidates = quality_goal_candidates(self._stages, deadline)
        with self._clock.stage("Verifying"):
            for candidate in candidates:
                if not self._verifier.clears_floor(candidate.submission):
                    break
                shown = candidate
        if shown is not None:
            verdict = self._verify(goal, shown)
            if verdict.status != "missed" and verdict.timing.speedup.low > 1:
                return verdict
        verdict = self._verify_original(goal)
        closest = min((candidate.quality for candidate in self._stages.made), key=lambda quality: quality.divergence)
        if not candidates and self._settings.floor.looks_met(closest):
            verdict.details["samples_needed"] = self._settings.floor.samples_needed(closest)
        return verdict

    def _trained_by_user(self, candidate: Candidate, aim: Goal) -> Candidate:
        """A model that is too slow whatever its weights is not worth the user's training."""
        train = self._settings.train
        return self._stages.trained_by(train, candidate) if train and candidate.proposal.fits(aim) else candidate

    def _under(self, goal: Goal, aim: Goal, deadline: float, saved: SavedRecovery) -> Verdict:
        goal_run = LatencyGoalRun(self._stages, aim, self._settings.strategy, saved)
        candidate = self._trained_by_user(goal_run.best(deadline), aim)
        for _ in range(RETRIES):
            with self._clock.stage("Verifying"):
                load = goal.load(self._verifier.time(candidate.submission, goal, self._timing_seconds))
            planned = candidate.proposal.timing
            if load <= 1 or planned is None or aim.load(planned) > 1:
                break
            # The plan fitted when it was timed, and the file does not: select again by the file's own time.
            margin = load / aim.load(planned) * 1.01
            faster = goal_run.faster(candidate, RETRY * self._clock.limit, margin)
            if faster is None:
                break
            candidate = self._trained_by_user(faster, aim)
        verdict = self._verify(goal, candidate)
        if not verdict.good_enough:
            verdict.details["allowed_speedup"] = allowed_speedup(candidate, verdict, ESTIMATE * self._clock.limit)
        return verdict

    @property
    def _timing_seconds(self) -> float:
        return min(MOST_TIMING_SECONDS, max(0.03 * self._clock.limit, 1))

    def _verify_original(self, goal: Goal) -> Verdict:
        with self._clock.stage("Verifying"):
            verdict = self._evidence.verifier(self._measurer).verify_original(goal, self._original_ms)
        return replace(verdict, details={"predicted_ms": verdict.timing.latency_ms.value})

    def _verify(self, goal: Goal, candidate: Candidate) -> Verdict:
        with self._clock.stage("Verifying"):
            verdict = self._verifier.verify(candidate.submission, goal, self._timing_seconds)
            details = details_of(self._loaded, candidate) | {"candidates": list(self._stages.tried)}
        return replace(verdict, details=details)
