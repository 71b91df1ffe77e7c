"""Ship a model as it is, or in a lower precision: one ONNX file, and an engine on a TensorRT target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from compressnas.core import goals
from compressnas.core.measuring import Measurer, open_measurer
from compressnas.core.model import LoadedModel, load_model
from compressnas.core.report import command_line, result_of
from compressnas.core.result import Result, checked_folder, publish
from compressnas.core.verifier import Submission, Verdict, Verifier
from compressnas.devices.targets import TargetName
from compressnas.errors import InputError
from compressnas.quality.floor import DEFAULT_CONFIDENCE, Floor

SECONDS = 600  # The time that the checks on the samples are sized for.


def _in_low_precision(loaded: LoadedModel, measurer: Measurer, precision: str, floor: Floor) -> Verdict:
    # These bring torch, which shipping a model as it is need not wait for.
    from compressnas.compression.changes import interface_notes
    from compressnas.compression.lowering import Lowering
    from compressnas.core.evidence import VERIFYING, Evidence
    from compressnas.training.compute import compute_device
    from compressnas.training.teacher import Teacher

    loaded.check_shrinkable()
    evidence = Evidence(loaded, floor, SECONDS)
    evidence.cover_classes()
    loaded.reference.supply_states()
    lowering = Lowering(Teacher(loaded, compute_device("cpu")), evidence.covering, measurer.capabilities, SECONDS)
    content = lowering(loaded.model, precision, set())
    unseen = lowering.unseen[: evidence.affordable(VERIFYING) if floor.needs_evidence else 0]
    verdict = evidence.verifier(measurer).verify(Submission(content, loaded.model, unseen=unseen), goals.Goal())
    changes = [{"lever": "precision", "to": precision, "except": []}]
    return replace(verdict, details={"changes": changes, "interface_changes": interface_notes(loaded, content)})


def export(
    model: Any,
    out: TargetName | None = None,
    *,
    target: TargetName = "local",
    precision: str | None = None,
    min_fidelity: float | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    outputs: str | Sequence[str] | Mapping[str, str] | None = None,
    threads: int | None = None,
    batch: int | None = None,
    ort_library: TargetName | None = None,
    data: Any = None,
    shape: Any = None,
    preprocess: str | None = None,
    tokenizer: TargetName | None = None,
    labels: Any = None,
) -> Result:
    """Time the model on the target and check its outputs there. `precision`, fp16 or int8, needs samples."""
    command = command_line(export, locals())
    floor = goals.parse_floor(min_fidelity, None, confidence)
    precision = None if precision is None or precision.lower() == "fp32" else precision.lower()
    if precision not in (None, "fp16", "int8"):
        raise InputError(f"There is no precision '{precision}'; give fp16 or int8.")
    if precision and data is None:
        raise InputError(f"--precision {precision} changes the outputs, which only samples can judge; give --data.")
    if labels is not None and not precision:
        raise InputError("--labels judge a change of precision; give --precision, or leave them out.")
    folder = checked_folder(out, [model, data, labels])
    with open_measurer(target, None, threads, batch, None, ort_library) as measurer:
        assert measurer.device is not None
        loaded = load_model(model, data, goals.parse_shapes(shape), preprocess, 0, batch, outputs, tokenizer, labels)
        measurer.device.shape_ranges = loaded.shape_ranges
        if precision:
            verdict = _in_low_precision(loaded, measurer, precision, floor)
        else:
            verdict = Verifier(loaded, measurer, floor).verify_original(goals.Goal())
        result = result_of(verdict, loaded, measurer, {"command": command})
    if folder is not None:
        publish([result], folder)
    return result
