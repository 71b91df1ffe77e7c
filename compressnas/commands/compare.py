"""Time and judge any model against another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from compressnas.core import goals
from compressnas.core.measuring import open_measurer
from compressnas.core.messages import describe_comparison
from compressnas.core.model import LoadedModel, load_model
from compressnas.core.report import command_line, result_of
from compressnas.core.result import checked_folder, publish
from compressnas.core.verifier import Submission, Verifier
from compressnas.devices.targets import TargetName
from compressnas.errors import InputError
from compressnas.quality.floor import DEFAULT_CONFIDENCE
from compressnas.quality.judge import Judge
from compressnas.quality.metric import Metric


def _check_alike(first: LoadedModel, second: LoadedModel) -> None:
    inputs = [{spec.name: spec.dtype for spec in loaded.interface.inputs} for loaded in (first, second)]
    if inputs[0] != inputs[1]:
        raise InputError(
            f"{first.name} takes {first.interface.describe()}, but {second.name} takes {second.interface.describe()}; "
            "compare models with the same inputs."
        )
    if first.interface.outputs != second.interface.outputs:
        raise InputError(
            f"{first.name} gives {list(first.interface.outputs)}, but {second.name} gives "
            f"{list(second.interface.outputs)}; compare models with the same outputs, in the same order."
        )


def compare(
    original: Any,
    other: Any,
    data: Any,
    out: TargetName | None = None,
    *,
    target: TargetName = "local",
    min_fidelity: float | None = None,
    max_drop: float | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    outputs: str | Sequence[str] | Mapping[str, str] | None = None,
    threads: int | None = None,
    batch: int | None = None,
    percentile: float | str | None = None,
    ort_library: TargetName | None = None,
    shape: Any = None,
    preprocess: str | None = None,
    tokenizer: TargetName | None = None,
    labels: Any = None,
    metric: Metric | None = None,
) -> dict[str, Any]:
    """The report on `other` as a replacement for `original`. Every sample is evidence, so give ones new to it.

    With `out`, the two reports are written there too, and no model.
    """
    command = command_line(compare, locals())
    folder = checked_folder(out, [original, other, data])
    floor = goals.parse_floor(min_fidelity, max_drop, confidence)
    if data is None:
        raise InputError("There are no samples; give some with --data.")
    with open_measurer(target, None, threads, batch, goals.parse_percentile(percentile), ort_library) as measurer:
        first = load_model(original, data, goals.parse_shapes(shape), preprocess, 0, batch, outputs, tokenizer, labels)
        assert first.samples is not None and measurer.device is not None
        second = load_model(other, shapes=first.shapes)
        _check_alike(first, second)
        measurer.device.shape_ranges = first.shape_ranges
        verifier = Verifier(first, measurer, floor, Judge(first.reference, first.kinds, metric))
        unseen = np.append(first.samples.fit, first.samples.choose)
        unseen = unseen[np.argsort(~first.samples.labelled[unseen], kind="stable")]  # Not all may be judged.
        verdict = verifier.verify(Submission(second.content, second.original, unseen=unseen), goals.Goal())
        message = describe_comparison(verdict, second.name, measurer.percentile)
        facts = {"message": message, "other": second.name, "command": command}
        result = result_of(verdict, first, measurer, facts)
    if folder is not None:
        publish([replace(result, content=b"", built=None)], folder)
    return result.report
