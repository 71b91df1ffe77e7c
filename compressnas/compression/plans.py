"""A model's plans as a search space: the levers' choices side by side, and the model that a plan stands for."""

from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
import onnx_ir as ir
from scipy.sparse import csr_array

from compressnas.core.model import LoadedModel
from compressnas.graph import nodes
from compressnas.graph.canonical import tidy
from compressnas.levers.base import Findings, Lever
from compressnas.levers.depth import Depth
from compressnas.levers.precision import Precision
from compressnas.levers.rank import Rank, middle_name
from compressnas.levers.resolution import Resolution
from compressnas.levers.width import Width
from compressnas.precision.lower import lowered
from compressnas.recovery.student import Student
from compressnas.strategies.space import Plan, Region
from compressnas.strategies.summed import Reach

Kind = TypeVar("Kind", bound=Lever)


def make_levers(
    loaded: LoadedModel, names: Sequence[str], steps: dict[str, int], precision: str | None, symmetric: bool = False
) -> list[Lever]:
    model, seen = loaded.model, loaded.seen
    makers = {
        "width": lambda: Width(model, loaded.coupling, steps),
        "rank": lambda: Rank(model, seen, steps),
        "depth": lambda: Depth(model, seen),
        "resolution": lambda: Resolution(model, seen, loaded.interface, loaded.feed),
        "precision": lambda: Precision(model, precision, symmetric) if precision else None,
    }
    return [lever for name in names if (lever := makers[name]()) and lever.choices]


class Plans:
    def __init__(self, loaded: LoadedModel, levers: list[Lever]) -> None:
        self.loaded, self.levers = loaded, levers
        self.choices = [choice for lever in levers for choice in lever.choices]
        ends = np.cumsum([len(lever.choices) for lever in levers], dtype=int)
        self._spans = {
            lever.name: range(end - len(lever.choices), end) for lever, end in zip(levers, ends, strict=True)
        }
        self.original: Plan = np.zeros(len(self.choices), int)
        self.everything = Region(self.original, np.array([len(choice.levels) - 1 for choice in self.choices], int))
        self.amounts = self.by_level([choice.levels for choice in self.choices]).astype(int)
        self._dropping = self.dropped_by([choice.nodes for choice in self.choices])

    def lever(self, kind: type[Kind]) -> Kind | None:
        return next((lever for lever in self.levers if isinstance(lever, kind)), None)

    def span(self, name: str) -> list[int]:
        """The positions of a lever's choices in a plan."""
        return list(self._spans.get(name, ()))

    def by_level(self, rows: Sequence[Sequence[float] | np.ndarray]) -> np.ndarray:
        """Ragged rows as [choice, level]."""
        table = np.zeros((len(rows), max(map(len, rows), default=1)))
        for padded, row in zip(table, rows, strict=True):
            padded[: len(row)] = row
        return table

    def dropped_by(self, things: Sequence[frozenset[str]]) -> csr_array:
        """[choice, thing]: 1 where dropping that branch takes all of the thing's nodes with it."""
        depth = self.lever(Depth)
        holders: dict[str, set[int]] = {}
        for choice, branch in zip(self.span("depth"), depth.branches if depth else (), strict=True):
            for name in branch.nodes:
                holders.setdefault(name, set()).add(choice)
        pairs = [
            (choice, index)
            for index, names in enumerate(things)
            if names
            for choice in set.intersection(*(holders.get(name, set()) for name in names))
        ]
        rows, columns = np.array(pairs, int).reshape(-1, 2).T
        return csr_array((np.ones(len(pairs), np.float32), (rows, columns)), shape=(len(self.choices), len(things)))

    def matters(self, plans: np.ndarray) -> np.ndarray:
        """[plan, choice]: False inside a dropped branch, and for a layer's precision while all is float."""
        live = (plans > 0).astype(np.float32) @ self._dropping == 0
        if precision := self.span("precision"):
            live[:, precision[1:]] &= plans[:, precision[:1]] > 0
        return live

    @cached_property
    def reach(self) -> Reach:
        """Each choice bears on itself, and on those that `matters` lets it silence."""
        others, precision = np.eye(len(self.choices), dtype=bool), self.span("precision")
        others[precision[:1], precision] = True
        return Reach(self._dropping + csr_array(others))

    def amounts_of(self, plan: Plan, name: str) -> list[int]:
        span = self.span(name)
        levels = plan * self.matters(plan[None])[0] if name == "rank" else plan
        return self.amounts[span, levels[span]].tolist()

    def used(self, plan: Plan) -> list[str]:
        changed = (plan > 0) & self.matters(plan[None])[0]
        return [lever.name for lever in self.levers if changed[self.span(lever.name)].any()]

    def reshapes(self, plan: Plan) -> bool:
        """Whether it changes more than the precision, and so has something to recover."""
        return bool(set(self.used(plan)) - {"precision"})

    def student(self, plan: Plan, findings: Findings | None) -> Student:
        student = Student(nodes.copy(self.loaded.model), nodes.copy(self.loaded.model))
        for lever in self.levers:
            lever.apply(student, self.amounts_of(plan, lever.name), findings)
        nodes.remove_unused(student.model.graph)
        return student

    def trimmings(self, plan: Plan) -> Region:
        """The plans whose weights are slices of this one's: the same layers, some narrower."""
        narrowing = [*self.span("width"), *(choice for choice in self.span("rank") if plan[choice])]
        last = plan.copy()
        last[narrowing] = self.everything.last[narrowing]
        return Region(plan, last)

    def precision(self, plan: Plan) -> str | None:
        lever = self.lever(Precision)
        return lever.mode if lever and plan[self.span("precision")[0]] else None

    @property
    def symmetric(self) -> bool:
        lever = self.lever(Precision)
        return lever is not None and lever.symmetric

    def float_nodes(self, plan: Plan) -> set[str]:
        """The nodes of the layers that are excepted from a low precision."""
        lever = self.lever(Precision)
        excepted = set(lever.exceptions(self.amounts_of(plan, "precision"))) if lever else set()
        members = {name for layer in self.loaded.layers if layer.node.name in excepted for name in layer.members}
        return members | set(map(middle_name, excepted))

    def finished(self, student: Student) -> ir.Model:
        model = nodes.copy(student.model)
        tidy(model)
        return model

    def skeleton(self, plan: Plan) -> bytes:
        """A model as fast as the plan's, whose weights mean nothing."""
        model = self.finished(self.student(plan, None))
        return lowered(model, self.precision(plan), self.float_nodes(plan), symmetric=self.symmetric)
