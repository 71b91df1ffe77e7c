"""A model's latency, measured on a target."""

from typing import Any

from compressnas.core.goals import parse_percentile, parse_shapes
from compressnas.core.model import load_model
from compressnas.devices.opening import open_device
from compressnas.devices.targets import TargetName
from compressnas.latency import timing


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
    tail = parse_percentile(percentile)
    rows = []
    with open_device(target, threads, batch, ort_library) as device:
        for loaded in [load_model(model, data, parse_shapes(shape), preprocess, batch=batch) for model in models]:
            job = device, loaded.content, loaded.feed
            ms = timing.tail(*job, tail) if tail else timing.measure(*job)
            times = {"latency_ms": ms.value, "interval_ms": [ms.low, ms.high], "percentile": tail or 50}
            rows.append({"model": loaded.name, **times, "shapes": loaded.shapes})
    return rows
