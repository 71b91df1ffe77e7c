"""Ship a model as it is, or in a lower precision: one ONNX file, and an engine on a TensorRT target."""

from dataclasses import replace
from typing import Any

from compressnas.devices.base import TOLERANCES, relative_error
from compressnas.devices.targets import TargetName
from compressnas.errors import InputError, TargetError
from compressnas.pipeline import goals
from compressnas.pipeline.bench import Bench, open_bench, run_here
from compressnas.pipeline.report import command_line, judged, new_report, result_of, target_facts
from compressnas.pipeline.result import Result, checked_folder, publish
from compressnas.pipeline.subject import Subject, load_subject


def _as_it_is(subject: Subject, bench: Bench) -> Result:
    assert bench.device is not None
    ms, engine = bench.measure(subject.content, subject.feed), bench.device.engine(subject.content, subject.feed)
    if engine is None:
        runners = bench.device.load(subject.content, subject.feed), run_here(subject.content)
        error = relative_error(*(run(subject.feed) for run in runners))
        if error > TOLERANCES["int8" if subject.quantised else "fp16"]:
            raise TargetError(f"The target's outputs are {error:.0%} off this machine's; check its runtime.")
    report = new_report(
        "met",
        f"The model takes {ms.value:.3g} ms (measured), and the target's outputs match the ONNX file's.",
        original_ms=ms.value,
        latency_ms=ms.value,
        latency_interval_ms=[ms.low, ms.high],
        speedup=1.0,
        model=subject.name,
        shapes=subject.shapes,
    )
    return Result(report | target_facts(bench, engine), subject.content, subject.original, engine)


def _lowered(subject: Subject, bench: Bench, precision: str, floor: goals.Floor) -> Result:
    from compressnas.execution.network import Network
    from compressnas.levers.quantisation import CALIBRATION_SAMPLES, calibrate
    from compressnas.pipeline.changes import interface_notes
    from compressnas.pipeline.plans import lowered
    from compressnas.recovery.fidelity import Judge

    samples, symmetric = subject.samples, bench.identity.builds_engines
    assert samples is not None
    subject.check_shrinkable()
    judge, calibration = Judge(subject.original, run_here(subject.content), samples, None), None
    if precision == "int8":
        feeds = (batch.feed for batch in samples.deployed(samples.fit[:CALIBRATION_SAMPLES]))
        calibration = calibrate(Network(subject.model), feeds)
    content = lowered(subject.model, precision, set(), calibration, saturating=True, symmetric=symmetric)
    times = bench.compare(subject.content, content, subject.feed, goals.Goal(), seconds=1.5)
    verdict = judged(goals.Goal(), floor, content, subject.model, times, subject, bench, judge)
    details = {"changes": [{"lever": "precision", "to": precision, "except": []}]}
    return result_of(
        replace(verdict, details=details), subject, bench, {"interface_changes": interface_notes(subject, content)}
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
    with open_bench(target, None, threads, batch, None, ort_library) as bench:
        assert bench.device is not None
        subject = load_subject(model, data, goals.parse_shapes(shape), preprocess, batch=batch)
        bench.device.shape_ranges = subject.shape_ranges
        result = _lowered(subject, bench, precision, floor) if precision else _as_it_is(subject, bench)
    result.report["command"] = command
    if folder is not None:
        publish([result], folder)
    return result
