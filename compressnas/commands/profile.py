"""Measure, extend, merge and plot latency tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compressnas.compression.profiling import cover, low_precisions, plan_layers, sweep
from compressnas.core.clock import Clock
from compressnas.core.goals import parse_seconds, parse_shapes
from compressnas.core.model import LoadedModel, load_model
from compressnas.devices.base import Device
from compressnas.devices.opening import open_device
from compressnas.devices.targets import TargetName
from compressnas.errors import InputError
from compressnas.files import write_whole
from compressnas.latency import profiling
from compressnas.latency.table import TableFile, read_table
from compressnas.levers.catalogue import parse_levers
from compressnas.reporting import plots

STAIRCASE = range(32, 81)


def _writable(path: TargetName | None) -> Path | None:
    place = None if path is None else Path(path).expanduser()
    if place is not None and (place.is_dir() or not place.parent.is_dir()):
        raise InputError(f"Cannot write to {path}; name a file in a folder that exists.")
    return place


def _merged(paths: Sequence[TargetName], out: Path | None) -> TableFile:
    tables = [read_table(Path(path)) for path in paths]
    for path, other in zip(paths, tables, strict=True):
        if other.identity != tables[0].identity:
            raise InputError(
                f"{path} was measured on {other.identity.describe()}, not on {tables[0].identity.describe()}; "
                "merge only tables of one target."
            )
    file = TableFile(tables[0].identity, out)
    with file as table:
        for other in tables:
            table.merge(other)
    return file


def _cover_all(
    loaded_models: Sequence[LoadedModel], levers: Sequence[str], device: Device, file: TableFile, clock: Clock
) -> None:
    for position, loaded in enumerate(loaded_models):
        usable = () if loaded.quantised else levers
        precisions: Sequence[str | None] = low_precisions(loaded, device.capabilities.precisions, usable) or [None]
        for index, precision in enumerate(precisions):
            seconds = 0.9 * clock.left / (len(loaded_models) - position) / (len(precisions) - index)
            with clock.stage(f"Timing variants of {loaded.name}") as advance:
                layers = plan_layers(loaded, usable, file.table, precision)
                cover(layers, device, file, seconds, advance, thorough=True)
            for name, reason in layers.plans.dropped.items():
                clock.say(f"The table lacks the {name} lever for {loaded.name}. {reason}")


def profile(
    *models: Any,
    target: TargetName = "local",
    out: TargetName | None = None,
    threads: int | None = None,
    batch: int | None = None,
    ort_library: TargetName | None = None,
    levers: str | Sequence[str] | None = None,
    merge: Sequence[TargetName] | None = None,
    plot: TargetName | None = None,
    data: Any = None,
    shape: Any = None,
    preprocess: str | None = None,
    time_limit: str | float = "10m",
    progress: bool = False,
) -> Path:
    """Measure the layers of the models' plans, or with no model common layers, into a table. Returns its path.

    The table is by default the target's cached one. `merge` adds other tables to it, and nothing is measured.
    """
    clock = Clock(parse_seconds(time_limit), progress)
    names = parse_levers(levers)
    path, picture = _writable(out), _writable(plot)
    if picture and picture.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise InputError(f"--plot is {plot}; name an .svg, .png or .pdf file.")
    if merge and models:
        raise InputError("--merge measures nothing, so it takes no model; run the two apart.")
    if merge:
        file = _merged(merge, path)
    else:
        with open_device(target, threads, batch, ort_library) as device:
            file = TableFile.for_device(device, path)
            loaded_models = [load_model(model, data, parse_shapes(shape), preprocess, batch=batch) for model in models]
            profiling.measure_steps(device, file)
            if (picture or not models) and not file.table.staircase:
                times = profiling.time_widths(device, "convolution", STAIRCASE).round(6).clip(1e-6).tolist()
                with file as table:
                    table.staircase = dict(zip(STAIRCASE, times, strict=True))
            if models:
                _cover_all(loaded_models, names, device, file, clock)
            else:
                with clock.stage("Timing common layers") as advance:
                    sweep(device, file, names, clock.left - 2, advance)
    if picture:
        if not file.table.staircase:
            raise InputError(f"{file.path} has no staircase to plot; profile with --plot on the target.")
        drawn = plots.staircase(file.table.staircase, file.table.identity.describe(), picture.suffix[1:].lower())
        write_whole(picture, drawn)
    return file.path
