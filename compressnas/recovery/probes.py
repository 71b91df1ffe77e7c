"""One backward pass that prices any small change anywhere in the model.

With g the gradient of a random projection of the outputs, a change e to an inner value costs (g·e)² in expectation.
So the damage of every level of every choice comes from the same few passes, however many layers there are.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compressnas.recovery.relevance import projection, relevance, weighted_draw
from compressnas.training.augment import View
from compressnas.training.teacher import Teacher

type Edge = tuple[str, int | None]  # A node and one of its inputs; None is a recurrent layer's previous state.
type Watched = Edge | str  # Or a value, with the gradient from all its users.


@dataclass(frozen=True)
class Probe:
    """Holds the watched values of one batch, with their gradients."""

    samples: int
    tensors: dict[Watched, tuple[Tensor, Tensor]]  # The value and its gradient.
    sample_axes: dict[Watched, int | None]

    def rows(self, watched: Watched, axis: int) -> tuple[Tensor, Tensor]:
        """The value and its gradient as [sample, position, channel]."""
        sample_axis = self.sample_axes[watched]

        def arrange(x: Tensor) -> Tensor:
            if sample_axis is None or sample_axis == axis % x.ndim:
                return x.movedim(axis, -1).reshape(1, -1, x.shape[axis])
            return x.movedim((sample_axis, axis), (0, -1)).reshape(x.shape[sample_axis], -1, x.shape[axis])

        value, gradient = self.tensors[watched]
        return arrange(value), arrange(gradient)


def _watch_edges(
    indices: list[int | None], name: str, found: dict, function: Callable[..., Any], arguments: list
) -> Any:
    def watch(index: int | None, x: Tensor) -> Tensor:
        x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()  # Its gradient from this use alone.
        found.setdefault((name, index), []).append(x)
        return x

    arguments = [watch(index, x) if index in indices else x for index, x in enumerate(arguments)]
    return function(*arguments, recall=partial(watch, None)) if None in indices else function(*arguments)


def probes(
    teacher: Teacher, indices: Collection[int], watched: Collection[Watched], seed: int, view: View = dict
) -> Iterator[Probe]:
    network = teacher.network
    random = torch.Generator().manual_seed(seed)
    names = {item for item in watched if isinstance(item, str)}
    edges: dict[str, list[int | None]] = {}
    for node, index in (item for item in watched if not isinstance(item, str)):
        edges.setdefault(node, []).append(index)
    nodes = {step.node.name: step.node for step in network.steps}
    for batch in teacher.batches(indices):
        found: dict[Watched, list[Tensor]] = {}
        hooks = {node: partial(_watch_edges, inputs, node, found) for node, inputs in edges.items()}
        values = network.advance(view(network.start(batch.feed)), keep=names, hooks=hooks)
        found |= {name: [values[name]] for name in names if getattr(values.get(name), "requires_grad", False)}
        count = len(batch.indices)
        total = projection(values, teacher.heads, count, random)
        flat = [x for group in found.values() for x in group]
        if not flat or total is None:
            return
        gradients = iter(torch.autograd.grad(total, flat, materialize_grads=True))
        tensors, axes = {}, {}
        for item, group in found.items():
            pairs = [(x.detach(), next(gradients)) for x in group]
            if isinstance(item, str) or item[1] is not None:
                traced = teacher.seen.shapes[item if isinstance(item, str) else nodes[item[0]].inputs[item[1]].name]
                sizes = enumerate(zip(traced, pairs[0][0].shape, strict=True))
                tensors[item], axes[item] = pairs[0], next((a for a, pair in sizes if pair == (1, count)), None)
            else:
                states, slopes = (torch.stack(parts) for parts in zip(*pairs, strict=True))
                tensors[item], axes[item] = (states, slopes), 1
        del values, found, total, flat, gradients
        yield Probe(count, tensors, axes)


class Moments:
    """Gathers a mean and a covariance from a stream of rows."""

    def __init__(self) -> None:
        self.count = 0
        self._origin: Any = None  # Near the mean, which keeps float32 sums exact enough.
        self._sum: Any = 0
        self._products: Any = 0

    def add(self, rows: Tensor) -> None:
        """Rows are [row, channel], or [row, copy, channel] for copies that have their own means."""
        rows = rows if rows.ndim == 3 else rows[:, None]
        self._origin = rows.mean(0) if self._origin is None else self._origin
        shifted = rows - self._origin
        self.count += len(rows)
        self._sum = self._sum + shifted.sum(0)
        self._products = self._products + shifted.flatten(0, 1).T @ shifted.flatten(0, 1)

    @property
    def mean(self) -> Tensor:
        return self._origin + self._sum / self.count

    def covariance(self) -> Tensor:
        """Drawn toward its diagonal as far as the rows are too few for it, so that it is never singular."""
        rows = self.count * len(self._sum)
        matrix = (self._products - self._sum.T @ self._sum / self.count) / rows
        variances = matrix.diagonal().clamp(min=0)
        doubt = min(1.0, len(matrix) / rows / 2) + 1e-4
        return matrix + torch.diag(doubt * variances + 1e-5 * variances.mean() + 1e-30)


def thin(rows: Tensor, limit: int) -> Tensor:
    """About `limit` rows, evenly spread. The stride is odd, so it does not follow the columns of an image."""
    return rows[:: len(rows) // limit | 1]


def relevant_rows(gradients: Tensor, limit: int) -> Tensor:
    """About `limit` rows of [sample, position, channel] as flat places, the more relevant ones more often."""
    weights = relevance(gradients.flatten(2), 2).nan_to_num(0, 0, 0)
    places = weighted_draw(weights, limit, torch.Generator().manual_seed(0))
    return places if len(places) else torch.zeros(1, dtype=torch.long, device=gradients.device)
