"""Refit layer by layer, from the student's own inputs to the teacher's outputs.

Batches wait at the current layer, so each sample passes through each model once. Only as many wait as fit a fixed
amount of memory; more join as the activations get smaller, which is also where the layers need more rows.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import dropwhile, islice
from math import prod

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from compressnas.execution.network import Network, Values
from compressnas.graph.linear import Linear, linear
from compressnas.graph.nodes import RECURRENT, constant, operand, operator, sole_user, weight
from compressnas.recovery.least_squares import Regression, solve
from compressnas.recovery.patches import as_rows, kernel_to_matrix, matrix_to_kernel, patches
from compressnas.recovery.refit_recurrent import refit_recurrent
from compressnas.recovery.relevance import row_relevance, weighted_draw
from compressnas.recovery.rescaling import RESCALING_SAMPLES, rescale_scores
from compressnas.recovery.student import Student
from compressnas.training.augment import Augmenter
from compressnas.training.teacher import Teacher

WAITING_BYTES = 900e6
ROW_BYTES = 600e6
MAX_UNKNOWNS = 8192
MAX_SAMPLES = 4096
VIEWS = 3  # Of each image, where time allows.
SWEEPS = 3
HELD_OUT_EVERY = 6
UNEVEN = 0.7  # Where a typical layer's rows are worth less than this share of their number, they are weighed.


@dataclass
class _Cursor:
    """Holds one batch part of the way through the student and the teacher."""

    student: Values
    teacher: Values
    held_out: bool
    relevance: dict[str, Tensor]  # Of the rows of each value that is aimed at. Without one, they count alike.
    student_at: int = 0
    teacher_at: int = 0


@dataclass(frozen=True)
class _Aim:
    """A layer is fitted to its own output or, at a residual join, the sum less the other term."""

    value: ir.Value
    other_term: str | None


def _aim(layer: Linear, network: Network, teacher: Teacher) -> _Aim:
    user, shapes = sole_user(layer.output), teacher.seen.shapes
    if operator(user) == "Identity":
        return _Aim(user.outputs[0], None)
    if operator(user) == "Add" and user.outputs[0].name in network.position:
        other = next(value for value in user.inputs if value is not layer.output)
        known = (
            other.const_value is None
            and network.position.get(other.name, -1) < network.position[layer.node.outputs[0].name]
        )
        if known and shapes.get(other.name) == shapes.get(layer.output.name):
            return _Aim(user.outputs[0], other.name)
    return _Aim(layer.output, None)


def _clipping(value: ir.Value) -> tuple[float | None, float | None]:
    user = sole_user(value)
    if operator(user) == "Clip":
        low, high = (constant(operand(user, index)) for index in (1, 2))
        return None if low is None else low.item(), None if high is None else high.item()
    return (0.0 if operator(user) == "Relu" else None), None


def _row_count(samples: int, unknowns: int, row_width: int) -> int:
    return int(min(max(np.clip(samples / 40, 4, 40) * unknowns, 8 * samples, 2048), ROW_BYTES / 4 / row_width))


@cache
def _multiply_adds_per_second(device: torch.device) -> float:
    square = torch.ones(768, 768, device=device)

    def seconds() -> float:
        start = time.perf_counter()
        float((square @ square)[0, 0])
        return time.perf_counter() - start

    return 768**3 / min(seconds() for _ in range(3))


class Refit:
    """Fits each of a student's layers in turn by least squares."""

    def __init__(self, student: Student, teacher: Teacher, augmenter: Augmenter, seed: int) -> None:
        self._student = student
        self._teacher = teacher
        self._augmenter = augmenter
        self._random = torch.Generator().manual_seed(seed)
        for unfitted in filter(None, map(linear, student.model.graph)):
            if unfitted.bias_value is None:
                unfitted.write(unfitted.kernel, unfitted.bias)
        self._network = teacher.executor(student.model)
        self._guide = teacher.executor(student.guide, student.side_values)
        self._layers = {
            index: layer
            for index, step in enumerate(self._network.steps)
            if (layer := linear(step.node)) and layer.output.name in self._network.position
            if layer.kernel[0].size <= MAX_UNKNOWNS
        }
        self._aims = {index: _aim(layer, self._network, teacher) for index, layer in self._layers.items()}
        self._awaited = {aim.value.name for aim in self._aims.values()}

    def _relevance(self, inputs: Values) -> dict[str, Tensor]:
        axes = {self._aims[index].value.name: layer.channel_axis for index, layer in self._layers.items()}
        return row_relevance(self._guide, self._teacher.heads, inputs, axes, self._random)

    @cached_property
    def _weighs_rows(self) -> bool:
        """It doubles the passes through the teacher, and gains nothing where all positions matter about equally."""
        batch = next(self._teacher.batches(self._teacher.samples.fit, min(4, self._teacher.batch_size)))
        found = self._relevance(self._network.start(batch.feed)).values()
        worth = [float(rows.mean() ** 2 / (rows.square().mean() + 1e-30)) for rows in found]
        return bool(worth) and bool(np.median(worth) < UNEVEN)

    def seconds(self, samples: int) -> float:
        """An estimate of how long `run` takes."""
        work = 0.0
        for layer in self._layers.values():
            outputs, unknowns = len(layer.kernel), layer.kernel[0].size
            shape = self._teacher.seen.shapes.get(layer.output.name) or self._teacher.seen.shapes.get(
                layer.node.inputs[0].name
            )
            positions = prod(shape) // shape[layer.channel_axis] if shape else 1
            rows = min(samples * positions, _row_count(samples, unknowns, unknowns * layer.groups + 4 * outputs))
            per_row = layer.groups * unknowns * (0.7 * unknowns + 150) + outputs * (unknowns + 60) * (4 + 2 * SWEEPS)
            work += rows * per_row + layer.groups * unknowns**3 * 1.5
        passes = (4 if self._weighs_rows else 2) * samples + 2 * RESCALING_SAMPLES
        return passes * self._teacher.seconds_per_sample + work / _multiply_adds_per_second(self._teacher.device)

    def affordable(self, seconds: float) -> int:
        """The most samples that `run` can use in that time."""
        fit = len(self._teacher.samples.fit)
        samples = min(fit * (VIEWS if self._augmenter.active else 1), MAX_SAMPLES)
        while samples > 32 and self.seconds(samples) > seconds:
            samples = int(samples * 0.9)
        return samples

    @torch.no_grad()
    def run(self, samples: int, advance: Callable[[float], None] = lambda share: None) -> None:
        waiting: list[_Cursor] = []
        size = int(np.clip(samples // 12, 1, self._teacher.batch_size))
        arriving = self._cursors(samples, size)
        room = self._room(size)
        for index, step in enumerate(self._network.steps):
            if index not in self._layers and operator(step.node) not in RECURRENT:
                continue
            aim = self._aims.get(index)
            reached = self._guide.position[step.outputs[0] if aim is None else aim.value.name] + (aim is not None)
            for cursor in waiting:
                self._move(cursor, index, reached)
            while len(waiting) < room[min(reached, len(room) - 1)] and (arrival := next(arriving, None)):
                waiting.append(self._move(arrival, index, reached))
            waiting.sort(key=lambda cursor: cursor.held_out)
            if aim is None:
                pairs = [(cursor.student, cursor.teacher, cursor.held_out) for cursor in waiting]
                refit_recurrent(step.node, self._student, self._guide, pairs, ROW_BYTES)
            else:
                self._fit(self._layers[index], aim, waiting, samples)
                self._release(aim.value.name, waiting)
            for node in (step.node, *([self._layers[index].output.producer()] if aim else [])):
                self._network.reload(node)
            advance(index / len(self._network.steps))
        rescale_scores(self._student, self._teacher)

    def _cursors(self, samples: int, size: int) -> Iterator[_Cursor]:
        fit = self._teacher.samples.fit[:samples]
        for view in range(-(-samples // len(fit))):
            for number, batch in enumerate(self._teacher.batches(fit[: samples - view * len(fit)], size)):
                values = self._network.start(batch.feed)
                values = self._augmenter(values) if view else values
                relevance = self._relevance(values) if self._weighs_rows else {}
                yield _Cursor(values, dict(values), number % HELD_OUT_EVERY == 1, relevance)

    def _room(self, size: int) -> np.ndarray:
        """How many batches may wait at each of the teacher's steps, and at all later ones."""
        values = self._guide.start(next(self._teacher.batches(self._teacher.samples.fit, size)).feed)
        held = []
        layers = [index for index, step in enumerate(self._guide.steps) if weight(step.node) is not None]
        for index in range(max(layers, default=0) + 1):  # Nothing waits in a detector's decoder, whose rows are large.
            self._guide.advance(values, index, index + 1)
            held.append(sum(getattr(value, "nbytes", 0) for value in values.values()))
            for name in self._student.side_values:
                values.pop(name, None)
        return np.maximum(WAITING_BYTES // (1.6 * np.maximum.accumulate(held[::-1])[::-1]), 2)

    def _move(self, cursor: _Cursor, student_step: int, teacher_step: int) -> _Cursor:
        self._network.advance(cursor.student, cursor.student_at, student_step)
        self._guide.advance(cursor.teacher, cursor.teacher_at, teacher_step, keep=self._awaited)
        for name in self._student.side_values:
            if name not in self._awaited:
                cursor.teacher.pop(name, None)
        cursor.student_at, cursor.teacher_at = student_step, max(cursor.teacher_at, teacher_step)
        return cursor

    def _release(self, name: str, waiting: list[_Cursor]) -> None:
        self._awaited.discard(name)
        for cursor in waiting:
            if any(
                name in step.last_reads for step in self._guide.steps[self._guide.position[name] : cursor.teacher_at]
            ):
                cursor.teacher.pop(name, None)

    def _output_shape(self, layer: Linear, values: Values, known: dict[torch.Size, torch.Size]) -> torch.Size:
        x = values[layer.node.inputs[0].name]
        if x.shape not in known:
            index = self._network.position[layer.node.outputs[0].name]
            known[x.shape] = self._network.advance(dict(values), index, index + 1)[layer.node.outputs[0].name].shape
        return known[x.shape]

    def _chances(self, aim: _Aim, cursor: _Cursor, rows: int) -> Tensor:
        """The middle of a factored layer has no gradient in the guide, and goes by the next layer."""
        later = dropwhile(lambda other: other is not aim, self._aims.values())
        known = (cursor.relevance.get(other.value.name) for other in islice(later, 2))
        return next(
            (found for found in known if found is not None and len(found) == rows and found.any()), torch.ones(rows)
        )

    def _fit(self, layer: Linear, aim: _Aim, waiting: list[_Cursor], samples: int) -> None:
        source, device = layer.node.inputs[0].name, self._teacher.device
        if not isinstance(waiting[0].student.get(source), Tensor) or not waiting[-1].held_out:
            return
        kernel = torch.tensor(layer.kernel, device=device)
        weights = kernel_to_matrix(kernel, layer.groups)
        groups, unknowns, outputs = weights.shape
        known: dict[torch.Size, torch.Size] = {}
        shapes = [self._output_shape(layer, cursor.student, known) for cursor in waiting]
        chances = [
            self._chances(aim, cursor, s.numel() // len(kernel)) for cursor, s in zip(waiting, shapes, strict=True)
        ]
        available = np.array([int(row_weights.count_nonzero()) for row_weights in chances])
        share = _row_count(samples, unknowns, groups * (unknowns + 4 * outputs)) / available.sum()
        counts = np.ceil(available * min(share, 1)).astype(int)
        x, y, whole = (torch.empty(groups, counts.sum(), n, device=device) for n in (unknowns, outputs, outputs))
        for cursor, shape, chance, end, count in zip(waiting, shapes, chances, counts.cumsum(), counts, strict=True):
            target = self._student.target(aim.value.name, cursor.teacher[aim.value.name], shape)
            if target is None:
                return
            rows = weighted_draw(chance, count, self._random).to(device)
            x[:, end - count : end] = patches(layer, kernel.shape[2:], cursor.student[source], shape, rows)
            wanted = as_rows(target, layer)[rows]
            term = wanted - as_rows(cursor.student[aim.other_term], layer)[rows] if aim.other_term else wanted
            for into, block in ((y, term), (whole, wanted)):
                into[:, end - count : end] = block.view(count, groups, outputs).transpose(0, 1)
        problem = Regression(x, y, sum(counts[[cursor.held_out for cursor in waiting]]), layer.takes_bias)
        low, high = _clipping(aim.value)
        if low is not None:
            problem.clipped = whole.clamp(low, high) - whole
        del whole
        weights, bias = solve(problem, weights, torch.tensor(layer.bias, device=device).view(groups, 1, -1), SWEEPS)
        if weights.isfinite().all() and bias.isfinite().all():
            layer.write(matrix_to_kernel(weights, kernel.shape).cpu().numpy(), bias.flatten().cpu().numpy())
