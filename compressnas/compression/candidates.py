"""From a plan to a model that is ready to ship: refit, distil, lower the precision, judge."""

import time
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch

from compressnas.compression.lowering import Lowering
from compressnas.compression.planner import Planner, Proposal
from compressnas.compression.plans import Plans
from compressnas.core.clock import Clock
from compressnas.core.evidence import Evidence
from compressnas.core.measuring import Measurer
from compressnas.core.verifier import Submission
from compressnas.levers.base import Findings
from compressnas.precision.calibration import Calibration
from compressnas.precision.placement import static_nodes
from compressnas.quality.floor import Floor
from compressnas.quality.judge import Quality
from compressnas.recovery.distil import Distiller
from compressnas.recovery.refit import Refit
from compressnas.recovery.student import Student
from compressnas.strategies.space import Plan
from compressnas.training.augment import UNFAMILIAR, Augmenter, View
from compressnas.training.compute import release_freed_memory
from compressnas.training.teacher import Teacher

FEWEST_JUDGED, MOST_JUDGED = 32, 512
JUDGING, SCREENING = 0.01, 0.05  # Shares of the time limit, for each candidate and for one that trains nothing.
NOTABLE_ROUNDING = 0.15  # Of the divergence that the refitted student has in float.
NEGLIGIBLE_DIVERGENCE = 0.005


@dataclass(frozen=True)
class Candidate:
    """A finished model of one plan, with its quality on samples that may steer the choice."""

    planner: Planner
    proposal: Proposal
    student: Student = field(repr=False)
    submission: Submission
    quality: Quality
    promising: bool  # Whether the floor would be shown if the verifying samples were like these.

    @property
    def content(self) -> bytes:
        return self.submission.content

    @property
    def is_recovered(self) -> bool:
        return self.planner.plans.reshapes(self.proposal.plan)


class CandidateBuilder:
    """Recovers a plan's student, lowers it and judges it."""

    def __init__(
        self, teacher: Teacher, evidence: Evidence, floor: Floor, measurer: Measurer, clock: Clock, seed: int
    ) -> None:
        self.teacher = teacher
        self.seed = seed
        self.lowering = Lowering(teacher, evidence.covering, measurer.capabilities, clock.limit)
        self._evidence = evidence
        self._floor = floor
        self._measurer = measurer
        self._clock = clock
        affordable = int(JUDGING * clock.limit / teacher.seconds_per_sample)
        self._judged = teacher.samples.choose[: np.clip(affordable, FEWEST_JUDGED, MOST_JUDGED)]
        self.finishing_seconds = min(1, 0.02 * clock.limit) + 2 * len(self._judged) * teacher.seconds_per_sample
        self.finishing_seconds += self.lowering.seconds

    @cached_property
    def _augmenter(self) -> Augmenter:
        return Augmenter(self.teacher, self.seed)

    @property
    def pricing_view(self) -> View:
        varies = self.teacher.classifies and self._augmenter.has_photos
        return partial(self._augmenter, views=UNFAMILIAR) if varies else dict

    def refitted(self, planner: Planner, proposal: Proposal, findings: Findings, seconds: float) -> Student:
        def build(plan: Plan) -> Student:
            student = planner.plans.student(plan, findings)
            if planner.plans.reshapes(plan):
                self.refit(student, seconds)
            return student

        return planner.plans.attempt(build, proposal.plan, "the refit")

    def refit(self, student: Student, seconds: float) -> None:
        release_freed_memory()
        refit = Refit(student, self.teacher, self._augmenter, self.seed)
        with self._clock.stage("Refitting") as advance:
            refit.run(refit.affordable(seconds), advance)

    def distil(self, student: Student, seconds: float) -> None:
        release_freed_memory()
        with self._clock.stage("Distilling") as advance:
            Distiller(student, self.teacher, self._augmenter, self.seed).run(seconds, advance)

    @torch.no_grad()
    def rounding_matters(self, plans: Plans, plan: Plan, student: Student) -> bool:
        """Whether int8's rounding of the activations is a notable part of what the student loses."""
        model, teacher = plans.finished(student), self.teacher
        if plans.precision(plan) != "int8" or not static_nodes(model, plans.float_nodes(plan)):
            return False
        with self._clock.stage("Pricing int8"):
            rounding = self.lowering.rounding(model, plans.float_nodes(plan))
            networks = rounding, teacher.executor(model), student.reference(teacher)
            by_rounding = by_plan = 0.0
            for batch in teacher.batches(self._judged[:FEWEST_JUDGED]):
                rounded, exact, original = (network.run(batch.feed) for network in networks)
                by_rounding += float(teacher.divergence(rounded, exact))
                by_plan += float(teacher.divergence(exact, original))
        return by_rounding > max(NOTABLE_ROUNDING * by_plan, NEGLIGIBLE_DIVERGENCE)

    def distil_through_int8(self, plans: Plans, plan: Plan, student: Student, seconds: float) -> Calibration:
        """Gives the calibration with the ranges that were learned."""
        end = self._clock.elapsed + seconds
        release_freed_memory()
        with self._clock.stage("Distilling through int8") as advance:
            student.model = plans.finished(student)  # Whose names the calibration must have.
            network = self.lowering.rounding(student.model, plans.float_nodes(plan))
            distiller = Distiller(student, self.teacher, self._augmenter, self.seed, network)
            distiller.run(end - self._clock.elapsed, advance)
        return network.calibration()

    def finish(
        self,
        planner: Planner,
        proposal: Proposal,
        student: Student,
        calibrated_only: bool,
        calibration: Calibration | None = None,
    ) -> Candidate:
        """A model that is `calibrated_only` owes nothing to the other samples of the fitting split."""
        start = time.monotonic()
        release_freed_memory()
        plans = planner.plans
        samples = self.teacher.samples
        model = plans.finished(student)
        content = self.lowering(model, plans.precision(proposal.plan), plans.float_nodes(proposal.plan), calibration)
        unseen = np.zeros(0, int)
        if calibrated_only and self._floor.needs_evidence:
            unseen = self.lowering.unseen[: min(self._evidence.affordable(SCREENING), MOST_JUDGED)]
        runner = self._measurer.runner(content, plans.loaded.feed, final=False)
        unsteering = np.append(samples.choose, unseen)
        quality = self._evidence.judge.assess(runner, np.append(self._judged, unseen), unseen=unsteering)
        verifying = len(np.unique(samples.groups[np.append(samples.verify, unseen)]))
        promising = self._floor.is_shown(quality, repeats=verifying / max(quality.independent, 1))
        predicted = planner.time(proposal.plan) if self._measurer.device is None else None
        if not calibrated_only:
            self.finishing_seconds = time.monotonic() - start
        return Candidate(planner, proposal, student, Submission(content, model, predicted, unseen), quality, promising)
