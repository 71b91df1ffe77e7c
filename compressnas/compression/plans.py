"""A model's plans as a search space: the levers' choices side by side, and the model that a plan stands for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir
from scipy.sparse import csr_array

from compressnas.core.model import LoadedModel
from compressnas.errors import first_line
from compressnas.graph import nodes
from compressnas.graph.canonical import tidy
from compressnas.levers.base import Choice, Findings, Hardware, Lever
from compressnas.levers.catalogue import LEVERS
from compressnas.levers.effects import Drop, Effect, Factor, Fold, Retype
from compressnas.levers.failures import may_be_a_levers_fault
from compressnas.precision.lower import lowered
from compressnas.precision.rewriting import write_as_gates
from compressnas.recovery.student import Student
from compressnas.strategies.space import Plan, Region
from compressnas.strategies.summed import Reach


class LeverDropped(Exception):
    """A plan failed through one lever's fault, and that lever has left the space. Another plan may be tried."""


class Plans:
    """Lays the levers' choices side by side, and builds the model that a plan stands for.

    A lever that fails on the model is dropped: its choices stay at their first levels, and `dropped` says why.
    """

    def __init__(
        self, loaded: LoadedModel, names: Sequence[str], hardware: Hardware, dropped: dict[str, str] | None = None
    ) -> None:
        self.loaded = loaded
        self.symmetric = hardware.symmetric
        self.dropped = {} if dropped is None else dropped
        self.levers: list[Lever] = []
        self.choices: list[Choice] = []
        self._spans: dict[str, range] = {}
        self._effects: list[Effect] = []
        _ = loaded.layers  # If the model itself cannot be read, that is no lever's fault.
        for name in names:
            with self.guarding(name, "reading the graph"):
                self._add(LEVERS[name](loaded, hardware))
        self.original: Plan = np.zeros(len(self.choices), int)
        self.amounts = self.by_level([choice.levels for choice in self.choices]).astype(int)
        self.switch = next((effect for effect in self.effects(Retype) if effect.layer is None), None)
        self._dropping = self.dropped_by([choice.nodes for choice in self.choices]) + self._folding()
        needs = [(i, choice.depends_on) for i, choice in enumerate(self.choices) if choice.depends_on is not None]
        self._dependent, self._needed = np.array(needs, int).reshape(-1, 2).T

    def _add(self, lever: Lever) -> None:
        if not lever.choices:
            return
        start = len(self.choices)
        self._effects += [replace(effect, choice=start + effect.choice) for effect in lever.effects()]
        for choice in lever.choices:
            depends_on = None if choice.depends_on is None else start + choice.depends_on
            self.choices.append(replace(choice, depends_on=depends_on))
        self._spans[lever.name] = range(start, len(self.choices))
        self.levers.append(lever)

    def _drop(self, name: str, stage: str, error: Exception) -> None:
        self.dropped[name] = f"It failed in {stage} ({type(error).__name__}: {first_line(error)})."
        self.levers = [lever for lever in self.levers if lever.name != name]
        self.__dict__.pop("everything", None)

    @contextmanager
    def guarding(self, name: str, stage: str) -> Iterator[None]:
        """Drop the lever if the work inside fails."""
        try:
            yield
        except Exception as error:
            if not may_be_a_levers_fault(error):
                raise
            self._drop(name, stage, error)

    def attempt[Outcome](self, work: Callable[[Plan], Outcome], plan: Plan, stage: str) -> Outcome:
        """Do some work on a plan. If it fails, add the plan's levers one by one to find the one to drop."""
        try:
            return work(plan)
        except Exception as error:
            if not may_be_a_levers_fault(error) or not plan.any():
                raise
            part = self.original.copy()
            work(part)
            for name in self.used(plan):
                part[self.span(name)] = plan[self.span(name)]
                with self.guarding(name, stage):
                    work(part.copy())
                    continue
                raise LeverDropped(name) from error
            raise

    @property
    def still_dropped(self) -> dict[str, str]:
        """`dropped` may be shared, and a lever that failed in one precision can serve here in another."""
        working = {lever.name for lever in self.levers}
        return {name: reason for name, reason in self.dropped.items() if name not in working}

    @cached_property
    def everything(self) -> Region:
        last = self.original.copy()
        for lever in self.levers:
            last[self.span(lever.name)] = [len(choice.levels) - 1 for choice in lever.choices]
        return Region(self.original, last)

    def span(self, name: str) -> list[int]:
        """The positions of a lever's choices in a plan."""
        return list(self._spans.get(name, ()))

    def effects[Kind: Effect](self, kind: type[Kind]) -> list[Kind]:
        """The effects of one kind, with their choices as positions in a plan."""
        return [effect for effect in self._effects if isinstance(effect, kind)]

    def dependants(self, choice: int) -> list[int]:
        return self._dependent[self._needed == choice].tolist()

    def by_level(self, rows: Sequence[Sequence[float] | np.ndarray]) -> np.ndarray:
        """Ragged rows as [choice, level]."""
        table = np.zeros((len(rows), max(map(len, rows), default=1)))
        for padded, row in zip(table, rows, strict=True):
            padded[: len(row)] = row
        return table

    def dropped_by(self, things: Sequence[frozenset[str]]) -> csr_array:
        """[choice, thing]: 1 where that choice removes all of the thing's nodes."""
        holders: dict[str, set[int]] = {}
        for effect in self.effects(Drop):
            for name in effect.nodes:
                holders.setdefault(name, set()).add(effect.choice)
        pairs = [
            (choice, index)
            for index, names in enumerate(things)
            if names
            for choice in set.intersection(*(holders.get(name, set()) for name in names))
        ]
        rows, columns = np.array(pairs, int).reshape(-1, 2).T
        return csr_array((np.ones(len(pairs), np.float32), (rows, columns)), shape=(len(self.choices), len(things)))

    def _folding(self) -> csr_array:
        """[choice, choice]: 1 where the first folds away what the second would change."""
        inside = np.zeros((len(self.choices), len(self.choices)), np.float32)
        for fold in self.effects(Fold):
            inside[fold.choice, [effect.choice for effect in self._effects if fold.covers(effect)]] = 1
        return csr_array(inside)

    def matters(self, plans: np.ndarray) -> np.ndarray:
        """[plan, choice]: False where its nodes are gone, or the choice that it depends on is at its first level."""
        live = (plans > 0).astype(np.float32) @ self._dropping == 0
        live[:, self._dependent] &= plans[:, self._needed] > 0
        return live

    def effective(self, plan: Plan) -> Plan:
        """The plan with the choices that do not matter at their first levels."""
        return np.where(self.matters(plan[None])[0], plan, 0)

    @cached_property
    def reach(self) -> Reach:
        """Each choice bears on itself, and on those that `matters` lets it silence."""
        others = np.eye(len(self.choices), dtype=bool)
        others[self._needed, self._dependent] = True
        return Reach(self._dropping + csr_array(others))

    def _moved(self, plan: Plan) -> list[Lever]:
        levels = self.effective(plan)
        return [lever for lever in self.levers if levels[self.span(lever.name)].any()]

    def used(self, plan: Plan) -> list[str]:
        return [lever.name for lever in self._moved(plan)]

    def reshapes(self, plan: Plan) -> bool:
        """Whether it changes more than the precision, and so has something to recover."""
        return any(lever.reshapes for lever in self._moved(plan))

    def student(self, plan: Plan, findings: Findings | None) -> Student:
        student = Student.of(self.loaded.model)
        levels = self.effective(plan)
        for lever in self._moved(plan):
            span = self.span(lever.name)
            lever.apply(student, self.amounts[span, levels[span]].tolist(), findings)
        if self.precision(plan) == "int8" and not self.symmetric and self.reshapes(plan):
            write_as_gates(student.model, self.float_nodes(plan), {})  # So that recovery makes up for the difference.
        nodes.remove_unused(student.model.graph)
        return student

    def trimmings(self, plan: Plan) -> Region:
        """The plans whose weights are slices of this one's: the same layers, some narrower."""
        nested = [
            choice.nested_from is not None and level >= choice.nested_from
            for choice, level in zip(self.choices, plan, strict=True)
        ]
        return Region(plan, np.where(nested, np.maximum(self.everything.last, plan), plan))

    def precision(self, plan: Plan) -> str | None:
        return self.switch.precision if self.switch is not None and plan[self.switch.choice] else None

    def float_nodes(self, plan: Plan) -> set[str]:
        """The nodes of the layers that are excepted from a low precision."""
        excepted = {effect.layer for effect in self.effects(Retype) if not plan[effect.choice]}
        layers = [layer for layer in self.loaded.layers if layer.node.name in excepted]
        layers += [effect.first for effect in self.effects(Factor) if effect.second.node.name in excepted]
        return {name for layer in layers for name in layer.members}

    def finished(self, student: Student) -> ir.Model:
        model = nodes.copy(student.model)
        tidy(model)
        return model

    def skeleton(self, plan: Plan, findings: Findings | None = None) -> bytes:
        """A model as fast as the plan's, whose outputs mean nothing."""
        model = self.finished(self.student(plan, findings))
        return lowered(model, self.precision(plan), self.float_nodes(plan), symmetric=self.symmetric)
