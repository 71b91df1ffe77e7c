"""One model's compression: the stages that its goals share, and the making of candidates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from compressnas.compression.candidates import Candidate, CandidateBuilder
from compressnas.compression.damage import analyse
from compressnas.compression.plan_latency import PlanLatency
from compressnas.compression.planner import Planner, Proposal
from compressnas.compression.profiling import cover, low_precisions, plan_layers
from compressnas.core.clock import Clock
from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer
from compressnas.core.model import LoadedModel
from compressnas.latency.predictor import Predictor
from compressnas.levers.base import Findings
from compressnas.quality.floor import Floor
from compressnas.recovery.student import Student

PROFILING, ANALYSIS = 0.06, 0.1  # Shares of the time limit.
REFIT = 0.3  # Of the time that one candidate has.
MIN_PRECISION_GAIN = 1.1
MIN_DISTILLATION_PASSES = 300  # Its time in samples through the teacher; with less, the refit gets that time.

Prepared = tuple[Planner, Findings]


class Job:
    def __init__(
        self,
        loaded: LoadedModel,
        levers: Sequence[str],
        measurer: Measurer,
        original_ms: float,
        builder: CandidateBuilder,
        clock: Clock,
    ) -> None:
        self._loaded, self.levers, self.measurer, self.original_ms = loaded, levers, measurer, original_ms
        self.builder, self.clock = builder, clock
        self.tried: list[dict[str, Any]] = []
        self._made: list[Candidate] = []  # For the present goal.

    def _latency(self, levers: Sequence[str], precision: str | None, most: int | None = None) -> PlanLatency:
        measurer, layers = self.measurer, plan_layers(self._loaded, levers, self.measurer.table, precision)
        if measurer.given is None and measurer.device is not None:
            with self.clock.stage("Measuring the latency table") as advance:
                cover(layers, measurer.device, measurer.file, PROFILING * self.clock.limit, advance, most)
        return PlanLatency(layers, Predictor(measurer.table))

    @cached_property
    def precision(self) -> tuple[str | None, float]:
        """The low precision that the target gains most from, if any, and the share of the time that it leaves."""
        offered = self.measurer.device.precisions if self.measurer.device else ("int8", "fp16")
        shares: dict[str | None, float] = {None: 1 / MIN_PRECISION_GAIN}
        for mode in low_precisions(self._loaded, offered, self.levers):
            latency = self._latency(["precision"], mode, most=2)
            plans = latency.layers.plans
            shares[mode] = latency.one(plans.everything.last) / latency.one(plans.original)
        return min(shares.items(), key=lambda item: item[1])

    def _prepare(self, levers: Sequence[str], share: float) -> Prepared:
        latency, builder = self._latency(levers, self.precision[0]), self.builder
        plans = latency.layers.plans
        findings = {"damage": np.zeros(plans.amounts.shape)}
        if plans.choices:
            with self.clock.stage("Scoring the levers") as advance:
                findings = analyse(plans, builder.teacher, share * self.clock.limit, builder.seed, advance)
        return Planner(latency, findings["damage"], self.measurer.device, self.original_ms), findings

    @cached_property
    def precision_alone(self) -> Prepared:
        return self._prepare(["precision"], min(ANALYSIS, 8 / self.clock.limit))

    @cached_property
    def all_levers(self) -> Prepared:
        return self._prepare(self.levers, ANALYSIS)

    def precision_may_do(self, goal: Goal) -> bool:
        mode, share = self.precision
        return mode is not None and goal.limits_latency and share <= 1.05 * goal.share(self.original_ms)

    def prepare(self, goal: Goal) -> Prepared:
        """Run the stages that goals share, so that their time is not charged to the first one."""
        self._made.clear()
        return self.precision_alone if self.precision_may_do(goal) else self.all_levers

    def quickly(self, prepared: Prepared, proposal: Proposal, seconds: float) -> Candidate:
        planner, findings = prepared
        return self._finished(planner, proposal, self.builder.refitted(planner, proposal, findings, seconds))

    def thoroughly(self, proposal: Proposal, deadline: float) -> Candidate:
        (planner, findings), builder = self.all_levers, self.builder

        def left() -> float:
            return deadline - self.clock.elapsed - builder.finishing_seconds

        least = MIN_DISTILLATION_PASSES * builder.teacher.seconds_per_sample
        student = builder.refitted(
            planner, proposal, findings, left() * (REFIT if (1 - REFIT) * left() > least else 0.8)
        )
        try:
            if planner.plans.reshapes(proposal.plan) and left() > least / 2:
                builder.distil(student, left())
        finally:  # After Ctrl-C too, since the student holds the best weights so far.
            candidate = self._finished(planner, proposal, student)
        return candidate

    def trimmed(self, candidate: Candidate, goal: Goal, margin: float, seconds: float) -> Candidate | None:
        """A recovered model made a little faster, if narrowing it can do that."""
        (planner, findings), plan = self.all_levers, candidate.proposal.plan
        proposal = replace(candidate.proposal, region=planner.plans.trimmings(plan), settled=True)
        proposal = planner.corrected(proposal, goal, attempts=0, margin=margin)
        if proposal.timing is None or goal.load(proposal.timing) * margin > 1:
            return None
        student = planner.plans.student(proposal.plan, findings).heir_of(candidate.student)
        self.builder.refit(student, seconds)
        return self._finished(planner, proposal, student)

    def _finished(self, planner: Planner, proposal: Proposal, student: Student) -> Candidate:
        candidate = self.builder.finish(planner, proposal, student)
        times, quality = proposal.timing or planner.time(proposal.plan), candidate.quality
        levers = planner.plans.used(proposal.plan)
        self._made.append(candidate)
        self.tried.append(
            {
                "levers": levers,
                "latency_ms": times.latency_ms.value,
                "predicted_ms": planner.predicted_ms(proposal.plan),
                "fidelity": quality.fidelity,
                "divergence": quality.divergence,
            }
        )
        self.clock.say(
            f"{times.speedup.value:.2f}x by {', '.join(levers) or 'nothing'}: "
            f"fidelity {quality.fidelity:.3f}, divergence {quality.divergence:.3g}"
        )
        return candidate

    def best_so_far(self, goal: Goal, floor: Floor) -> Candidate | None:
        def rank(own: Candidate) -> tuple[bool, float]:
            if goal.limits_latency:
                return not own.proposal.fits(goal), own.quality.divergence
            return not floor.passes(own.quality), own.planner.predicted_ms(own.proposal.plan)

        return min(self._made, key=rank, default=None)
