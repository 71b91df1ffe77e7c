"""A model's latency, predicted by a table."""

from pathlib import Path
from typing import Any

from compressnas.core.goals import parse_shapes
from compressnas.core.model import load_model
from compressnas.core.prediction import MOST_ESTIMATED, predicted
from compressnas.devices.opening import open_device
from compressnas.devices.targets import TargetName
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import TableFile, read_table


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
    predictor = Predictor(entries)
    batch = batch or entries.identity.stated_batch
    rows = []
    for model in models:
        loaded = load_model(model, data, parse_shapes(shape), preprocess, batch=batch)
        found = predicted(loaded, predictor, MOST_ESTIMATED)
        rows.append(
            {"model": loaded.name, "latency_ms": found.ms, "shapes": loaded.shapes, "estimated_ms": found.estimated_ms}
        )
    return rows
