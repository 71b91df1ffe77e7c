"""Train the student to follow the teacher's features and outputs. Labels are optional.

Distillation can make a model worse, so the weights that are kept are the best on held-out samples, the starting
point included.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from compressnas.execution.network import Network, Values
from compressnas.files import content_key
from compressnas.graph.nodes import CONVOLUTIONS, constant, operator, weight
from compressnas.graph.storage import to_bytes
from compressnas.quality.heads import SCALES
from compressnas.recovery.relevance import weighted_by_use
from compressnas.recovery.rescaling import rescale_scores
from compressnas.recovery.student import Student
from compressnas.training.augment import MILD, SCENES, STRONG, Augmenter, Views
from compressnas.training.batches import Batches, Echoes, FittingSamples
from compressnas.training.checkpoint import Checkpoint
from compressnas.training.compute import mixed_precision
from compressnas.training.optimiser import Soap
from compressnas.training.teacher import Teacher
from compressnas.training.trainer import ANNEALING_STEPS, Budget, History, Trainer, TrainingRecipe, Validation

FEATURES = 6
FEATURE_WEIGHT, LABEL_WEIGHT = 0.2, 0.1
EARLY_FEATURE_WEIGHT = (
    1.3  # More for a classifier, whose answers are few numbers. It fades, to leave them the last word.
)
FIRST_ROUND_EPOCHS, FIRST_ROUND_STEPS = 20, 100  # Whichever is more.
CHECKS = 6
HELD_OUT_BYTES = 300e6
CPU_BATCH, GPU_BATCH = 32, 256  # At most.
LEAST_GPU_BATCHES = 8  # In an epoch.
POSITIONAL_KINDS = ("boxes", "ctc", "dense")
TEXT_USES = 2  # Of a text that the teacher wrote and then scored, which costs it two passes.
LOOKUPS_PER_ROW = 20
STRONG_VIEWS_FROM_EPOCHS = 50
PASSES_PER_STEP = 3.5  # What a sample's training costs a CPU, in passes through the teacher.


@dataclass(frozen=True)
class _Example:
    """Views of some samples, with the teacher's values on them."""

    inputs: Values
    targets: Values
    labels: Tensor | None

    @property
    def nbytes(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in (*self.inputs.values(), *self.targets.values()))


def _features(student: Student, teacher: Teacher) -> dict[str, int]:
    """Values spread along the trunk or, without one, among the layers' inputs; and the last layer's input.

    Each comes with its channel axis.
    """
    nodes = [step.node for step in teacher.executor(student.model).steps]
    read = {node.inputs[0]: 1 if node.op_type in CONVOLUTIONS else -1 for node in nodes if weight(node) is not None}
    inner = [value for value in read if value.name in teacher.network.position and value.name in teacher.seen.floats]
    trunk = [value for value in inner if len(value.uses()) > 1]
    pooled = [node.inputs[0] for node in nodes if operator(node) == "GlobalAveragePool"][-1:]
    values = trunk + pooled if len(trunk) >= 3 else inner
    if not values:
        return {}
    picks = np.linspace(len(values) - 1, 0, FEATURES, endpoint=False).round().astype(int)
    chosen = (*(values[pick] for pick in picks), *inner[-1:])
    return {value.name: read.get(value, 1) for value in chosen if value.name in teacher.network.position}


def _batch_size(teacher: Teacher) -> int:
    """On a CPU, steps are scarce. A sample with an answer at each of many positions is nearly a batch by itself."""
    if teacher.device.type == "cuda" and teacher.batches_freely:
        most = len(teacher.samples.fit) // LEAST_GPU_BATCHES
        return int(np.clip(most - most % CPU_BATCH, CPU_BATCH, GPU_BATCH))
    if all(head.kind in POSITIONAL_KINDS for head in teacher.heads):
        return int(np.clip(0.15 / teacher.seconds_per_sample, 2, CPU_BATCH))
    return int(np.clip(0.4 / teacher.seconds_per_sample, 8, CPU_BATCH))


