"""One model's compression: which stages run for a goal, and how the time limit is shared among them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from compressnas.devices.base import Device
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import Table, TableFile
from compressnas.levers.base import Findings
from compressnas.pipeline.analysis import analyse
from compressnas.pipeline.goals import Floor, Goal
from compressnas.pipeline.plan_latency import PlanLatency, PlanLayers
from compressnas.pipeline.planner import Planner, Proposal
from compressnas.pipeline.plans import Plans, make_levers
from compressnas.pipeline.profile import cover, low_precisions, measure_steps
from compressnas.pipeline.progress import Clock
from compressnas.pipeline.subject import Subject
from compressnas.pipeline.workshop import Candidate, Workshop
from compressnas.recovery.fidelity import Quality
from compressnas.recovery.student import Student

# Shares of the time limit, and then of the time that one goal has.
PROFILING, ANALYSIS = 0.06, 0.1
TRIALS, REFIT = 0.2, 0.3
MAX_TRIALS = 4
MIN_PRECISION_GAIN = 1.1
GOOD_FIDELITY = 0.93  # At which a lower precision alone is the answer.
MIN_DISTILLATION_PASSES = 300  # Its time in samples through the teacher; with less, the refit gets that time.
BISECTIONS = 5


@dataclass(frozen=True)
class Bench:
    """Where times come from. A given table is used as it is; without a device, nothing is measured."""

    device: Device | None
    given: Table | None
    original_ms: float

    @cached_property
    def file(self) -> TableFile:
        assert self.device is not None
        file = TableFile(self.device.identity)
        measure_steps(self.device, file)
        return file

    @property
    def table(self) -> Table:
        return self.given or self.file.table


def passes(floor: Floor, quality: Quality) -> bool:
    return quality.fidelity >= floor.min_fidelity and (floor.max_drop is None or quality.drop <= floor.max_drop + 1e-9)


class Job:
    def __init__(
        self, subject: Subject, levers: Sequence[str], bench: Bench, workshop: Workshop, clock: Clock, seed: int
    ) -> None:
        self._subject, self._levers, self._bench = subject, levers, bench
        self._workshop, self._clock, self._seed = workshop, clock, seed

    def _latency(self, layers: PlanLayers, most: int | None = None) -> PlanLatency:
        bench = self._bench
        if bench.given is None and bench.device is not None:
            with self._clock.stage("Measuring the latency table") as advance:
                cover(layers, bench.device, bench.file, PROFILING * self._clock.limit, advance, most)
        return PlanLatency(layers, Predictor(bench.table))

    def _layers(self, levers: Sequence[str], precision: str | None) -> PlanLayers:
        return PlanLayers(
            Plans(self._subject, make_levers(self._subject, levers, self._bench.table.width_steps, precision))
        )

    @cached_property
    def _precision(self) -> tuple[str | None, float]:
        """The low precision that the target gains most from, if any, and the share of the time that it leaves."""
        offered = self._bench.device.precisions if self._bench.device else ("int8", "fp16")
        shares: dict[str | None, float] = {None: 1 / MIN_PRECISION_GAIN}
        for mode in low_precisions(self._subject, offered, self._levers):
            latency = self._latency(layers := self._layers(["precision"], mode), most=2)
            shares[mode] = latency.one(layers.plans.everything.last) / latency.one(layers.plans.original)
        return min(shares.items(), key=lambda item: item[1])

    def _prepare(self, levers: Sequence[str], share: float) -> tuple[Planner, Findings]:
        latency = self._latency(self._layers(levers, self._precision[0]))
        plans = latency.layers.plans
        findings = {"damage": np.zeros(plans.amounts.shape)}
        if plans.choices:
            with self._clock.stage("Scoring the levers") as advance:
                findings = analyse(plans, self._workshop.teacher, share * self._clock.limit, self._seed, advance)
        return Planner(latency, findings["damage"], self._bench.device, self._bench.original_ms), findings

    @cached_property
    def _precision_alone(self) -> tuple[Planner, Findings]:
        return self._prepare(["precision"], min(ANALYSIS, 8 / self._clock.limit))

    @cached_property
    def _all_levers(self) -> tuple[Planner, Findings]:
        return self._prepare(self._levers, ANALYSIS)

    def _quickly(self, prepared: tuple[Planner, Findings], proposal: Proposal, seconds: float) -> Candidate:
        planner, findings = prepared
        return self._reported(planner, proposal, self._workshop.refitted(planner, proposal, findings, seconds))

    def _reported(self, planner: Planner, proposal: Proposal, student: Student) -> Candidate:
        candidate = self._workshop.finish(planner, proposal, student)
        speedup = (proposal.timing or planner.time(proposal.plan)).speedup.value
        levers, quality = ", ".join(planner.plans.used(proposal.plan)) or "nothing", candidate.quality
        self._clock.say(
            f"{speedup:.2f}x by {levers}: fidelity {quality.fidelity:.3f}, divergence {quality.divergence:.3g}"
        )
        return candidate

    def _thoroughly(self, proposal: Proposal, deadline: float) -> Candidate:
        planner, findings = self._all_levers
        workshop = self._workshop

        def left() -> float:
            return deadline - self._clock.elapsed - workshop.finishing_seconds

        distilling = (1 - REFIT) * left() > MIN_DISTILLATION_PASSES * workshop.teacher.seconds_per_sample
        student = workshop.refitted(planner, proposal, findings, left() * (REFIT if distilling else 0.8))
        if (
            set(planner.plans.used(proposal.plan)) - {"precision"}
            and left() > MIN_DISTILLATION_PASSES / 2 * workshop.teacher.seconds_per_sample
        ):
            workshop.distil(student, left())
        return self._reported(planner, proposal, student)

    def _precision_may_do(self, goal: Goal) -> bool:
        mode, share = self._precision
        return mode is not None and goal.limits_latency and share <= 1.05 * goal.share(self._bench.original_ms)

    def prepare(self, goal: Goal) -> tuple[Planner, Findings]:
        """Run the stages that goals share, so that their time is not charged to the first one."""
        return self._precision_alone if self._precision_may_do(goal) else self._all_levers

    def _by_precision_alone(self, goal: Goal) -> Candidate | None:
        if not self._precision_may_do(goal):
            return None
        planner, _ = self._precision_alone
        proposal = planner.corrected((planner.proposals(goal, 1) or [planner.cheapest])[0], goal, attempts=3)
        return self._quickly(self._precision_alone, proposal, 0) if _fits(proposal, goal) else None

    def under(self, goal: Goal, floor: Floor, deadline: float, margin: float = 1.0) -> Candidate:
        """The best model found within a latency goal, or the fastest one if there is none."""
        simple = self._by_precision_alone(goal) if margin == 1 else None
        shortest = 5 + 2 * self._workshop.finishing_seconds + 250 * self._workshop.teacher.seconds_per_sample
        if simple and passes(floor, simple.quality):
            hurried = deadline - self._clock.elapsed < 4 * shortest
            if hurried or self._levers == ("precision",) or simple.quality.fidelity >= GOOD_FIDELITY:
                return simple
        planner, _ = self._all_levers
        start, tried = self._clock.elapsed, [simple] if simple else []
        each = max(TRIALS * (deadline - start) / MAX_TRIALS, shortest)
        count = int(TRIALS * (deadline - start) / each + 0.5)
        with self._clock.stage("Selecting"):
            proposals = planner.proposals(goal, max(count, 1)) or [planner.cheapest]
        trials: list[Candidate] = []
        for proposal in proposals if len(proposals) > 1 else ():
            if len(trials) < 2 or self._clock.elapsed - start < TRIALS * (deadline - start):
                proposal = planner.corrected(proposal, goal, attempts=2, margin=margin)
                trials += [self._quickly(self._all_levers, proposal, 0.6 * each)] if _fits(proposal, goal) else []
        chosen = min(trials, key=_divergence).proposal if trials else proposals[0]
        with self._clock.stage("Timing on the target"):
            chosen = planner.corrected(chosen, goal, attempts=5, margin=margin)
        if not _fits(chosen, goal):
            return simple or self._quickly(self._all_levers, chosen, each)
        snug = [trial for trial in trials if trial.proposal.plan.tobytes() == chosen.plan.tobytes()]
        return min([self._thoroughly(chosen, deadline), *snug, *tried], key=_divergence)

    def fastest(self, floor: Floor, deadline: float) -> list[Candidate]:
        """The models that kept within the quality floor on the choosing split, the fastest first."""
        planner, _ = self._all_levers
        each = 0.4 * (deadline - self._clock.elapsed) / BISECTIONS
        low, high = 1.0, self._bench.original_ms / planner.predicted_ms(planner.cheapest.plan)
        passing: list[Candidate] = []
        failing = None
        speedup = min(1 / self._precision[1] if self._precision[0] else 1.5, math.sqrt(high))
        for _ in range(BISECTIONS):
            proposal = (planner.proposals(Goal(speedup=speedup), 1) or [planner.cheapest])[-1]
            candidate = self._quickly(self._all_levers, proposal, 0.6 * each)
            if passes(floor, candidate.quality):
                low, passing = speedup, [candidate, *passing]
            else:
                high, failing = speedup, candidate
            speedup = min(math.sqrt(low * high), 1.5 * low)
        # Full recovery may bring the nearest failure within the floor.
        bold = self._thoroughly((failing or passing[0]).proposal, deadline)
        return [bold] * passes(floor, bold.quality) + passing


def _fits(proposal: Proposal, goal: Goal) -> bool:
    return proposal.timing is not None and goal.load(proposal.timing) <= 1


def _divergence(candidate: Candidate) -> float:
    return candidate.quality.divergence
