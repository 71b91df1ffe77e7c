"""The final checks of a file. Only they judge it on the verifying samples, and only they grant `met`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer, run_here
from compressnas.core.model import LoadedModel
from compressnas.devices.base import TOLERANCES, Engine, relative_error
from compressnas.errors import TargetError, first_line, is_out_of_memory
from compressnas.graph.interface import interface
from compressnas.graph.runtime import RUNTIME_ERRORS
from compressnas.graph.storage import from_bytes
from compressnas.latency.timing import Comparison, exactly
from compressnas.quality.floor import Floor

if TYPE_CHECKING:
    from compressnas.core.differences import Difference
    from compressnas.quality.judge import Judge, LabelJudge, Quality

MAX_EVIDENCE = 1000


@dataclass(frozen=True)
class Submission:
    """A file to verify."""

    content: bytes = field(repr=False)
    float_model: ir.Model = field(repr=False)
    predicted: Comparison | None = None  # Its time by a table, which stands in where there is no device.
    # Samples of the fitting split that it was made without, which are evidence too.
    unseen: np.ndarray = field(default_factory=lambda: np.zeros(0, int))


@dataclass(frozen=True)
class Verdict:
    """What the final checks found."""

    goal: Goal
    floor: Floor
    submission: Submission
    timing: Comparison
    quality: Quality | None  # None for the original, where there are no samples.
    measured: bool
    changed: bool
    good_enough: bool
    fault: str | None = None  # How the file fails at another size of its inputs.
    engine: Engine | None = None
    details: dict[str, Any] = field(default_factory=dict)
    differences: Sequence[Difference] = ()  # The verifying samples on which it differs most.

    @property
    def in_time(self) -> bool:
        return self.goal.load(self.timing) <= 1

    @property
    def status(self) -> str:
        if not self.in_time or not self.good_enough or self.fault:
            return "missed"
        return "met" if self.measured else "predicted"


@dataclass(frozen=True)
class _Outline:
    """What is checked of an output at other sizes of the inputs."""

    shape: list[int]
    has_nan: bool


def _outline(output: Any) -> _Outline | None:
    """None for a sequence or a map."""
    if not isinstance(output, np.ndarray):
        return None
    return _Outline(list(output.shape), output.dtype.kind == "f" and bool(np.isnan(output).any()))


class Verifier:
    """Times a file on the target, and judges the outputs that it gives there against the floor."""

    def __init__(
        self,
        loaded: LoadedModel,
        measurer: Measurer,
        floor: Floor,
        judge: Judge | LabelJudge | None = None,
        watched: Sequence[np.ndarray] = (),
    ) -> None:
        """`watched` are samples of the other splits, on which damage counts too."""
        self._loaded = loaded
        self._measurer = measurer
        self._floor = floor
        self._judge = judge
        self._watched = watched
        self._timings: dict[tuple[bytes, Goal], Comparison] = {}
        self._qualities: dict[bytes, Quality] = {}
        self._differences: dict[bytes, list[Difference]] = {}

    def _quality(self, submission: Submission) -> Quality:
        samples, device = self._loaded.samples, self._measurer.device
        assert samples is not None and self._judge is not None
        if submission.content not in self._qualities:
            most = (device and device.most_checked) or len(samples)
            held_out = np.append(samples.verify, submission.unseen)[: min(most, max(len(samples.verify), MAX_EVIDENCE))]
            others = [indices[~np.isin(indices, held_out)][: most // 4] for indices in self._watched]
            runner = self._measurer.runner(submission.content, self._loaded.feed, final=True)
            quality = self._judge.assess(runner, held_out, others, submission.unseen)
            if submission.content != self._loaded.content:
                from compressnas.core.differences import DifferenceFinder  # It brings SciPy, as a judge does.

                finder = DifferenceFinder(self._loaded, runner, held_out, submission.unseen)
                self._differences[submission.content] = finder.worst(quality)
            self._qualities[submission.content] = quality
        return self._qualities[submission.content]

    def clears_floor(self, submission: Submission) -> bool:
        return self._floor.is_shown(self._quality(submission))

    @cached_property
    def _resized_outputs(self) -> list[list[_Outline | None]]:
        """For each feed of another size, the original's outputs in outline."""
        return [list(map(_outline, self._loaded.run(feed))) for feed in self._loaded.resized_feeds]

    def _fault_at_other_sizes(self, content: bytes) -> str | None:
        """It is run here, since an engine takes only the sizes that it was built for."""
        loaded = self._loaded
        if not loaded.resized_feeds:
            return None
        runner, inputs = run_here(content), interface(from_bytes(content)).inputs
        for feed, expected in zip(loaded.resized_feeds, self._resized_outputs, strict=True):
            sizes = {name: list(array.shape) for name, array in feed.items()}
            declared = (zip(spec.dims, sizes[spec.name], strict=True) for spec in inputs)
            if any(size not in (None, given) for pairs in declared for size, given in pairs):
                continue  # A network from a search says which sizes it takes.
            try:
                outputs = runner(feed)
            except RUNTIME_ERRORS as error:
                if is_out_of_memory(error):
                    raise
                return f"it does not run on inputs like {sizes}, which the original takes ({first_line(error)})"
            for name, ours, theirs in zip(loaded.interface.outputs, map(_outline, outputs), expected, strict=True):
                if ours is None or theirs is None or name in loaded.selections:
                    continue
                if ours.shape != theirs.shape:
                    return f"on inputs like {sizes}, '{name}' has the shape {ours.shape}, not {theirs.shape}"
                if ours.has_nan and not theirs.has_nan:
                    return f"on inputs like {sizes}, '{name}' has NaN values"
        return None

    def time(self, submission: Submission, goal: Goal, seconds: float) -> Comparison:
        """A file is timed once for a goal, so that a miss cannot be tried again until it passes."""
        loaded, measurer = self._loaded, self._measurer
        if measurer.device is None:
            assert submission.predicted is not None
            return submission.predicted
        key = submission.content, goal
        if key not in self._timings:
            self._timings[key] = measurer.compare(loaded.content, submission.content, loaded.feed, goal, seconds)
        return self._timings[key]

    def verify(self, submission: Submission, goal: Goal, seconds: float = 1.5) -> Verdict:
        """`seconds` are for the timing."""
        timing = self.time(submission, goal, seconds)
        fault = self._fault_at_other_sizes(submission.content)
        quality = self._quality(submission)
        measured, shown = self._measurer.device is not None, self._floor.is_shown(quality)
        verdict = Verdict(goal, self._floor, submission, timing, quality, measured, True, shown, fault)
        return self._with_engine(replace(verdict, differences=self._differences.get(submission.content, ())))

    def verify_original(self, goal: Goal, predicted_ms: float = 0.0) -> Verdict:
        """The original needs no evidence that it is like itself, only a target that runs it as this machine does."""
        loaded, measurer = self._loaded, self._measurer
        submission = Submission(loaded.content, loaded.original if self._judge is None else loaded.model)
        measured = measurer.device is not None
        ms = measurer.measure(loaded.content, loaded.feed) if measured else exactly(predicted_ms)
        quality = None if self._judge is None else self._quality(submission)
        alike = quality is None or loaded.reference.is_random or self._floor.looks_met(quality)
        timing = Comparison(ms, ms, exactly(1))
        verdict = self._with_engine(Verdict(goal, self._floor, submission, timing, quality, measured, False, alike))
        if quality is None and verdict.engine is None:  # An engine is checked as it is built.
            self._check_one_feed()
        return verdict

    def _check_one_feed(self) -> None:
        loaded = self._loaded
        outputs = self._measurer.runner(loaded.content, loaded.feed, final=True)(loaded.feed)
        expected = loaded.run(loaded.feed)
        error, noise = (relative_error(found, expected) for found in (outputs, loaded.run(loaded.feed)))
        if error > TOLERANCES["int8" if loaded.quantised else "fp16"] + 2 * noise:
            raise TargetError(f"The target's outputs are {error:.0%} off this machine's; check its runtime.")

    def _with_engine(self, verdict: Verdict) -> Verdict:
        device = self._measurer.device
        if device is None or verdict.status != "met":
            return verdict
        return replace(verdict, engine=device.engine(verdict.submission.content, self._loaded.feed))
