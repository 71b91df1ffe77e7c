"""NAS-Bench-201 (Dong and Yang, 2020): four nodes that sum their inputs, and an operation on each of six edges."""

import re
from collections.abc import Callable, Hashable
from functools import cache, reduce

import numpy as np
import torch
from torch import Tensor, nn

from compressnas.spaces.family import Edge, Family, Recipe, Task
from compressnas.spaces.parts import conv, conv_bn, head, relu_conv_bn
from compressnas.strategies.space import Plan

OPERATIONS = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")
NONE, SKIP, CONV_1, CONV_3, POOL = range(5)
EDGES = ((0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3))
WIDTHS = (16, 32, 64)
CELLS = 5
SHALLOW_CELLS = 2
_NOTATION = "|{}~0|+|{}~0|{}~1|+|{}~0|{}~1|{}~2|"
_PATTERN = re.compile(re.escape(_NOTATION).replace(r"\{\}", r"(\w+)"))


def live(plans: np.ndarray) -> np.ndarray:
    """The plans without the edges that lie on no path from the input to the output."""
    present = plans != NONE
    reached, reaching = ([np.full(len(plans), node == end) for node in range(4)] for end in (0, 3))
    for index, (source, end) in enumerate(EDGES):
        reached[end] |= reached[source] & present[:, index]
    for index, (source, end) in reversed(list(enumerate(EDGES))):
        reaching[source] |= reaching[end] & present[:, index]
    return plans * np.stack([reached[source] & reaching[end] for source, end in EDGES], axis=1)


@cache
def _key(plan: tuple[int, ...]) -> str:
    """The cell as a formula, and its number of convolutions, since equal terms may or may not share weights."""
    terms: list[list[str]] = [["x"], [], [], []]
    for operation, (source, end) in zip(plan, EDGES, strict=True):
        if operation != NONE and terms[source]:
            terms[end] += terms[source] if operation == SKIP else [f"{operation}({'+'.join(sorted(terms[source]))})"]
    return f"{'+'.join(sorted(terms[3]))} {np.isin(live(np.array([plan])), (CONV_1, CONV_3)).sum()}"


class Cell(nn.Module):
    """A cell sums, at each node, the operations on the edges that reach it."""

    def __init__(self, plan: Plan, width: int) -> None:
        super().__init__()
        self._edges = [(*edge, kind) for edge, kind in zip(EDGES, plan.tolist(), strict=True) if kind != NONE]
        makers: dict[int, Callable[[], nn.Module]] = {
            SKIP: nn.Identity,
            CONV_1: lambda: conv_bn(width, width, 1),
            CONV_3: lambda: conv_bn(width, width, 3),
            POOL: lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        }
        self.operations = nn.ModuleList(makers[kind]() for *_, kind in self._edges)

    def forward(self, x: Tensor) -> Tensor:
        terms: list[list[Tensor]] = [[x], [], [], []]
        node = cache(lambda index: reduce(torch.add, terms[index]))
        rectified = cache(lambda index: node(index).relu())  # Once, for all the convolutions that read a node.
        for (source, end, kind), operation in zip(self._edges, self.operations, strict=True):
            terms[end].append(operation((rectified if kind in (CONV_1, CONV_3) else node)(source)))
        return node(3) if terms[3] else x * 0


class Reduction(nn.Module):
    """A reduction is a residual block that halves the resolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(relu_conv_bn(inputs, outputs, 3, 2), relu_conv_bn(outputs, outputs, 3))
        self.shortcut = nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), conv(inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


class Nb201(Family):
    """The NAS-Bench-201 space chooses one of five operations for each of six edges."""

    takes = "images"
    published = Recipe(steps=150)
    quick = Recipe(samples=16, steps=70, side=16, shallow=True, leaders=16, per_weight=True)

    def __init__(self) -> None:
        super().__init__([len(OPERATIONS)] * len(EDGES))

    def option(self, choice: int, index: int) -> str:
        return OPERATIONS[index]

    def key(self, plan: Plan) -> Hashable:
        return _key(tuple(plan.tolist()))

    def describe(self, plan: Plan) -> str:
        return _NOTATION.format(*(OPERATIONS[kind] for kind in plan))

    def parse(self, text: str) -> Plan:
        match = _PATTERN.fullmatch(text.strip())
        return super().parse(" ".join(match.groups()) if match else "")

    def features(self, plans: np.ndarray) -> np.ndarray:
        plans = live(plans)
        counts = [(plans == kind).sum(1) for kind in (CONV_1, CONV_3, POOL)]
        sums = sum(np.maximum((plans[:, edges] != NONE).sum(1) - 1, 0) for edges in (slice(1, 3), slice(3, 6)))
        return np.stack([*counts, sums], axis=1)

    def edges(self, plan: Plan) -> list[Edge]:
        names = ("input", "1", "2", "output")
        operations = zip(EDGES, live(plan[None])[0], strict=True)
        found = [(names[source], names[end], OPERATIONS[kind]) for (source, end), kind in operations if kind != NONE]
        return found or [("input", "output", "none")]

    def build(self, plan: Plan, task: Task, shallow: bool = False) -> nn.Module:
        layers: list[nn.Module] = [conv_bn(task.shape[0], WIDTHS[0], 3)]
        for stage, width in enumerate(WIDTHS):
            if stage:
                layers.append(Reduction(width // 2, width))
            layers += [Cell(live(plan[None])[0], width) for _ in range(SHALLOW_CELLS if shallow else CELLS)]
        return nn.Sequential(*layers, nn.BatchNorm2d(WIDTHS[-1]), nn.ReLU(), head(WIDTHS[-1], task.classes))
