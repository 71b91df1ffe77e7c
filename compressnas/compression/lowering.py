"""A float model as the file that suits a target, calibrated on the samples."""

import numpy as np
import onnx_ir as ir

from compressnas.devices.capabilities import Capabilities
from compressnas.precision.calibration import Calibration, calibrate
from compressnas.precision.learned_ranges import RoundingNetwork
from compressnas.precision.lower import lowered
from compressnas.precision.placement import static_nodes
from compressnas.training.teacher import Teacher

FEWEST_SAMPLES, MOST_SAMPLES = 16, 48  # To calibrate on, besides one of each class.
PASSES = 2  # Through the teacher, for each sample. A thorough calibration takes twice as many.
CALIBRATING, THOROUGH = 0.05, 0.3  # Shares of the time limit: for those samples, and the most for a thorough one.


class Lowering:
    """Lowers models for one target. `samples` are those that it calibrates on, which show every class."""

    def __init__(self, teacher: Teacher, covering: np.ndarray, capabilities: Capabilities, limit: float) -> None:
        self._teacher = teacher
        self._may_saturate = capabilities.saturates is not False
        self._symmetric = capabilities.int8_form == "symmetric"
        each = PASSES * teacher.seconds_per_sample
        count = int(np.clip(CALIBRATING * limit / each, FEWEST_SAMPLES, MOST_SAMPLES))
        self.samples = np.array(list(dict.fromkeys([*teacher.samples.fit[:count], *covering])))
        self.seconds = each * len(self.samples)  # A student is cheaper than the teacher, so this covers either kind.
        self.thorough = 2 * self.seconds < THOROUGH * limit

    @property
    def unseen(self) -> np.ndarray:
        """The samples of the fitting split that calibration leaves alone."""
        fit = self._teacher.samples.fit
        return fit[~np.isin(fit, self.samples)]

    def _calibration(self, model: ir.Model, floats: set[str]) -> Calibration:
        convolves = any(node.op_type == "Conv" for node in static_nodes(model, floats))
        feeds = (batch.feed for batch in self._teacher.batches(self.samples))
        heads = self._teacher.heads if self.thorough and convolves else ()
        return calibrate(self._teacher.executor(model), feeds, heads)

    def rounding(self, model: ir.Model, floats: set[str]) -> RoundingNetwork:
        """The model as it will compute in int8, to be trained."""
        return RoundingNetwork(model, self._teacher, floats, self._calibration(model, floats), self._symmetric)

    def __call__(
        self, model: ir.Model, precision: str | None, floats: set[str], calibration: Calibration | None = None
    ) -> bytes:
        if precision == "int8":
            calibration = calibration or self._calibration(model, floats)
        return lowered(model, precision, floats, calibration, self._may_saturate, self._symmetric)
