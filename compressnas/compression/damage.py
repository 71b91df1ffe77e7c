"""Score the levers: what each level of each choice would cost in quality, from the samples."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version

import numpy as np

from compressnas.compression import cache
from compressnas.compression.plans import Plans
from compressnas.errors import is_out_of_memory
from compressnas.files import content_key
from compressnas.graph.runtime import open_session
from compressnas.levers.base import Damage, Findings, Lever
from compressnas.levers.failures import may_be_a_levers_fault
from compressnas.levers.running import has_seen_enough
from compressnas.recovery.probes import Probe, probes
from compressnas.training.augment import View
from compressnas.training.teacher import Teacher

MAX_SAMPLES = 512  # For each of the two passes.
RUNNING_SHARE = 0.2  # Of the time, for the levers that are priced by running.


class _Analysis:
    """Shows the levers their probes and gathers their prices. One that fails drops out, and the others go on."""

    def __init__(self, plans: Plans, teacher: Teacher, view: View, seed: int, advance: Callable[[float], None]) -> None:
        self._plans = plans
        self._teacher = teacher
        self._view = view
        self._seed = seed
        self._advance = advance

    def _probes_for(self, levers: Sequence[Lever], half: int) -> Iterator[Probe]:
        """If the passes fail, each lever's are tried alone, and they go on for the levers whose values can be had."""
        indices = self._teacher.samples.fit[half::2][:MAX_SAMPLES]
        passes = partial(probes, self._teacher, indices, seed=self._seed + half, view=self._view)
        try:
            yield from passes({item for lever in levers for item in lever.watched()})
        except Exception as error:
            if not may_be_a_levers_fault(error):
                raise
            for lever in levers:
                with self._plans.guarding(lever.name, "pricing"):
                    next(passes(lever.watched()), None)
            working = [lever for lever in levers if lever in self._plans.levers]
            if len(working) == len(levers):
                raise
            yield from self._probes_for(working, half)

    def _probes(self, half: int, levers: Sequence[Lever], seconds: float) -> Iterator[Probe]:
        start, count = time.monotonic(), 0
        for probe in self._probes_for(levers, half):
            yield probe
            count += probe.samples
            probe.tensors.clear()  # Or they would lie in memory beside the next batch's.
            spent = (time.monotonic() - start) / seconds
            self._advance((half + min(spent, 1)) / 2)
            if has_seen_enough(count, spent):
                return

    def _learners(self) -> list[Lever]:
        return [lever for lever in self._plans.levers if lever.learns]

    def _learn(self, seconds: float) -> Findings:
        findings: Findings = {}
        if not self._learners():
            return findings
        for lever in self._learners():
            lever.forget()
        for probe in self._probes(0, self._learners(), seconds):
            for lever in self._learners():
                with self._plans.guarding(lever.name, "pricing"):
                    lever.observe(probe)
        for lever in self._learners():
            with self._plans.guarding(lever.name, "pricing"):
                findings |= lever.conclude()
        return findings

    def _add(self, table: np.ndarray, lever: Lever, damage: Damage) -> None:
        curves = self._plans.by_level(damage)
        table[self._plans.span(lever.name), : curves.shape[1]] += curves

    def _price(self, seconds: float) -> np.ndarray:
        plans = self._plans
        table: np.ndarray = np.zeros(plans.amounts.shape)
        count = 0
        for probe in self._probes(1, plans.levers, seconds):
            for lever in plans.levers:
                with plans.guarding(lever.name, "pricing"):
                    self._add(table, lever, lever.price(probe))
            count += probe.samples
        table /= max(count, 1)
        # A cheaper level is never better, however the noise fell; the slope settles ties between levels.
        table = np.maximum.accumulate(np.nan_to_num(table, nan=1e9, posinf=1e9), axis=1)
        return table + np.arange(plans.amounts.shape[1]) * (1e-6 * np.median(table[:, -1]) + 1e-11)

    def run(self, seconds: float) -> Findings:
        plans = self._plans
        running = [lever for lever in plans.levers if lever.priced_by_running]
        each = seconds * (0.35 if running else 0.45)
        findings = self._learn(each)
        table = self._price(each)
        for lever in self._learners():
            lever.forget()
        for lever in running:  # Here a cheaper level can be better: a size may round up to the same last feature map.
            with plans.guarding(lever.name, "pricing"):
                table[plans.span(lever.name)] = 0
                share = RUNNING_SHARE / len(running)
                self._add(table, lever, lever.price_by_running(self._teacher, self._view, share * seconds, findings))
        for lever in plans.levers:
            with plans.guarding(lever.name, "building"):
                _check_boldest(plans, lever, findings)
        return findings | {"damage": table, "seconds": np.array(seconds)}


def _check_boldest(plans: Plans, lever: Lever, findings: Findings) -> None:
    """Raise unless the lever's cheapest model runs at every size that the original is known to take."""
    plan = plans.original.copy()
    span = plans.span(lever.name)
    plan[span] = plans.everything.last[span]
    session = open_session(plans.skeleton(plan, findings), optimise=False)
    for feed in (plans.loaded.feed, *plans.loaded.resized_feeds):
        session.run(None, feed)


def _in_fitting_batches(analysis: _Analysis, teacher: Teacher, seconds: float) -> Findings:
    """Out of memory, the teacher's batches are halved for this stage and the later ones, until they cannot be."""
    while True:
        try:
            return analysis.run(seconds)
        except Exception as error:
            if not (is_out_of_memory(error) and teacher.batches_freely and teacher.batch_size > 1):
                raise
        teacher.batch_size //= 2


def _key(plans: Plans, teacher: Teacher, seed: int) -> str:
    choices = [(choice.name, choice.levels) for choice in plans.choices]
    levers = [(lever.name, plans.span(lever.name)) for lever in plans.levers]
    samples = teacher.samples.key, np.asarray(teacher.samples.fit).tolist()
    kinds = [(head.value, head.kind, head.class_axis) for head in teacher.heads]
    return content_key("analysis", version("compressnas"), plans.loaded.key, samples, kinds, seed, levers, choices)


def analyse(
    plans: Plans, teacher: Teacher, seconds: float, seed: int, advance: Callable[[float], None], view: View = dict
) -> Findings:
    """A stored analysis serves again unless there is now much more time for it."""
    key = _key(plans, teacher, seed)
    findings = cache.fetch(key)
    if findings is None or findings["seconds"] < seconds / 2:
        findings = _in_fitting_batches(_Analysis(plans, teacher, view, seed, advance), teacher, seconds)
        if key == _key(plans, teacher, seed):  # With a lever dropped, it is no analysis of these levers.
            cache.keep(key, findings)
    return findings
