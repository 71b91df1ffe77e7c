"""Fill a latency table: with variants of one model, so that it covers that model's plans, or with common layers."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from compressnas.compression.plan_latency import PlanLayers
from compressnas.compression.plans import LeverDropped, Plans
from compressnas.core.model import LoadedModel, load_model
from compressnas.devices.base import Device
from compressnas.errors import ModelRefused
from compressnas.files import content_key
from compressnas.latency import profiling
from compressnas.latency.layers import FLOAT
from compressnas.latency.sweep import network
from compressnas.latency.table import Table, TableFile
from compressnas.levers.base import Hardware
from compressnas.precision.lower import lowered
from compressnas.strategies.space import Plan

THOROUGH = 3  # Times as many variants, when the table itself is what was asked for.
EXCEPTION_EVERY = 4  # Of the layers, in the variants that leave some in float.
ORIGINAL_EVERY = 12  # Its layers weigh most in every prediction, and one measurement may be disturbed.
SWEEP = "sweep"
LOW_EVERY = 3  # Of the sweep's networks.
MAX_SWEPT, MAX_REFUSED = 5000, 20


def low_precisions(loaded: LoadedModel, offered: Sequence[str], levers: Sequence[str]) -> Sequence[str]:
    return offered if "precision" in levers and loaded.weight_types == {"FLOAT"} else ()


def plan_layers(
    loaded: LoadedModel,
    levers: Sequence[str],
    table: Table,
    precision: str | None,
    dropped: dict[str, str] | None = None,
) -> PlanLayers:
    """`dropped` gathers the levers that fail on this model, now or later, with the reasons."""
    hardware = Hardware(table.width_steps, precision, table.capabilities.int8_form == "symmetric")
    return PlanLayers(Plans(loaded, levers, hardware, dropped))


def _low_layers(count: int, number: int, alone: bool) -> np.ndarray:
    """Which layers are low in a low-precision variant. The exceptions take turns, so a few show each layer in float."""
    excepting = number > 0 if alone else number % 2 == 1
    turn = np.arange(1, count + 1) + (number if alone else number // 2)
    return turn % EXCEPTION_EVERY > 0 if excepting else np.ones(count, bool)


def _variant(plans: Plans, number: int) -> Plan:
    """The original first. Then sizes spread evenly from large to small, in float and in the low precision by turns."""
    random = np.random.default_rng(number)
    plan, last = plans.original.copy(), plans.everything.last
    if plans.switch is not None:
        number, low = divmod(number, 2)
        if low:
            layers = plans.dependants(plans.switch.choice)
            plan[plans.switch.choice] = 1
            plan[layers] = _low_layers(len(layers), number, alone=len(plans.levers) == 1)
    if number % ORIGINAL_EVERY:
        size = (0.2 + number * 0.618) % 1
        spread = np.rint(np.clip(size + random.uniform(-0.3, 0.3, len(plan)), 0, 1) * last).astype(int)
        for lever in plans.levers:
            span = plans.span(lever.name)
            plan[span] += lever.variant(number, spread[span], random)
    return np.minimum(plan, last)


def _profile(layers: PlanLayers, plan: Plan, device: Device, table: Table) -> profiling.Taken:
    plans = layers.plans
    listing = layers.listing(plan)
    model = plans.finished(plans.student(plan, None))
    layer_of = {name: index for index, (slot, _) in enumerate(listing) for name in slot.layer.members}
    floats = {profiling.tag(name, layer_of[name]) for name in plans.float_nodes(plan) if name in layer_of}
    profiling.tag_layers(model, layer_of)
    signatures = [signature for _, signature in listing]
    converted = [signature.precision.startswith(f"{FLOAT} in") for signature in signatures]
    job = lowered(model, plans.precision(plan), floats, symmetric=plans.symmetric), plans.loaded.feed
    return profiling.undisturbed(partial(profiling.profile_variant, device, job, signatures, converted), table)


def _record(file: TableFile, key: str, number: int, device: Device, taken: profiling.Taken) -> None:
    with file as table:
        profiling.record(table, *taken)
        table.variants[key] = max(table.variants.get(key, 0), number + 1)
        table.state = device.board.state.record()


def cover(
    layers: PlanLayers,
    device: Device,
    file: TableFile,
    seconds: float,
    advance: Callable[[float], None] = lambda share: None,
    most: int | None = None,
    thorough: bool = False,
) -> None:
    """Time variants until the table has enough of this model, or time is up and it has the fewest that will do."""
    plans = layers.plans
    key = content_key(
        [(slot.layer.kind, slot.sizes.tolist()) for slot in layers.slots],
        layers.precisions,
        [lever.name for lever in plans.levers],
    )
    each = 1 if plans.switch is None else 2
    wanted = most or each * (3 + each + sum(lever.variants for lever in plans.levers))
    wanted *= THOROUGH if thorough else 1
    fewest = (3 if device.capabilities.slow_builds else 4) * each
    start = time.monotonic()
    spent = f"{key} seconds"
    if not thorough and file.table.variants.get(spent, 0) > seconds / 2:  # It goes on only with much more time.
        return
    while (done := file.table.variants.get(key, 0)) < wanted:
        if done >= fewest and time.monotonic() - start > seconds:
            with file as table:
                table.variants[spent] = max(table.variants.get(spent, 0), math.ceil(seconds))
            break
        with suppress(LeverDropped):  # The same variant is then timed without it.
            take = partial(_profile, layers, device=device, table=file.table)
            _record(file, key, done, device, plans.attempt(take, _variant(plans, done), "profiling"))
        advance(max(done / wanted, (time.monotonic() - start) / max(seconds, 1e-3)))


def _swept(number: int, device: Device, table: Table, levers: Sequence[str]) -> profiling.Taken:
    loaded = load_model(network(number, device.identity.batch))
    precisions = low_precisions(loaded, device.capabilities.precisions, levers)
    turn, phase = divmod(number, LOW_EVERY)
    if not precisions or phase != LOW_EVERY - 1:
        take = partial(profiling.profile_model, device, loaded.model, loaded.layers, loaded.feed)
        return profiling.undisturbed(take, table)
    layers = plan_layers(loaded, ["precision"], table, precisions[turn % len(precisions)])
    with_exceptions = turn // len(precisions) % 3 == 2
    return _profile(layers, _variant(layers.plans, 3 if with_exceptions else 1), device, table)


def sweep(
    device: Device, file: TableFile, levers: Sequence[str], seconds: float, advance: Callable[[float], None]
) -> None:
    """Time random networks, going on from the last one that the table has, until time is up."""
    start, refused = time.monotonic(), 0
    for number in range(file.table.variants.get(SWEEP, 0), MAX_SWEPT):
        try:
            _record(file, SWEEP, number, device, _swept(number, device, file.table, levers))
            refused = 0
        except ModelRefused:  # An older runtime lacks some of the operators; those layers stay uncovered.
            if (refused := refused + 1) == MAX_REFUSED:
                raise
        if time.monotonic() - start > seconds:
            return
        advance((time.monotonic() - start) / seconds)
