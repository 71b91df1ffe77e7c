"""Train the student to follow the teacher's features and outputs. Labels are optional.

Distillation can make a model worse, so the weights that are kept are the best on held-out samples, the starting
point included.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from compressnas.execution.network import Values
from compressnas.graph.nodes import operator, weight
from compressnas.quality.heads import SCALES, Head
from compressnas.recovery.refit import rescale_scores
from compressnas.recovery.student import Student
from compressnas.samples.dataset import Batch
from compressnas.training.augment import Augmenter
from compressnas.training.compute import mixed_precision, snapshot
from compressnas.training.optimiser import Optimiser
from compressnas.training.teacher import Teacher

FEATURES = 6
FEATURE_WEIGHT, LABEL_WEIGHT = 0.2, 0.1
RATES = tuple(2e-4 * 1.6**step for step in range(11))  # Each a share of a tensor's RMS, for one step.
CLEAR_FALL, TOLERATED_RISE = 0.96, 1.25
ANNEALING_STEPS = 600  # That it takes to win back what the full rate first undoes. A shorter run goes gently.
SAMPLES_PER_CLASS = 20
MAX_EPOCHS = 100
CHECKS = 6
HELD_OUT_BYTES = 300e6


@dataclass(frozen=True)
class _Lesson:
    inputs: Values
    theirs: Values
    batch: Batch


def _feature_names(student: Student, teacher: Teacher) -> list[str]:
    """Values spread along the trunk or, without one, among the layers' inputs; and the last layer's input."""
    nodes = [step.node for step in teacher.executor(student.model).steps]
    read = dict.fromkeys(node.inputs[0] for node in nodes if weight(node) is not None)
    inner = [value for value in read if value.name in teacher.network.position and value.name in teacher.seen.floats]
    trunk = [value for value in inner if len(value.uses()) > 1]
    pooled = [node.inputs[0] for node in nodes if operator(node) == "GlobalAveragePool"][-1:]
    values = trunk + pooled if len(trunk) >= 3 else inner
    picks = np.linspace(len(values) - 1, 0, FEATURES * bool(values), endpoint=False).round().astype(int)
    names = dict.fromkeys(value.name for value in (*(values[pick] for pick in picks), *inner[-1:]))
    return [name for name in names if name in teacher.network.position]


class Distiller:
    def __init__(self, student: Student, teacher: Teacher, augmenter: Augmenter, seed: int) -> None:
        self._student, self._teacher, self._augmenter = student, teacher, augmenter
        self._random = np.random.default_rng(seed)
        self._network = teacher.executor(student.model)
        self._features = _feature_names(student, teacher)
        self._batch_size = int(np.clip(0.4 / teacher.seconds_per_sample, 8, 32))
        self._piece = min(self._batch_size, 2 * teacher.batch_size)  # Of a batch, at a time.
        self._batches = self._stream()
        self._held: list[tuple[Values, Values]] = []

    def _stream(self) -> Iterator[Batch]:
        while True:
            piece = self._piece
            for batch in self._teacher.batches(self._random.permutation(self._teacher.samples.fit), piece):
                yield batch
                if self._piece != piece:
                    break

    @torch.no_grad()
    def _lesson(self) -> _Lesson:
        batch = next(self._batches)
        inputs = self._augmenter(self._network.start(batch.feed))
        with mixed_precision(self._teacher.device):
            return _Lesson(inputs, self._teacher.network.advance(dict(inputs), keep=self._features), batch)

    def _loss(self, lesson: _Lesson) -> Tensor:
        with mixed_precision(self._teacher.device):
            ours = self._network.advance(dict(lesson.inputs), keep=self._features)
        terms = [self._output_loss(head, ours[head.value], lesson.theirs[head.value]) for head in self._teacher.heads]
        loss = torch.stack(terms).sum() + LABEL_WEIGHT * self._label_loss(ours, lesson.batch)
        for name in self._features:
            target = self._student.target(name, lesson.theirs[name].float(), ours[name].shape)
            if target is not None:
                error = F.mse_loss(ours[name].float(), target) / (target.var() + 1e-12)
                loss = loss + FEATURE_WEIGHT / len(self._features) * error
        return loss

    def _output_loss(self, head: Head, ours: Tensor, theirs: Tensor) -> Tensor:
        """With few samples of each class, matching probabilities teaches the student to forget the absent classes.

        So it matches all the scores instead, as far as the samples are too few.
        """
        if head.class_axis is None:
            return head.divergence(ours, theirs)
        shape = self._teacher.seen.shapes[head.value]
        per_class = len(self._teacher.samples.fit) * math.prod(shape) / shape[head.class_axis] ** 2
        trust = min(per_class / SAMPLES_PER_CLASS, 1)
        own, wanted = (x.float() - x.float().mean(head.class_axis, keepdim=True) for x in (ours, theirs))
        # At their best scale, or least squares would spend its steps on making the student less sure.
        scale = ((own * wanted).sum() / (own.square().sum() + 1e-12)).detach().clamp(0.5, 2)
        spread = (scale * own - wanted).square().mean() / head.variance
        return trust * head.divergence(ours, theirs) + (1 - trust) * spread

    def _label_loss(self, ours: Values, batch: Batch) -> Tensor | float:
        head = self._teacher.heads[0]
        if batch.labels is None or head.class_axis is None or batch.labels.dtype.kind not in "iu":
            return 0.0
        scores = ours[head.value].float().movedim(head.class_axis, -1).flatten(0, -2)
        labels = torch.as_tensor(batch.labels.astype(np.int64), device=scores.device).flatten()
        known = (labels >= 0) & (labels < scores.shape[1])
        moved = self._augmenter.active and len(labels) > len(batch.labels)  # A crop moves each pixel's label.
        if len(labels) != len(scores) or moved or not known.any():
            return 0.0
        return F.cross_entropy(scores[known], labels[known])

    def _step(self, optimiser: Optimiser, rate: float) -> bool:
        """False if the loss or its gradient is not finite."""
        count = 0
        while count < self._batch_size:
            try:
                lesson = self._lesson()
                loss = self._loss(lesson) * len(lesson.batch.indices) / self._batch_size
                if not loss.requires_grad:
                    return False
                loss.backward()
            except torch.OutOfMemoryError:
                if self._piece == 1:
                    return False
                self._piece //= 2
            else:
                count += len(lesson.batch.indices)
        gradients = [own.grad for own in self._network.parameters() if own.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            self._network.zero_grad()
            return False
        optimiser.step(rate)
        return True

    def _find_rate(self, optimiser: Optimiser, deadline: float) -> float:
        """Raise the rate step by step, which is also the warm-up, until it clearly hurts a fixed batch."""
        self._step(optimiser, RATES[0] / 2)
        lessons = [self._lesson() for _ in range(-(-self._batch_size // self._piece))]
        losses: dict[float, float] = {}
        for rate in RATES:
            before = snapshot(self._network)
            stepped = self._step(optimiser, rate)
            with torch.no_grad():
                loss = sum(float(self._loss(lesson)) for lesson in lessons)
            if not (stepped and loss <= TOLERATED_RISE * min(losses.values(), default=math.inf)):
                self._network.load_state_dict(before)
                break
            losses[rate] = loss
            # Once the loss has clearly fallen, its turn marks the rate. Right after a good refit it only rises.
            if min(losses.values()) < min(loss, CLEAR_FALL * losses[RATES[0]]):
                return min(losses, key=losses.__getitem__)
            if time.monotonic() > deadline:
                break
        return max(losses, default=RATES[0])

    @torch.no_grad()
    def _held_out_loss(self, samples: int) -> float:
        teacher = self._teacher
        for batch in () if self._held else teacher.batches(teacher.samples.choose[:samples]):
            self._held.append((self._network.start(batch.feed), teacher.network.run(batch.feed)))
            if sum(x.nbytes for pair in self._held for values in pair for x in values.values()) > HELD_OUT_BYTES:
                break
        # Class scores are rescaled at the end, so each checkpoint is judged at its best scale.
        curves = [teacher.by_scale(self._network.advance(dict(x)), y, SCALES[8:33:3]) for x, y in self._held]
        return float(torch.stack(curves).mean(0).amin(1).sum().nan_to_num(math.inf, math.inf))

    def run(self, seconds: float, advance: Callable[[float], None] = lambda share: None) -> None:
        """Train for at most this long, and store the best weights in the student."""
        began = time.monotonic()
        held = max(int(0.01 * seconds / self._teacher.seconds_per_sample), 32)
        self._kept = snapshot(self._network)
        try:
            self._train(began, seconds, held, advance)
        finally:  # After Ctrl-C too.
            self._network.load_state_dict(self._kept)
            self._network.store()
            rescale_scores(self._student, self._teacher)

    def _train(self, began: float, seconds: float, held: int, advance: Callable[[float], None]) -> None:
        best = self._held_out_loss(held)
        end = began + seconds - 2 * (time.monotonic() - began)  # For the last check, and the rescaling.
        optimiser = Optimiser(self._network.parameters())
        rate = self._find_rate(optimiser, began + seconds / 2)
        start, most = time.monotonic(), MAX_EPOCHS * len(self._teacher.samples.fit) / self._batch_size
        steps, done, history = 0, 0.0, [math.inf]
        while done < 1:
            expected = steps / done if done else 0
            stepped = self._step(optimiser, rate * (1 - done) * float(np.clip(expected / ANNEALING_STEPS, 0.25, 1)))
            steps += 1
            done = max((time.monotonic() - start) / max(end - start, 1e-3), steps / most)
            advance(done)
            if stepped and done < len(history) / CHECKS:
                continue
            history.append(loss := self._held_out_loss(held) if stepped else math.inf)
            if loss < best:
                best, self._kept = loss, snapshot(self._network)
            elif loss > 2 * best:  # It diverged: go back, more gently.
                self._network.load_state_dict(self._kept)
                optimiser, rate = Optimiser(self._network.parameters()), rate / 3
            if rate < RATES[0] / 3 or (len(history) > 4 and min(history[-3:]) > 0.99 * min(history[:-3])):
                break
