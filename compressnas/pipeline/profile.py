"""Measure a latency table that covers a model's plans."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compressnas.devices.base import Device
from compressnas.devices.targets import open_device
from compressnas.errors import InputError
from compressnas.files import content_key
from compressnas.latency import profiling
from compressnas.latency.layers import FLOAT
from compressnas.latency.table import TableFile
from compressnas.levers.precision import Precision
from compressnas.pipeline.goals import parse_levers, parse_seconds, parse_shapes
from compressnas.pipeline.plan_latency import PlanLayers
from compressnas.pipeline.plans import Plans, lowered, make_levers
from compressnas.pipeline.progress import Clock
from compressnas.pipeline.subject import Subject, load_subject
from compressnas.search.space import Plan

VARIANTS_PER_LEVER = {"width": 10, "rank": 8, "resolution": 4}
EXCEPTION_SHARE = 0.25


def measure_steps(device: Device, file: TableFile) -> None:
    for family in ("convolution", "matrix"):
        if family not in file.table.width_steps:
            step = profiling.measure_width_step(device, family)
            with file as table:
                table.width_steps.setdefault(family, step)


def low_precisions(subject: Subject, offered: Sequence[str], levers: Sequence[str]) -> Sequence[str]:
    return offered if "precision" in levers and subject.weight_types == {"FLOAT"} else ()


def _variant(plans: Plans, number: int) -> Plan:
    """The original first. Then sizes spread evenly from large to small, in float and in the low precision by turns."""
    random, plan, last = np.random.default_rng(number), plans.original.copy(), plans.everything.last
    if precision := plans.span("precision"):
        number, low = divmod(number, 2)
        excepting = number % 2 == 1 or len(plans.levers) == 1 and number > 0
        # The exceptions take turns, so that a few variants show every layer in float.
        turn = (np.arange(len(precision)) + (number if len(plans.levers) == 1 else number // 2)) % round(
            1 / EXCEPTION_SHARE
        )
        plan[precision] = low * ((turn > 0) | (not excepting))
        plan[precision[0]] = low
    if number == 0:
        return plan
    size = (0.2 + number * 0.618) % 1
    levels = np.rint(np.clip(size + random.uniform(-0.3, 0.3, len(plan)), 0, 1) * last).astype(int)
    plan[plans.span("width")] = levels[plans.span("width")]
    if number % 3:
        rank = plans.span("rank")
        plan[rank] = np.maximum(random.integers(0, last[rank] + 1), 1)
    resolution = plans.span("resolution")
    plan[resolution] = number * 3 % (last[resolution] + 1)
    return plan


def _profile(layers: PlanLayers, plan: Plan, device: Device) -> tuple[Any, float]:
    plans, listing = layers.plans, layers.listing(plan)
    model = plans.finished(plans.student(plan, None))
    layer_of = {name: index for index, (slot, _) in enumerate(listing) for name in slot.layer.members}
    floats = {profiling.tag(name, layer_of[name]) for name in plans.float_nodes(plan) if name in layer_of}
    profiling.tag_layers(model, layer_of)
    signatures = [signature for _, signature in listing]
    converted = [signature.precision.startswith(f"{FLOAT} in") for signature in signatures]
    job = lowered(model, plans.precision(plan), floats), plans.subject.feed
    return profiling.profile_variant(device, job, signatures, converted)


def cover(
    layers: PlanLayers,
    device: Device,
    file: TableFile,
    seconds: float,
    advance: Callable[[float], None] = lambda share: None,
    most: int | None = None,
) -> None:
    """Time variants until the table has enough of this model, or time is up and it has the fewest that will do."""
    plans = layers.plans
    key = content_key(
        [(slot.layer.kind, slot.sizes.tolist()) for slot in layers.slots],
        layers.precisions,
        [lever.name for lever in plans.levers],
    )
    each = 2 if plans.lever(Precision) else 1
    wanted = most or each * (3 + each + sum(VARIANTS_PER_LEVER.get(lever.name, 0) for lever in plans.levers))
    start = time.monotonic()
    while (done := file.table.variants.get(key, 0)) < wanted:
        if done >= 4 * each and time.monotonic() - start > seconds:
            break
        measured, reference_ms = _profile(layers, _variant(plans, done), device)
        with file as table:
            profiling.record(table, measured, reference_ms)
            table.variants[key] = max(table.variants.get(key, 0), done + 1)
        advance(max(done / wanted, (time.monotonic() - start) / max(seconds, 1e-3)))


def profile(
    *models: Any,
    target: str | os.PathLike[str] = "local",
    out: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    levers: str | Sequence[str] | None = None,
    data: Any = None,
    shape: Any = None,
    preprocess: str | None = None,
    time_limit: str | float = "10m",
    progress: bool = False,
) -> Path:
    """Measure the layers of the models' plans into a table, by default the target's cached one. Returns its path."""
    if not models:
        raise InputError("There is no model to profile; name one or more.")
    clock, names, device = (
        Clock(parse_seconds(time_limit), progress),
        parse_levers(levers),
        open_device(target, threads),
    )
    if out is not None and (Path(out).is_dir() or not Path(out).parent.is_dir()):
        raise InputError(f"Cannot write the table to {out}; name a file in a folder that exists.")
    file = TableFile(device.identity, None if out is None else Path(out))
    subjects = [load_subject(model, data, parse_shapes(shape), preprocess) for model in models]
    measure_steps(device, file)
    for position, subject in enumerate(subjects):
        usable = () if subject.quantised else names
        precisions: Sequence[str | None] = low_precisions(subject, device.precisions, usable) or [None]
        for precision in precisions:
            layers = PlanLayers(Plans(subject, make_levers(subject, usable, file.table.width_steps, precision)))
            with clock.stage(f"Timing variants of {subject.name}") as advance:
                cover(layers, device, file, 0.9 * clock.left / (len(subjects) - position) / len(precisions), advance)
    return file.path
