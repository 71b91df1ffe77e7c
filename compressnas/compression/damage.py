"""Score the levers: what each level of each choice would cost in quality, from the samples."""

import time
from collections.abc import Callable, Iterator
from importlib.metadata import version

import numpy as np
import torch

from compressnas.compression import cache
from compressnas.compression.plans import Plans
from compressnas.files import content_key
from compressnas.levers.base import Findings, Lever
from compressnas.levers.resolution import Resolution
from compressnas.quality.heads import SCALES
from compressnas.recovery.probes import Probe, probes
from compressnas.training.teacher import Teacher

MAX_SAMPLES = 512  # For each of the two passes.
MIN_SAMPLES = 16


def _timed(passing: Iterator[Probe], seconds: float, advance: Callable[[float], None]) -> Iterator[Probe]:
    start, count = time.monotonic(), 0
    for probe in passing:
        yield probe
        count += probe.samples
        del probe
        advance(min((time.monotonic() - start) / seconds, 1))
        if count >= MIN_SAMPLES and time.monotonic() - start > seconds:
            return


@torch.no_grad()
def _resolution_damage(lever: Resolution, teacher: Teacher, seconds: float) -> np.ndarray:
    networks = [teacher.executor(model) for model, _ in lever.variants]
    start, total, count = time.monotonic(), np.zeros((len(networks), len(teacher.heads), len(SCALES))), 0
    for batch in teacher.batches(teacher.samples.fit[:MAX_SAMPLES]):
        original = teacher.network.run(batch.feed)
        for level, network in enumerate(networks):
            try:
                total[level] += teacher.by_scale(network.run(batch.feed), original).numpy() * len(batch.indices)
            except RuntimeError:  # Samples of another size than the timed one do not divide evenly.
                total[level] = 1e9
        count += len(batch.indices)
        if count >= MIN_SAMPLES and time.monotonic() - start > seconds:
            break
    return np.append(0, total.min(axis=2).sum(axis=1) / count)


def _run(plans: Plans, teacher: Teacher, seconds: float, seed: int, advance: Callable[[float], None]) -> Findings:
    fit, levers = teacher.samples.fit, plans.levers
    learning = [lever for lever in levers if type(lever).observe is not Lever.observe]
    resolution = plans.lever(Resolution)
    each = seconds * (0.35 if resolution else 0.45)
    findings: Findings = {}
    if learning:
        watched = {item for lever in learning for item in lever.watched()}
        first = probes(teacher, fit[0::2][:MAX_SAMPLES], watched, seed)
        for probe in _timed(first, each, lambda share: advance(share / 2)):
            for lever in learning:
                lever.observe(probe)
        for lever in learning:
            findings |= lever.conclude()
    damage, count = np.zeros(plans.amounts.shape), 0
    second = probes(teacher, fit[1::2][:MAX_SAMPLES], {item for lever in levers for item in lever.watched()}, seed + 1)
    for probe in _timed(second, each, lambda share: advance(0.5 + share / 2)):
        damage += plans.by_level([curve for lever in levers for curve in lever.damage(probe)])
        count += probe.samples
    damage /= max(count, 1)
    # A cheaper level is never better, however the noise fell; the slope settles ties between levels.
    damage = np.maximum.accumulate(np.nan_to_num(damage, nan=1e9, posinf=1e9), axis=1)
    damage += np.arange(plans.amounts.shape[1]) * (1e-6 * np.median(damage[:, -1]) + 1e-11)
    if resolution:  # Here a smaller size can be better: it may round up to the same last feature map.
        curve = _resolution_damage(resolution, teacher, 0.2 * seconds)
        damage[plans.span("resolution"), : len(curve)] = curve
    return findings | {"damage": damage, "seconds": np.array(seconds)}


def analyse(plans: Plans, teacher: Teacher, seconds: float, seed: int, advance: Callable[[float], None]) -> Findings:
    """A stored analysis serves again unless there is now much more time for it."""
    choices = [(lever.name, [(choice.name, choice.levels) for choice in lever.choices]) for lever in plans.levers]
    key = content_key("analysis", version("compressnas"), plans.loaded.key, teacher.samples.key, seed, choices)
    findings = cache.fetch(key)
    if findings is None or findings["seconds"] < seconds / 2:
        findings = _run(plans, teacher, seconds, seed, advance)
        cache.keep(key, findings)
    return findings
