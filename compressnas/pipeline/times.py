"""A model's latency: measured on a target, or predicted by a table."""

import os
from pathlib import Path
from typing import Any

from compressnas.devices.targets import open_device
from compressnas.errors import InputError
from compressnas.latency import timing
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import Table, TableFile, read_table
from compressnas.pipeline.goals import parse_shapes
from compressnas.pipeline.subject import Subject, load_subject


def measure(
    *models: Any,
    target: str | os.PathLike[str] = "local",
    threads: int | None = None,
    data: Any = None,
    shape: Any = None,
    preprocess: str | None = None,
) -> list[dict[str, Any]]:
    """Time each model on the target: the median, with its 95% interval."""
    device, rows = open_device(target, threads), []
    for subject in [load_subject(model, data, parse_shapes(shape), preprocess) for model in models]:
        ms = timing.measure(device, subject.content, subject.feed)
        rows.append(
            {"model": subject.name, "latency_ms": ms.value, "interval_ms": [ms.low, ms.high], "shapes": subject.shapes}
        )
    return rows


def predicted_ms(subject: Subject, table: Table) -> float:
    predictor = Predictor(table)
    times = [(layer, predictor.layer_ms(layer.signature())) for layer in subject.layers]
    if uncovered := [layer for layer, ms in times if ms is None]:
        raise InputError(
            f"The table does not cover {len(uncovered)} of the layers of {subject.name}, such as "
            f"'{uncovered[0].node.name}' ({uncovered[0].kind}); run `compressnas profile` on this model to extend it."
        )
    return sum(ms or 0 for _, ms in times)


def predict(
    *models: Any,
    table: str | os.PathLike[str] | None = None,
    data: Any = None,
    shape: Any = None,
    preprocess: str | None = None,
) -> list[dict[str, Any]]:
    """Each model's latency by a table, by default this machine's cached one."""
    entries = TableFile(open_device("local").identity).table if table is None else read_table(Path(table))
    subjects = (load_subject(model, data, parse_shapes(shape), preprocess) for model in models)
    return [{"model": own.name, "latency_ms": predicted_ms(own, entries), "shapes": own.shapes} for own in subjects]
