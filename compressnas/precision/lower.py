"""A float model as the file of a given precision."""

import onnx_ir as ir

from compressnas.graph.flow.guard import guard_of, guarded
from compressnas.graph.storage import to_bytes
from compressnas.precision.calibration import Calibration
from compressnas.precision.fp16 import to_fp16
from compressnas.precision.int8 import to_int8, to_symmetric_int8


def lowered(
    model: ir.Model,
    precision: str | None,
    floats: set[str],
    calibration: Calibration | None = None,
    saturating: bool = False,
    symmetric: bool = False,
) -> bytes:
    if precision == "int8" and symmetric:
        content = to_symmetric_int8(model, floats, calibration)
    elif precision == "int8":
        content = to_int8(model, floats, calibration, saturating)
    else:
        content = to_fp16(model, floats) if precision == "fp16" else to_bytes(model)
    return guarded(content, guard_of(model))
