"""Train the student to follow the teacher's features and outputs. Labels are optional.

Distillation can make a model worse, so the weights that are kept are the best on held-out samples, the starting
point included.
"""

import math
import os
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from compressnas.execution.network import Values
from compressnas.graph.nodes import RECURRENT, operator, weight
from compressnas.recovery.augment import Augmenter
from compressnas.recovery.compute import mixed_precision
from compressnas.recovery.optimiser import Optimiser
from compressnas.recovery.student import Student
from compressnas.recovery.teacher import Teacher
from compressnas.samples.dataset import Batch

E=os.environ.get
FEATURES = 6
FEATURE_WEIGHT = float(E("FW", 1))
LABEL_WEIGHT = 0.1
RATE = float(E("LR", 0.01))
MAX_EPOCHS = 200
CHECKS = 6
WARM_UP = 10


def _feature_names(student: Student, teacher: Teacher) -> list[str]:
    """Values spread along the trunk: after joins and recurrent layers if there are any, else the layers' inputs."""
    nodes = [step.node for step in teacher.executor(student.model).steps]
    heads = {head.value for head in teacher.heads}
    read = [node.inputs[0] for node in nodes if weight(node) is not None and node.inputs[0].producer() is not None]
    read = [value for value in dict.fromkeys(read) if value.name in teacher.seen.floats and value.name not in heads]
    trunk = [value for value in read if len(value.uses()) > 1]
    last = [value for value in read[-1:] if value not in trunk]
    pooled = [v.inputs[0] for v in nodes if operator(v) == "GlobalAveragePool"][-1:]
    names = [value.name for value in (trunk + pooled if len(trunk) >= 3 else read)]
    picks = np.unique(np.linspace(len(names) - 1, 0, FEATURES, endpoint=False).round().astype(int)) if names else []
    return list(dict.fromkeys([*(names[pick] for pick in picks), *(value.name for value in last)]))


class Distiller:
    def __init__(self, student: Student, teacher: Teacher, augmenter: Augmenter, seed: int) -> None:
        self._student, self._teacher, self._augmenter = student, teacher, augmenter
        self._random = np.random.default_rng(seed)
        self._network = teacher.executor(student.model)
        self._features = _feature_names(student, teacher)
        self._batch_size = int(E("BS", 0)) or int(np.clip(0.12 / teacher.seconds_per_sample, 8, 32))
        self._piece = min(self._batch_size, 2 * teacher.batch_size)
        self._held: list[tuple[Values, Values]] = []

    def _stream(self) -> Iterator[Batch]:
        while True:
            piece = self._piece
            for batch in self._teacher.batches(self._random.permutation(self._teacher.samples.fit), piece):
                yield batch
                if self._piece != piece:
                    break

    def _loss(self, batch: Batch) -> Tensor:
        teacher, inputs = self._teacher, self._augmenter(self._network.start(batch.feed))
        with mixed_precision(teacher.device):
            with torch.no_grad():
                theirs = teacher.network.advance(dict(inputs), keep=self._features)
            ours = self._network.advance(inputs, keep=self._features)
        loss = teacher.divergence(ours, theirs)
        for name in self._features:
            target = self._student.target(name, theirs[name].float(), ours[name].shape)
            if target is not None:
                loss = loss + FEATURE_WEIGHT / len(self._features) * F.mse_loss(ours[name].float(), target) / (target.var() + 1e-12)
        head = teacher.heads[0]
        if batch.labels is not None and head.class_axis is not None and batch.labels.dtype.kind in "iu":
            scores = ours[head.value].float().movedim(head.class_axis, -1).flatten(0, -2)
            labels = torch.as_tensor(batch.labels, device=scores.device).flatten().long()
            moved = self._augmenter.active and len(labels) > len(batch.labels)  # A crop moves each pixel's label.
            if len(labels) == len(scores) and not moved:
                known = (labels >= 0) & (labels < scores.shape[1])
                loss = loss + LABEL_WEIGHT * F.cross_entropy(scores, labels.masked_fill(~known, -100)).nan_to_num()
        return loss

    def _step(self, stream: Iterator[Batch], optimiser: Optimiser, rate: float) -> float:
        total, count = 0.0, 0
        while count < self._batch_size:
            batch = next(stream)
            try:
                loss = self._loss(batch) * len(batch.indices) / self._batch_size
                loss.backward()
            except torch.OutOfMemoryError:
                if self._piece == 1:
                    raise
                self._piece //= 2
                continue
            total, count = total + float(loss.detach()), count + len(batch.indices)
        norm = torch.nn.utils.get_total_norm([w.grad for w in self._network.parameters() if w.grad is not None])
        if not (math.isfinite(total) and norm.isfinite()):
            return math.inf
        optimiser.step(rate)
        return total

    @torch.no_grad()
    def _held_out_loss(self, samples: int) -> float:
        teacher = self._teacher
        if not self._held:
            for batch in teacher.batches(teacher.samples.choose[:samples]):
                self._held.append((self._network.start(batch.feed), teacher.network.run(batch.feed)))
                if sum(x.nbytes for pair in self._held for values in pair for x in values.values()) > 300e6:
                    break
        losses = [float(teacher.divergence(self._network.advance(dict(x)), y)) for x, y in self._held]
        return float(np.nan_to_num(np.mean(losses), nan=math.inf))

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self._network.state_dict().items()}

    def run(self, seconds: float, advance: Callable[[float], None] = lambda share: None) -> int:
        """Train for at most this long, store the best weights in the student, and return the steps taken."""
        began = time.monotonic()
        held = max(int(0.02 * seconds / self._teacher.seconds_per_sample), 16)
        best, kept = self._held_out_loss(held), self._snapshot()
        if E("V"): print("start", best, self._features, self._batch_size)
        start = time.monotonic()
        length = seconds - 1.5 * (start - began)
        epochs = MAX_EPOCHS if self._augmenter.active else MAX_EPOCHS // 4
        most = epochs * len(self._teacher.samples.fit) / self._batch_size
        stream, optimiser, steps, checks, done = self._stream(), Optimiser(self._network.parameters()), 0, 1, 0.0
        losses = []
        while done < 1:
            steps += 1
            losses.append(self._step(stream, optimiser, RATE * min(steps / WARM_UP, 1) * (1 - done)))
            done = max((time.monotonic() - start) / length, steps / most)
            advance(done)
            if done >= checks / CHECKS:
                checks += 1
                loss = self._held_out_loss(held)
                if E("V"): print(steps, round(np.mean(losses), 4), round(loss, 4), flush=True); losses = []
                if loss < best:
                    best, kept = loss, self._snapshot()
        self._network.load_state_dict(kept)
        self._network.store()
        return steps
