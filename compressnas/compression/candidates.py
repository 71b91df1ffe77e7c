"""From a plan to a model that is ready to ship: refit, distil, lower the precision, judge."""

import time
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from compressnas.compression.planner import Planner, Proposal
from compressnas.core.clock import Clock
from compressnas.core.measuring import Measurer
from compressnas.levers.base import Findings
from compressnas.precision.calibration import CALIBRATION_SAMPLES, calibrate
from compressnas.precision.lower import lowered
from compressnas.quality.judge import Judge, Quality
from compressnas.recovery.distil import Distiller
from compressnas.recovery.refit import Refit
from compressnas.recovery.student import Student
from compressnas.training.augment import Augmenter
from compressnas.training.teacher import Teacher

MAX_JUDGED = 512


@dataclass(frozen=True)
class Candidate:
    planner: Planner
    proposal: Proposal
    student: Student
    float_model: ir.Model
    content: bytes
    quality: Quality  # On the choosing split.


class CandidateBuilder:
    def __init__(self, teacher: Teacher, judge: Judge, measurer: Measurer, clock: Clock, seed: int) -> None:
        self.teacher, self._judge, self._measurer, self._clock, self.seed = teacher, judge, measurer, clock, seed
        self._saturating = False if measurer.identity.builds_engines else None
        affordable = int(0.01 * clock.limit / teacher.seconds_per_sample)
        self._judged = teacher.samples.choose[: min(max(affordable, 32), MAX_JUDGED)]
        self.finishing_seconds = 1 + 2 * len(self._judged) * teacher.seconds_per_sample

    @cached_property
    def _augmenter(self) -> Augmenter:
        return Augmenter(self.teacher, self.seed)

    def refitted(self, planner: Planner, proposal: Proposal, findings: Findings, seconds: float) -> Student:
        student = planner.plans.student(proposal.plan, findings)
        if planner.plans.reshapes(proposal.plan):
            self.refit(student, seconds)
        return student

    def refit(self, student: Student, seconds: float) -> None:
        refit = Refit(student, self.teacher, self._augmenter, self.seed)
        with self._clock.stage("Refitting") as advance:
            refit.run(refit.affordable(seconds), advance)

    def distil(self, student: Student, seconds: float) -> None:
        with self._clock.stage("Distilling") as advance:
            Distiller(student, self.teacher, self._augmenter, self.seed).run(seconds, advance)

    def finish(self, planner: Planner, proposal: Proposal, student: Student) -> Candidate:
        start = time.monotonic()
        model, precision = planner.plans.finished(student), planner.plans.precision(proposal.plan)
        floats, calibration = planner.plans.float_nodes(proposal.plan), None
        if precision == "int8":
            batches = self.teacher.batches(self.teacher.samples.fit[:CALIBRATION_SAMPLES])
            calibration = calibrate(self.teacher.executor(model), (batch.feed for batch in batches))
        trials = {}
        # Whether the target saturates on full-range weights is found by trying both, once.
        for saturating in (
            [False, True] if precision == "int8" and self._saturating is None else [bool(self._saturating)]
        ):
            content = lowered(model, precision, floats, calibration, saturating, planner.plans.symmetric)
            quality = self._judge.assess(
                self._measurer.runner(content, planner.plans.loaded.feed, final=False), self._judged
            )
            trials[saturating] = Candidate(planner, proposal, student, model, content, quality)
        saturating = min(trials, key=lambda own: trials[own].quality.divergence)
        self._saturating = saturating if len(trials) > 1 else self._saturating
        self.finishing_seconds = (time.monotonic() - start) / len(trials)
        return trials[saturating]
