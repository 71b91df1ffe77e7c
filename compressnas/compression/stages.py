"""The stages of one model's compression that its goals share, and the candidates that come of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from compressnas.compression.candidates import Candidate, CandidateBuilder
from compressnas.compression.damage import analyse
from compressnas.compression.plan_latency import PlanLatency
from compressnas.compression.planner import TIMING_SECONDS, Planner, Proposal
from compressnas.compression.profiling import cover, low_precisions, plan_layers
from compressnas.compression.resuming import SavedRecovery
from compressnas.core.clock import Clock
from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer
from compressnas.core.model import LoadedModel
from compressnas.latency.predictor import Predictor
from compressnas.levers.base import Findings
from compressnas.precision.calibration import Calibration
from compressnas.recovery.handover import Train, trained_by
from compressnas.recovery.student import Student
from compressnas.training.compute import release_freed_memory

PROFILING, ANALYSIS, TIMING = 0.06, 0.1, 0.025  # Shares of the time limit.
PRECISION_ANALYSIS_SECONDS = 8
REFIT, REFIT_ALONE = 0.3, 0.8  # Of the time that one candidate has, with distillation to follow and without.
THROUGH_INT8 = 0.25  # Of the time for distillation, where rounding matters.
CALIBRATIONS = 3  # The time that this must have to spare.
MIN_PRECISION_GAIN = 1.1
MIN_DISTILLATION_PASSES = 300  # Its time in samples through the teacher; with less, the refit gets that time.


@dataclass(frozen=True)
class PricedPlans:
    """The plans of some levers, with their times and their damage."""

    planner: Planner
    findings: Findings
    calibrated_only: bool  # Priced on the calibration samples alone.


class Stages:
    """Profiles and prices a model's levers once, and makes candidates for any goal from that."""

    def __init__(
        self,
        loaded: LoadedModel,
        levers: Sequence[str],
        measurer: Measurer,
        original_ms: float,
        builder: CandidateBuilder,
        clock: Clock,
    ) -> None:
        self._loaded = loaded
        self.levers = levers
        self.measurer = measurer
        self.original_ms = original_ms
        self.builder = builder
        self.clock = clock
        self.dropped: dict[str, str] = {}  # The levers that failed on this model, and why.
        self.tried: list[dict[str, Any]] = []
        self._analysis_limit = clock.limit
        self.made: list[Candidate] = []  # For the present goal.

    def _latency(self, levers: Sequence[str], precision: str | None, most: int | None = None) -> PlanLatency:
        measurer = self.measurer
        layers = plan_layers(self._loaded, levers, measurer.table, precision, self.dropped)
        if measurer.given is None and measurer.device is not None:
            with self.clock.stage("Measuring the latency table") as advance:
                cover(layers, measurer.device, measurer.file, PROFILING * self.clock.limit, advance, most)
        return PlanLatency(layers, Predictor(measurer.table))

    @cached_property
    def precision(self) -> tuple[str | None, float]:
        """The low precision that the target gains most from, if any, and the share of the time that it leaves."""
        shares: dict[str | None, float] = {None: 1 / MIN_PRECISION_GAIN}
        for mode in low_precisions(self._loaded, self.measurer.capabilities.precisions, self.levers):
            latency = self._latency(["precision"], mode, most=2)
            plans = latency.layers.plans
            shares[mode] = latency.one(plans.everything.last) / latency.one(plans.original)
        return min(shares.items(), key=lambda item: item[1])

    def _priced(self, levers: Sequence[str], seconds: float, calibrated_only: bool) -> PricedPlans:
        latency, builder = self._latency(levers, self.precision[0]), self.builder
        plans, samples = latency.layers.plans, builder.teacher.samples
        findings = {"damage": np.zeros(plans.amounts.shape)}
        fit = samples.fit
        try:
            samples.fit = builder.lowering.samples if calibrated_only else fit
            if plans.choices:
                with self.clock.stage("Scoring the levers") as advance:
                    view = dict if calibrated_only else builder.pricing_view
                    findings = analyse(plans, builder.teacher, seconds, builder.seed, advance, view)
                release_freed_memory()
        finally:
            samples.fit = fit
        timing_seconds = min(TIMING_SECONDS, TIMING * self.clock.limit)
        planner = Planner(latency, findings["damage"], self.measurer.device, self.original_ms, timing_seconds)
        return PricedPlans(planner, findings, calibrated_only)

    @cached_property
    def precision_alone(self) -> PricedPlans:
        """Nothing is trained, so all the samples but a few can vouch for the result."""
        seconds = min(ANALYSIS * self.clock.limit, PRECISION_ANALYSIS_SECONDS)
        return self._priced(["precision"], seconds, calibrated_only=True)

    @cached_property
    def all_levers(self) -> PricedPlans:
        return self._priced(self.levers, ANALYSIS * self._analysis_limit, calibrated_only=False)

    def precision_may_do(self, goal: Goal) -> bool:
        mode, share = self.precision
        return mode is not None and goal.limits_latency and share <= 1.05 * goal.share(self.original_ms)

    def prepare(self, goal: Goal, analysis_limit: float) -> PricedPlans:
        """Run the stages that goals share, so that their time is not charged to the first one."""
        self.made.clear()
        self._analysis_limit = analysis_limit
        return self.precision_alone if self.precision_may_do(goal) else self.all_levers

    def refitted(self, priced: PricedPlans, proposal: Proposal, seconds: float) -> Candidate:
        student = self.builder.refitted(priced.planner, proposal, priced.findings, seconds)
        return self._finished(priced, proposal, student)

    def distilled(
        self, proposal: Proposal, deadline: float, saved: SavedRecovery | None = None, start: ir.Model | None = None
    ) -> Candidate:
        """The whole recovery of a plan. `start` is its model from an earlier run, which needs no refit."""
        priced, builder = self.all_levers, self.builder
        planner, plans, plan = priced.planner, priced.planner.plans, proposal.plan

        def left() -> float:
            return deadline - self.clock.elapsed - builder.finishing_seconds

        def save(finished: bool) -> None:
            if saved is not None:
                saved.save(planner, proposal, student.model, finished)

        least = MIN_DISTILLATION_PASSES * builder.teacher.seconds_per_sample
        if start is None:
            share = REFIT if (1 - REFIT) * left() > least else REFIT_ALONE
            student = builder.refitted(planner, proposal, priced.findings, share * left())
        else:
            student = replace(plans.student(plan, priced.findings), model=start)
        calibration = None
        try:
            save(finished=False)
            share = THROUGH_INT8 if plans.reshapes(plan) else 1
            affordable = share * left() > least + CALIBRATIONS * builder.lowering.seconds
            through_int8 = share * left() if affordable and builder.rounding_matters(plans, plan, student) else 0
            if plans.reshapes(plan) and left() > least / 2:
                builder.distil(student, left() - through_int8)
            if through_int8:
                save(finished=False)
                calibration = builder.distil_through_int8(plans, plan, student, left() + builder.lowering.seconds)
            save(finished=True)
        finally:  # After Ctrl-C too, since the student holds the best weights so far.
            candidate = self._finished(priced, proposal, student, calibration)
        return candidate

    def trained_by(self, train: Train, candidate: Candidate) -> Candidate:
        """The candidate after the user's own training, whose time does not count."""
        self.clock.say("Training by the given function")
        with self.clock.paused():
            model = trained_by(train, candidate.submission.float_model, self.builder.teacher.relaxed_batch)
            priced = PricedPlans(candidate.planner, {}, calibrated_only=False)
            return self._finished(priced, candidate.proposal, replace(candidate.student, model=model))

    def trimmed(self, candidate: Candidate, goal: Goal, margin: float, seconds: float) -> Candidate | None:
        """A recovered model made a little faster, if narrowing it can do that. It keeps what its recovery gained."""
        priced, planner = self.all_levers, self.all_levers.planner
        proposal = replace(candidate.proposal, region=planner.plans.trimmings(candidate.proposal.plan), settled=True)
        proposal = planner.corrected(proposal, goal, attempts=0, margin=margin)
        if proposal.timing is None or goal.load(proposal.timing) * margin > 1 or not proposal.settled:
            return None
        heir = planner.plans.student(proposal.plan, priced.findings).heir_of(candidate.student)
        self.builder.refit(heir, seconds / 2)
        # From here on it learns from the original again, as the wider model did.
        student = replace(planner.plans.student(proposal.plan, priced.findings), model=heir.model)
        self.builder.distil(student, seconds / 2)
        return self._finished(priced, proposal, student)

    def _finished(
        self, priced: PricedPlans, proposal: Proposal, student: Student, calibration: Calibration | None = None
    ) -> Candidate:
        planner = priced.planner
        candidate = self.builder.finish(planner, proposal, student, priced.calibrated_only, calibration)
        times, quality = proposal.timing or planner.time(proposal.plan), candidate.quality
        levers = planner.plans.used(proposal.plan)
        self.made.append(candidate)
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
            f"{times.speedup.value:.2f}x by {', '.join(levers) or 'no lever'}: "
            f"fidelity {quality.fidelity:.3f}, divergence {quality.divergence:.3g}"
        )
        return candidate
