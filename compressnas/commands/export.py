"""Ship a model as it is, or in a lower precision: one ONNX file, and an engine on a TensorRT target."""

from dataclasses import replace
from typing import Any

from compressnas.core import goals
from compressnas.core.measuring import Measurer, open_measurer, run_here
from compressnas.core.model import LoadedModel, load_model
from compressnas.core.report import command_line, judged, new_report, result_of, target_facts
from compressnas.core.result import Result, checked_folder, publish
from compressnas.devices.base import TOLERANCES, relative_error
from compressnas.devices.targets import TargetName
from compressnas.errors import InputError, TargetError
from compressnas.quality.floor import Floor


def _as_it_is(loaded: LoadedModel, measurer: Measurer) -> Result:
    assert measurer.device is not None
    ms, engine = measurer.measure(loaded.content, loaded.feed), measurer.device.engine(loaded.content, loaded.feed)
    if engine is None:
        runners = measurer.device.load(loaded.content, loaded.feed), run_here(loaded.content)
        error = relative_error(*(run(loaded.feed) for run in runners))
        if error > TOLERANCES["int8" if loaded.quantised else "fp16"]:
            raise TargetError(f"The target's outputs are {error:.0%} off this machine's; check its runtime.")
    report = new_report(
        "met",
        f"The model takes {ms.value:.3g} ms (measured), and the target's outputs match the ONNX file's.",
        original_ms=ms.value,
        latency_ms=ms.value,
        latency_interval_ms=[ms.low, ms.high],
        speedup=1.0,
        model=loaded.name,
        shapes=loaded.shapes,
    )
    return Result(report | target_facts(measurer, engine), loaded.content, loaded.original, engine)


def _lowered(loaded: LoadedModel, measurer: Measurer, precision: str, floor: Floor) -> Result:
    from compressnas.compression.changes import interface_notes
    from compressnas.execution.network import Network
    from compressnas.precision.calibration import CALIBRATION_SAMPLES, calibrate
    from compressnas.precision.lower import lowered
    from compressnas.quality.judge import Judge

    samples, symmetric = loaded.samples, measurer.identity.builds_engines
    assert samples is not None
    loaded.check_shrinkable()
    judge, calibration = Judge(loaded.original, run_here(loaded.content), samples, None), None
    if precision == "int8":
        feeds = (batch.feed for batch in samples.deployed(samples.fit[:CALIBRATION_SAMPLES]))
        calibration = calibrate(Network(loaded.model), feeds)
    content = lowered(loaded.model, precision, set(), calibration, saturating=True, symmetric=symmetric)
    times = measurer.compare(loaded.content, content, loaded.feed, goals.Goal(), seconds=1.5)
    verdict = judged(goals.Goal(), floor, content, loaded.model, times, loaded, measurer, judge)
    details = {"changes": [{"lever": "precision", "to": precision, "except": []}]}
    return result_of(
        replace(verdict, details=details), loaded, measurer, {"interface_changes": interface_notes(loaded, content)}
    )


def export(
    model: Any,
    out: TargetName | None = None,
    *,
    target: TargetName = "local",
    precision: str | None = None,
    min_fidelity: float | None = None,
    threads: int | None = None,
    batch: int | None = None,
    ort_library: TargetName | None = None,
    data: Any = None,
    shape: Any = None,
    preprocess: str | None = None,
) -> Result:
    """Time the model on the target and check its outputs there. `precision`, fp16 or int8, needs samples."""
    command, floor = command_line(export, locals()), goals.parse_floor(min_fidelity, None)
    precision = None if precision is None or precision.lower() == "fp32" else precision.lower()
    if precision not in (None, "fp16", "int8"):
        raise InputError(f"There is no precision '{precision}'; give fp16 or int8.")
    if precision and data is None:
        raise InputError(f"--precision {precision} changes the outputs, which only samples can judge; give --data.")
    folder = checked_folder(out, [model, data])
    with open_measurer(target, None, threads, batch, None, ort_library) as measurer:
        assert measurer.device is not None
        loaded = load_model(model, data, goals.parse_shapes(shape), preprocess, batch=batch)
        measurer.device.shape_ranges = loaded.shape_ranges
        result = _lowered(loaded, measurer, precision, floor) if precision else _as_it_is(loaded, measurer)
    result.report["command"] = command
    if folder is not None:
        publish([result], folder)
    return result
