"""A model's latency: measured on a target, or predicted by a table."""

from pathlib import Path
from typing import Any

from compressnas.devices.opening import open_device
from compressnas.devices.targets import TargetName
from compressnas.latency import timing
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import TableFile, read_table
from compressnas.pipeline.goals import parse_percentile, parse_shapes
from compressnas.pipeline.prediction import predicted_ms
from compressnas.pipeline.subject import load_subject


def measure(
    *models: Any,
    target: TargetName = "local",
    threads: int | None = None,
    batch: int | None = None,
    percentile: float | str | None = None,
    ort_library: TargetName | None = None,
    data: Any = None,
    shape: Any = None,
    preprocess: str | None = None,
) -> list[dict[str, Any]]:
    """Time each model on the target: the median or another percentile, with its 95% interval."""
    tail, rows = parse_percentile(percentile), []
    with open_device(target, threads, batch, ort_library) as device:
        for subject in [load_subject(model, data, parse_shapes(shape), preprocess, batch=batch) for model in models]:
            job = device, subject.content, subject.feed
            ms = timing.tail(*job, tail) if tail else timing.measure(*job)
            times = {"latency_ms": ms.value, "interval_ms": [ms.low, ms.high], "percentile": tail or 50}
            rows.append({"model": subject.name, **times, "shapes": subject.shapes})
    return rows


def predict(
    *models: Any,
    table: TargetName | None = None,
    batch: int | None = None,
    data: Any = None,
    shape: Any = None,
    preprocess: str | None = None,
) -> list[dict[str, Any]]:
    """Each model's latency by a table, by default this machine's cached one."""
    if table is None:
        with open_device("local", batch=batch) as device:
            entries = TableFile(device.identity).table
    else:
        entries = read_table(Path(table))
    predictor, batch = Predictor(entries), batch or entries.identity.stated_batch
    subjects = (load_subject(model, data, parse_shapes(shape), preprocess, batch=batch) for model in models)
    return [{"model": own.name, "latency_ms": predicted_ms(own, predictor), "shapes": own.shapes} for own in subjects]
