"""NAS-Bench-101 (Ying et al., 2019). A plan has the 21 possible edges among seven vertices, then five operations."""

import hashlib
from collections.abc import Hashable, Sequence
from functools import cache, reduce
from itertools import permutations, product

import numpy as np
import torch
from torch import Tensor, nn

from compressnas.spaces.family import Edge, Family, Recipe, Task
from compressnas.spaces.parts import conv_bn_relu, head
from compressnas.strategies.space import Plan

OPERATIONS = ("conv3x3-bn-relu", "conv1x1-bn-relu", "maxpool3x3")
VERTICES = 7
MAX_EDGES = 9
WIDTH = 128
STACKS = 3
CELLS = 3
_UPPER = np.triu_indices(VERTICES, 1)
_EDGES = len(_UPPER[0])


def pruned(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[cell, from, to] without the vertices on no path from the input to the output; and which vertices stay."""
    count = matrices.shape[1]
    reached, reaching = (np.tile(np.arange(count) == end, (len(matrices), 1)) for end in (0, count - 1))
    for vertex in range(1, count):
        reached[:, vertex] = (reached & matrices[:, :, vertex]).any(1)
        reaching[:, -1 - vertex] = (reaching & matrices[:, -1 - vertex]).any(1)
    kept = reached & reaching
    return matrices & kept[:, :, None] & kept[:, None], kept


@cache
def _orders(count: int) -> np.ndarray:
    return np.array([(0, *inner, count - 1) for inner in permutations(range(1, count - 1))])


def canonical_codes(matrix: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row of inner labels, a number that only isomorphic cells share: the least over all orders."""
    orders = _orders(len(matrix))
    wiring = matrix[orders[:, :, None], orders[:, None]].reshape(len(orders), -1) @ (1 << np.arange(matrix.size))
    least = orders[wiring == wiring.min()]
    return wiring.min() * 256 + (labels[:, least[:, 1:-1] - 1] @ 3 ** np.arange(len(matrix) - 2)).min(1)


def enumerate_cells(count: int) -> tuple[int, np.ndarray]:
    """How many valid cells have just so many vertices, and the codes of the distinct ones."""
    rows, columns = np.triu_indices(count, 1)
    numbers = np.arange(1 << len(rows))
    numbers = numbers[np.bitwise_count(numbers) <= MAX_EDGES]
    matrices = np.zeros((len(numbers), count, count), bool)
    for bit, (row, column) in enumerate(zip(rows, columns, strict=True)):
        matrices[:, row, column] = numbers >> bit & 1
    matrices = matrices[pruned(matrices)[1].all(1)]
    labels = np.array(list(product(range(len(OPERATIONS)), repeat=count - 2)), int)
    return len(matrices) * len(labels), np.unique([canonical_codes(matrix, labels) for matrix in matrices])


def fingerprint(matrix: np.ndarray, inner: Sequence[int]) -> str:
    """The benchmark's own hash of a pruned cell."""

    def digest(thing: object) -> str:
        return hashlib.md5(str(thing).encode(), usedforsecurity=False).hexdigest()

    digests = list(map(digest, zip(matrix.sum(1).tolist(), matrix.sum(0).tolist(), [-1, *inner, -2], strict=True)))
    for _ in matrix:
        sides = [
            ["".join(sorted(digests[i] for i in np.flatnonzero(row))) for row in rows] for rows in (matrix.T, matrix)
        ]
        digests = [digest("|".join(parts)) for parts in zip(*sides, digests, strict=True)]
    return digest(sorted(digests))


def vertex_channels(matrix: np.ndarray, outputs: int) -> list[int]:
    """Of the inner vertices and the output. Those that feed the output share its channels."""
    feeding = np.flatnonzero(matrix[1:, -1]) + 1
    channels = np.zeros(len(matrix), int)
    if len(feeding):
        channels[feeding] = [len(share) for share in np.array_split(range(outputs), len(feeding))]
    for vertex in reversed(range(1, len(matrix) - 1)):
        channels[vertex] = channels[vertex] or channels[matrix[vertex]].max()
    return [*channels[:-1].tolist(), outputs]


class Cell(nn.Module):
    """A cell applies an operation at each inner vertex, and joins those that feed its output."""

    def __init__(self, matrix: np.ndarray, inner: Sequence[int], inputs: int, outputs: int) -> None:
        super().__init__()
        self._matrix = matrix
        self._channels = vertex_channels(matrix, outputs)
        self.projections = nn.ModuleDict(
            {str(v): conv_bn_relu(inputs, self._channels[v]) for v in np.flatnonzero(matrix[0])}
        )
        self.operations = nn.ModuleList(
            nn.MaxPool2d(3, 1, 1) if operation == 2 else conv_bn_relu(width, width, (3, 1)[operation])
            for operation, width in zip(inner, self._channels[1:-1], strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        values = [x]
        for vertex, width in enumerate(self._channels[1:], 1):
            sources = (np.flatnonzero(self._matrix[1:, vertex]) + 1).tolist()
            terms = [
                values[source][:, :width] if self._channels[source] > width else values[source] for source in sources
            ]
            if vertex == len(self._matrix) - 1 and len(terms) > 1:
                terms = [torch.cat(terms, 1)]
            if self._matrix[0, vertex]:
                terms.append(self.projections[str(vertex)](x))
            total = reduce(torch.add, terms)
            values.append(self.operations[vertex - 1](total) if vertex <= len(self.operations) else total)
        return values[-1]


class Nb101(Family):
    """The NAS-Bench-101 space chooses one cell of up to seven vertices and nine edges."""

    takes = "images"
    columns = ("adjacency", "ops")
    quick = Recipe(samples=16, steps=50, side=16, shallow=True)

    def __init__(self) -> None:
        super().__init__([2] * _EDGES + [len(OPERATIONS)] * (VERTICES - 2))

    def option(self, choice: int, index: int) -> str | None:
        return OPERATIONS[index] if choice >= _EDGES else None

    def _matrices(self, plans: np.ndarray) -> np.ndarray:
        matrices = np.zeros((len(plans), VERTICES, VERTICES), bool)
        matrices[:, *_UPPER] = plans[:, :_EDGES]
        return matrices

    def cell(self, plan: Plan) -> tuple[np.ndarray, list[int]]:
        """Its pruned matrix, and the operations of its inner vertices."""
        (matrix,), (kept,) = pruned(self._matrices(plan[None]))
        return matrix[kept][:, kept], plan[_EDGES:][kept[1:-1]].tolist()

    def valid(self, plans: np.ndarray) -> np.ndarray:
        matrices, kept = pruned(self._matrices(plans))
        return kept[:, 0] & (matrices.sum((1, 2)) <= MAX_EDGES)

    def key(self, plan: Plan) -> Hashable:
        matrix, inner = self.cell(plan)
        return len(matrix) and (len(matrix), int(canonical_codes(matrix, np.array([inner], int))[0]))

    def equivalents(self, plan: Plan) -> np.ndarray:
        orders = _orders(VERTICES)
        matrices = self._matrices(plan[None])[0][orders[:, :, None], orders[:, None]]
        plans = np.hstack([matrices[:, *_UPPER], plan[_EDGES:][orders[:, 1:-1] - 1]])
        return plans[~np.tril(matrices).any((1, 2))]

    def describe(self, plan: Plan) -> str:
        matrix, inner = self.cell(plan)
        rows = "/".join("".join(map(str, row)) for row in matrix.astype(int).tolist())
        return " ".join([rows, "input", *(OPERATIONS[index] for index in inner), "output"])

    def parse(self, text: str) -> Plan:
        rows, _, *inner, _ = text.split()
        given = np.array([["01".index(bit) for bit in row] for row in rows.split("/")])
        if given.shape != (len(inner) + 2,) * 2 or len(given) > VERTICES or np.tril(given).any():
            raise ValueError("its matrix is not upper triangular, with a row for each of up to seven operations")
        matrix = np.zeros((VERTICES, VERTICES), int)
        places = [*range(len(given) - 1), VERTICES - 1]
        matrix[np.ix_(places, places)] = given
        return np.array([*matrix[_UPPER], *map(OPERATIONS.index, inner), *[0] * (VERTICES - len(given))])

    def features(self, plans: np.ndarray) -> np.ndarray:
        """In shares of the cell's width: the work of each operation, that of the projections, and the sums."""
        matrices, _ = pruned(self._matrices(plans))
        shares = matrices[:, :, -1] / np.maximum(matrices[:, 1:, -1].sum(1, keepdims=True), 1)
        for vertex in reversed(range(1, VERTICES - 1)):
            shares[:, vertex] += (shares[:, vertex] == 0) * (shares * matrices[:, vertex]).max(1)
        inner = shares[:, 1:-1]
        shares[:, -1] = 1
        work = [(inner**power * (plans[:, _EDGES:] == index)).sum(1) for index, power in enumerate((2, 2, 1))]
        return np.stack([*work, (shares * matrices[:, 0]).sum(1), (shares * matrices.sum(1)).sum(1)], axis=1)

    def edges(self, plan: Plan) -> list[Edge]:
        matrix, inner = self.cell(plan)
        names = ["input", *(f"{vertex}: {OPERATIONS[index]}" for vertex, index in enumerate(inner, 1)), "output"]
        return [(names[source], names[end], "") for end, source in np.argwhere(matrix.T)]

    def build(self, plan: Plan, task: Task, shallow: bool = False) -> nn.Module:
        width = WIDTH // 4 if shallow else WIDTH
        layers: list[nn.Module] = [conv_bn_relu(task.shape[0], width, 3)]
        for stack, index in product(range(STACKS), range(1 if shallow else CELLS)):
            outputs = width
            if stack > 0 and index == 0:
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
                outputs = 2 * width
            layers.append(Cell(*self.cell(plan), width, outputs))
            width = outputs
        return nn.Sequential(*layers, head(width, task.classes))
