"""What int8 in every layer, and nothing else, would have given. It is for the report, and steers nothing."""

from copy import copy
from typing import Any

from compressnas.compression.candidates import MOST_JUDGED, Candidate
from compressnas.compression.planner import TIMING_SECONDS
from compressnas.compression.profiling import low_precisions
from compressnas.compression.stages import Stages
from compressnas.core.model import LoadedModel
from compressnas.core.verifier import Verdict
from compressnas.errors import TargetError
from compressnas.latency import timing
from compressnas.levers.failures import may_be_a_levers_fault
from compressnas.quality.judge import Judge

SHARE = 0.02  # Of the time limit.
FEWEST_SAMPLES = 16  # To calibrate on, and to judge on. Fewer would be unfair to int8.
# What the work costs: in passes of the teacher for each sample, in runs on the target, and in seconds.
CALIBRATING_PASSES, JUDGING_PASSES = 4, 1
TIMING_RUNS = 16
LOWERING_SECONDS, SECONDS_PER_LAYER, SECONDS_PER_BYTE = 0.2, 0.008, 3e-8


def _is_plain(candidate: Candidate) -> bool:
    plans, plan = candidate.planner.plans, candidate.proposal.plan
    return plans.precision(plan) == "int8" and not plans.reshapes(plan) and not plans.float_nodes(plan)


class PlainInt8:
    """Makes, times and judges that model once, on as many samples as its share of the time allows."""

    def __init__(self, loaded: LoadedModel, stages: Stages, judge: Judge) -> None:
        self._loaded = loaded
        self._stages = stages
        self._judge = judge
        self.record: dict[str, Any] | None = None
        capabilities = stages.measurer.capabilities
        offered = "int8" in low_precisions(loaded, capabilities.precisions, ["precision"])
        self._pending = offered and stages.measurer.device is not None and not capabilities.slow_builds

        share = SHARE * stages.clock.limit
        one_pass, one_run = stages.builder.teacher.seconds_per_sample, stages.original_ms / 1000
        self._timing_seconds = min(TIMING_SECONDS, share / 4)
        lowering = LOWERING_SECONDS + SECONDS_PER_LAYER * len(loaded.layers) + SECONDS_PER_BYTE * len(loaded.content)
        spare = share - lowering - max(self._timing_seconds, TIMING_RUNS * one_run)
        calibrating, judging = CALIBRATING_PASSES * one_pass, JUDGING_PASSES * one_pass + one_run + 5e-4
        self._calibrated = stages.builder.lowering.samples[: max(int(spare / (calibrating + judging)), 0)]
        judged = int((spare - calibrating * len(self._calibrated)) / judging)
        self._judged = stages.builder.teacher.samples.choose[: min(max(judged, FEWEST_SAMPLES), MOST_JUDGED)]
        self._affordable = spare >= FEWEST_SAMPLES * (calibrating + judging)
        self._seconds = share - spare + calibrating * len(self._calibrated) + judging * len(self._judged)

    @property
    def seconds(self) -> float:
        """The time to keep free for it."""
        return self._seconds if self._pending and self._affordable else 0.0

    def measure(self, verdict: Verdict) -> None:
        """Fill `record`, after a goal's verdict, unless that is done or there is no time."""
        clock = self._stages.clock
        made = next((candidate.content for candidate in self._stages.made if _is_plain(candidate)), None)
        in_time = clock.left > (self._timing_seconds if made else self._seconds)
        if not (self._pending and (made or self._affordable) and in_time):
            return
        self._pending = False
        try:
            with clock.stage("Trying plain int8"):
                self.record = self._measured(made or self._lowered(), verdict)
        except Exception as error:  # A verified result must not be lost to a figure that only stands beside it.
            if not (may_be_a_levers_fault(error) or isinstance(error, TargetError)):
                raise

    def _lowered(self) -> bytes:
        lowering = copy(self._stages.builder.lowering)
        lowering.samples = self._calibrated
        lowering.thorough = False
        return lowering(self._loaded.model, "int8", set())

    def _measured(self, content: bytes, verdict: Verdict) -> dict[str, Any]:
        loaded, measurer = self._loaded, self._stages.measurer
        assert measurer.device is not None
        times = verdict.timing
        if content != verdict.submission.content or measurer.percentile:
            times = timing.compare(measurer.device, loaded.content, content, loaded.feed, self._timing_seconds, loads=2)
        quality = self._judge.assess(
            measurer.runner(content, loaded.feed, final=False), self._judged, unseen=self._judged
        )
        return {
            "speedup": times.speedup.value,
            "fidelity": quality.fidelity,
            "samples": quality.samples,
            "bytes": len(content),
        }
