"""The DARTS space (Liu et al., 2019). As in RMI-NAS, normal and reduction cells share one architecture."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compressnas.spaces.family import Edge, Family, Recipe, Task
from compressnas.spaces.parts import conv, conv_bn, head, relu_conv_bn
from compressnas.strategies.space import Plan

OPERATIONS = ["max_pool_3x3", "avg_pool_3x3", "skip_connect"]
OPERATIONS += [f"{kind}_conv_{k}x{k}" for kind in ("sep", "dil") for k in (3, 5)]
NODES = 4
PAIRS = [np.array(list(combinations(range(node + 2), 2))) for node in range(NODES)]

type Genotype = Sequence[tuple[str, int]]  # Two of (operation, input state) for each node.


class Halving(nn.Module):
    """A halving keeps every second pixel, with half the channels offset by one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.even = conv(inputs, outputs // 2, 1, 2)
        self.odd = conv(inputs, outputs // 2, 1, 2)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        return self.norm(torch.cat([self.even(x), self.odd(F.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:])], 1))


def _operation(name: str, width: int, stride: int) -> nn.Module:
    def separable(stride: int, dilation: int) -> list[nn.Module]:
        return [nn.ReLU(), conv(width, width, int(name[-1]), stride, width, dilation), conv_bn(width, width)]

    if "pool" in name:
        return nn.MaxPool2d(3, stride, 1) if "max" in name else nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    if name == "skip_connect":
        return nn.Identity() if stride == 1 else Halving(width, width)
    return nn.Sequential(*(separable(stride, 2) if "dil" in name else separable(stride, 1) + separable(1, 1)))


class Cell(nn.Module):
    """A cell has four nodes, each of which sums two operations on earlier states."""

    def __init__(self, genotype: Genotype, inputs: Sequence[int], width: int, reducing: bool, oversized: bool) -> None:
        super().__init__()
        self.older = Halving(inputs[0], width) if oversized else relu_conv_bn(inputs[0], width)
        self.newer = relu_conv_bn(inputs[1], width)
        self._sources = [source for _, source in genotype]
        self.operations = nn.ModuleList(
            _operation(name, width, 2 if reducing and source < 2 else 1) for name, source in genotype
        )

    def forward(self, older: Tensor, newer: Tensor) -> Tensor:
        states = [self.older(older), self.newer(newer)]
        for node in range(NODES):
            left, right = (self.operations[edge](states[self._sources[edge]]) for edge in (2 * node, 2 * node + 1))
            states.append(left + right)
        return torch.cat(states[2:], 1)


class Network(nn.Module):
    """A network stacks cells, and halves the resolution after each third of them."""

    def __init__(self, normal: Genotype, reduction: Genotype, task: Task, width: int = 16, depth: int = 8) -> None:
        super().__init__()
        self.stem = conv_bn(task.shape[0], 3 * width, 3)
        self.cells = nn.ModuleList()
        widths = [3 * width] * 2
        reductions = (depth // 3, 2 * depth // 3)
        for index in range(depth):
            reducing = index in reductions
            if reducing:
                width *= 2
            self.cells.append(
                Cell(reduction if reducing else normal, widths[-2:], width, reducing, index - 1 in reductions)
            )
            widths.append(NODES * width)
        self.head = head(widths[-1], task.classes)

    def forward(self, x: Tensor) -> Tensor:
        older = newer = self.stem(x)
        for cell in self.cells:
            older, newer = newer, cell(older, newer)
        return self.head(newer)


class Darts(Family):
    """The DARTS space chooses for each node a pair of inputs, and an operation on each."""

    takes = "images"
    published = Recipe(samples=128, steps=250, rate=0.025, decay=3e-4, trees=98)
    quick = Recipe(samples=16, steps=40, rate=0.05, decay=3e-4, trees=98, side=16, shallow=True)

    def __init__(self) -> None:
        super().__init__([size for pairs in PAIRS for size in (len(pairs), len(OPERATIONS), len(OPERATIONS))])

    def option(self, choice: int, index: int) -> str | None:
        return OPERATIONS[index] if choice % 3 else None

    def _wiring(self, plans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each edge's input state and operation, as [plan, edge]."""
        sources = np.concatenate([pairs[plans[:, 3 * node]] for node, pairs in enumerate(PAIRS)], axis=1)
        return sources, np.delete(plans, np.s_[::3], axis=1)

    def genotype(self, plan: Plan) -> list[tuple[str, int]]:
        sources, operations = (rows[0].tolist() for rows in self._wiring(plan[None]))
        return [(OPERATIONS[index], source) for index, source in zip(operations, sources, strict=True)]

    def _plan(self, genotype: Genotype) -> Plan:
        plan = []
        for node, pairs in enumerate(PAIRS):
            (left, first), (right, second) = sorted(genotype[2 * node : 2 * node + 2], key=lambda edge: edge[1])
            plan += [pairs.tolist().index([first, second]), OPERATIONS.index(left), OPERATIONS.index(right)]
        return np.array(plan)

    def describe(self, plan: Plan) -> str:
        cell = self.genotype(plan)
        return f"Genotype(normal={cell}, normal_concat=[2, 3, 4, 5], reduce={cell}, reduce_concat=[2, 3, 4, 5])"

    def parse(self, text: str) -> Plan:
        found = [(name, int(source)) for name, source in re.findall(r"(\w+)['\"], *(\d)", text)]
        if found[2 * NODES :] not in ([], found[: 2 * NODES]):
            raise ValueError("its two cells differ")
        return self._plan(found)

    def coordinates(self, plans: np.ndarray) -> np.ndarray:
        """Fourteen possible edges by seven operations."""
        sources, operations = self._wiring(plans)
        hot = np.zeros((len(plans), 14, len(OPERATIONS)))
        hot[np.arange(len(plans))[:, None], sources + np.repeat([0, 2, 5, 9], 2), operations] = 1
        return hot.reshape(len(plans), -1)

    def mode(self, plans: np.ndarray) -> Plan:
        """Each node's two most frequent inputs, and then the most frequent operation on each."""
        genotypes = [self.genotype(plan) for plan in plans]
        found = []
        for node in range(NODES):
            edges = [edge for genotype in genotypes for edge in genotype[2 * node : 2 * node + 2]]
            for source, _ in Counter(source for _, source in edges).most_common(2):
                found.append(Counter(edge for edge in edges if edge[1] == source).most_common(1)[0][0])
        return self._plan(found)

    def features(self, plans: np.ndarray) -> np.ndarray:
        sources, operations = self._wiring(plans)
        kinds = operations + len(OPERATIONS) * (sources < 2)  # These are strided in a reduction cell.
        return np.eye(2 * len(OPERATIONS))[kinds].sum(1)

    def edges(self, plan: Plan) -> list[Edge]:
        names = ["cell k-2", "cell k-1", *map(str, range(NODES))]
        return [
            (names[source], names[2 + index // 2], name) for index, (name, source) in enumerate(self.genotype(plan))
        ]

    def build(self, plan: Plan, task: Task, shallow: bool = False) -> nn.Module:
        return Network(self.genotype(plan), self.genotype(plan), task, depth=3 if shallow else 8)