def _freeze_sparse_tables(network: Network, teacher: Teacher) -> None:
    """The samples reach too few rows of a large vocabulary to teach it, and its update would be most of a step."""
    for node in (step.node for step in network.steps if operator(step.node) == "Gather"):
        table = constant(node.inputs[0])
        if np.ndim(table) == 2 and table.dtype.kind == "f" and len(node.inputs[0].uses()) == 1:
            lookups = len(teacher.samples.fit) * math.prod(teacher.seen.shape(node.inputs[1]))
            if table.size > 1 and lookups < LOOKUPS_PER_ROW * len(table):
                network.weight(node.inputs[0].name).requires_grad_(False)


def _falling_rate(step: int, done: float) -> float:
    expected_steps = step / done if done else 0
    return (1 - done) * min(max(expected_steps / ANNEALING_STEPS, 0.25), 1)


class Distiller:
    """Trains one student on the teacher's answers, until its time is up or its held-out loss has stopped falling."""

    def __init__(
        self, student: Student, teacher: Teacher, augmenter: Augmenter, seed: int, network: Network | None = None
    ) -> None:
        """`network` runs the student's model, if the teacher's plain executor is not to."""
        self._student = student
        self._teacher = teacher
        self._augmenter = augmenter
        self._seed = seed
        self._network = network or teacher.executor(student.model)
        _freeze_sparse_tables(self._network, teacher)
        self._reference = student.reference(teacher)
        self._early_weight = torch.zeros((), device=teacher.device)  # A tensor, so that a recorded step sees it change.
        self._features = _features(student, teacher)
        self.views: Views | None = None  # Unless it is set, `run` chooses by the time that it has.
        self._held: list[tuple[Values, Values]] = []
        random = np.random.default_rng(seed)
        size = _batch_size(teacher)
        self._samples = FittingSamples(teacher, random)
        piece_size = size if teacher.device.type == "cuda" else min(size, 2 * teacher.batch_size)
        self._batches = Batches(self._samples.draw, size, piece_size, self._example, random)
        if augmenter.writes_text and teacher.device.type == "cpu":
            self._batches.draw = Echoes(self._batches, TEXT_USES, len(teacher.samples.fit), random).draw
        self.trainer = Trainer(self._network, self._loss, self._batches, TrainingRecipe(Soap, None, _falling_rate))

    def _example(self, tensors: dict[str, Tensor]) -> _Example:
        inputs, labels = self._samples.read(tensors)
        views = self.views or MILD
        inputs = self._augmenter.viewed(inputs, tensors["noise"], views)
        # A crop moves each pixel's label, a mixture has neither sample's, and a signal's may belong to one step.
        unsure = views.mixes or self._augmenter.has_signals
        if labels is not None and self._augmenter.active and (labels.numel() > len(labels) or unsure):
            labels = None
        with mixed_precision(self._teacher.device):
            return _Example(inputs, self._reference.advance(dict(inputs), keep=self._features), labels)

    def _loss(self, example: _Example) -> Tensor:
        with mixed_precision(self._teacher.device):
            ours = self._network.advance(dict(example.inputs), keep=self._features)
        terms = [head.loss(ours[head.value], example.targets[head.value]) for head in self._teacher.heads]
        loss = torch.stack(terms).sum() + LABEL_WEIGHT * self._label_loss(ours, example.labels)
        for name in self._features:
            target = self._student.target(name, example.targets[name].float(), ours[name].shape)
            if target is not None:
                feature = weighted_by_use(ours[name], self._features[name])
                error = F.mse_loss(feature.float(), target) / (target.var() + 1e-12)
                exact = target.shape[2:] == example.targets[name].shape[2:] or target.ndim != 4
                share = FEATURE_WEIGHT + self._early_weight if exact else FEATURE_WEIGHT
                loss = loss + share / len(self._features) * error
        return loss

    def _label_loss(self, ours: Values, labels: Tensor | None) -> Tensor | float:
        head = self._teacher.heads[0]
        if labels is None or head.class_axis is None:
            return 0.0
        scores = ours[head.value].float().movedim(head.class_axis, -1).flatten(0, -2)
        labels = labels.flatten()
        if len(labels) != len(scores):
            return 0.0
        known = (labels >= 0) & (labels < scores.shape[1])
        total = F.cross_entropy(scores, labels.where(known, -1), ignore_index=-1, reduction="sum")
        return total / known.sum().clamp(min=1)

    @torch.no_grad()
    def _held_out_loss(self, samples: int, steps: int) -> float:
        teacher = self._teacher
        if not self._held:
            for batch in teacher.batches(teacher.samples.choose[:samples]):
                self._held.append((self._network.start(batch.feed), self._reference.run(batch.feed)))
                if sum(x.nbytes for pair in self._held for values in pair for x in values.values()) > HELD_OUT_BYTES:
                    break
        # Class scores are rescaled at the end, so each check judges them at their best scale.
        curves = [teacher.by_scale(self._network.advance(dict(x)), y, SCALES[8:33:3]) for x, y in self._held]
        return float(torch.stack(curves).mean(0).amin(1).sum().nan_to_num(math.inf, math.inf))

    def _views_for(self, seconds: float) -> Views:
        """A classifier that will see each photo or signal often learns more from views that stray far."""
        teacher, augmenter = self._teacher, self._augmenter
        if augmenter.has_photos and any(head.kind == "boxes" for head in teacher.heads):
            return SCENES
        epochs = seconds / (PASSES_PER_STEP * teacher.seconds_per_sample * len(teacher.samples.fit))
        many_epochs = self._samples.resident or epochs >= STRONG_VIEWS_FROM_EPOCHS
        return (
            STRONG if many_epochs and teacher.classifies and (augmenter.has_photos or augmenter.has_signals) else MILD
        )

    def _checkpoint(self) -> Checkpoint:
        """Shared by the students of one plan, whose refits differ with the time that they had."""
        teacher = self._teacher
        layers = [(step.node.op_type, step.outputs) for step in self._network.steps]
        shapes = [tensor.shape for tensor in self._network.parameters()]
        heads = [(head.value, head.class_axis) for head in teacher.heads]
        kept = [(name, axis, stay.tolist()) for name, axes in self._student.kept.items() for axis, stay in axes.items()]
        # Weights from another split may have learned the samples that verify this run.
        setting = teacher.samples.key, np.sort(teacher.samples.fit).tobytes(), teacher.device.type, self._seed
        return Checkpoint(content_key(to_bytes(teacher.model), layers, shapes, heads, sorted(kept), *setting))

    def run(self, seconds: float, advance: Callable[[float], None] = lambda share: None) -> History:
        """Train for at most this long, and store the best weights in the student."""
        teacher = self._teacher
        self.views = self.views or self._views_for(seconds)
        steps = max(FIRST_ROUND_EPOCHS * len(teacher.samples.fit) // self._batches.size, FIRST_ROUND_STEPS)
        held = max(int(0.01 * seconds / teacher.seconds_per_sample), 32)
        validation = Validation(partial(self._held_out_loss, held), CHECKS, pretrained=True)

        def stepped(share: float) -> None:
            if teacher.classifies:
                self._early_weight.fill_(EARLY_FEATURE_WEIGHT * max(1 - share, 0) ** 2)
            advance(share)

        try:
            with torch.backends.cudnn.flags(enabled=True, benchmark=self._samples.resident, allow_tf32=False):
                return self.trainer.fit(Budget(steps, seconds), validation, self._checkpoint(), stepped)
        finally:  # After Ctrl-C too.
            self._network.store()
            rescale_scores(self._student, teacher)
