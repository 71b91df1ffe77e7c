"""A float model as the file that suits a target, calibrated on the samples."""

import numpy as np
import onnx_ir as ir

from compressnas.devices.capabilities import Capabilities
from compressnas.precision.calibration import CALIBRATION_SAMPLES, calibrate
from compressnas.precision.lower import lowered
from compressnas.training.teacher import Teacher


class Lowering:
    """Lowers models for one target. `samples` are those that it calibrates on, which show every class."""

    def __init__(self, teacher: Teacher, covering: np.ndarray, capabilities: Capabilities) -> None:
        self._teacher = teacher
        self._capabilities = capabilities
        self.samples = np.array(list(dict.fromkeys([*teacher.samples.fit[:CALIBRATION_SAMPLES], *covering])))

    @property
    def unseen(self) -> np.ndarray:
        """The samples of the fitting split that calibration leaves alone."""
        fit = self._teacher.samples.fit
        return fit[~np.isin(fit, self.samples)]

    def __call__(self, model: ir.Model, precision: str | None, floats: set[str]) -> bytes:
        calibration = None
        if precision == "int8":
            feeds = (batch.feed for batch in self._teacher.batches(self.samples))
            calibration = calibrate(self._teacher.executor(model), feeds)
        may_saturate = self._capabilities.saturates is not False
        return lowered(model, precision, floats, calibration, may_saturate, self._capabilities.int8_form == "symmetric")
