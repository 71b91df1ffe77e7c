"""What a search learns from: the samples, perhaps a teacher, and the task that they set."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compressnas.errors import InputError
from compressnas.files import content_key
from compressnas.graph import nodes
from compressnas.graph.interface import Input, Interface, Shapes
from compressnas.graph.storage import from_bytes, to_bytes
from compressnas.pipeline import pytorch
from compressnas.pipeline.bench import run_here
from compressnas.pipeline.subject import Subject, load_subject
from compressnas.recovery.augment import Augmenter
from compressnas.recovery.fidelity import Judge
from compressnas.recovery.heads import final_softmax
from compressnas.recovery.teacher import Teacher
from compressnas.samples.dataset import Samples, open_arrays, open_source
from compressnas.samples.images import parse_preprocess
from compressnas.samples.sources import LABELS
from compressnas.scoring.rmi import RmiScore
from compressnas.scoring.teaching import as_labels, class_scores, lesson_of
from compressnas.scoring.training import BATCH, Example, TrainedScore, held_out, training_steps
from compressnas.spaces.family import Family, Recipe, Task

CIFAR = Task((3, 32, 32), 10)  # What the published tables are for.
SCORING_BYTES = 200e6
MAX_CLASSES = 1_000_000


def _untaught_samples(data: Any, preprocess: str | None, seed: int) -> Samples:
    source, settings = open_arrays(data, 1), parse_preprocess(preprocess) if preprocess else None
    if source is None:
        source = open_source(
            data, Interface((Input("input", np.dtype("float32"), (None, 3, None, None), 0),), (), {}), settings
        )
    first = source[0] if len(source) else {"input": np.zeros(1)}
    inputs = {name: array for name, array in first.items() if name != LABELS}
    if len(inputs) != 1:
        raise InputError(f"The samples have the inputs {list(inputs)}; a search takes one, beside the labels.")
    ((name, array),) = inputs.items()
    if array.dtype.kind != "f" and array.ndim > 1:
        raise InputError(
            f"The samples are {array.dtype.name}; give float32, after any preprocessing, or rows of tokens."
        )
    dtype = np.dtype("float32" if array.dtype.kind == "f" else "int64")
    spec = Input(name.replace("#0", "input"), dtype, (None, *array.shape), 0)
    return Samples(source, Interface((spec,), (), {}), seed)


def _widened(inputs: Tensor) -> Tensor:
    return inputs.float() if inputs.is_floating_point() else inputs.long()


class Course:
    def __init__(
        self,
        data: Any,
        teacher: Any,
        shapes: Shapes,
        preprocess: str | None,
        batch: int | None,
        seed: int,
        device: torch.device,
    ) -> None:
        self.subject: Subject | None = None
        self.samples: Samples | None = None
        self._seed, self._device = seed, device
        if teacher is not None and data is None:
            raise InputError("A teacher needs samples; give some with --data.")
        if teacher is not None:
            self.subject = load_subject(teacher, data, shapes, preprocess, seed, batch)
            self.samples, face = self.subject.samples, self.subject.interface
            if len(face.inputs) > 1 or len(face.outputs) > 1 or face.inputs[0].batch_axis != 0:
                raise InputError(f"The teacher {self.subject.name} must have one input, samples first, and one output.")
            self.judge = Judge(self.subject.original, run_here(self.subject.content), self.require_targets(), None)
            self.judge.check_labels()
        elif data is not None:
            self.samples = _untaught_samples(data, preprocess, seed)
        self.name = self.samples.interface.inputs[0].name if self.samples else "input"
        self.task = self._task(shapes)
        self.shapes = shapes or {"": (batch or 1, *self.task.shape)}
        self.metadata = {"preprocess": preprocess, "vocabulary": self.samples and self.samples.vocabulary}
        self.key = content_key(
            self.samples and self.samples.key, self.subject and self.subject.content, self.task, seed
        )

    @cached_property
    def teacher(self) -> Teacher:
        assert self.subject is not None and self.samples is not None
        return Teacher(self.subject.model, self.subject.seen, self.samples, self._device)

    def _task(self, shapes: Shapes) -> Task:
        samples = self.samples
        if samples is None:
            return replace(CIFAR, shape=tuple(next(iter(shapes.values()))[1:])) if shapes else CIFAR
        shape, labels = samples.typical()[self.name].shape[1:], samples.integer_ranges.get(LABELS)
        if samples.has_labels and (labels is None or labels[0] < 0 or labels[1] >= MAX_CLASSES):
            raise InputError("The labels must be class numbers, from 0 to a million; correct them, or leave them out.")
        tokens = samples.integer_ranges.get(self.name)
        if tokens and not 0 <= tokens[0] <= tokens[1] < MAX_CLASSES:
            raise InputError("Integer samples must be tokens, from 0 to a million; correct them.")
        classes = max(labels[1] + 1 if labels else 0, len(samples.vocabulary or ""))
        if self.subject is not None:
            head = self.teacher.heads[0]
            scores = self.subject.seen.shapes[head.value]
            if len(scores) not in (2, 3) or head.class_axis not in (None, len(scores) - 1) or classes > scores[-1]:
                raise InputError(
                    f"The teacher gives {list(scores)}; it must give a score for each class, on the last axis."
                )
            classes = scores[-1]
        sequential = tokens is not None and (samples.vocabulary or self.subject is not None)
        return Task(shape, classes or CIFAR.classes, max(tokens[1] + 1, classes * bool(sequential)) if tokens else 0)

    def require_targets(self) -> Samples:
        if self.samples is None:
            raise InputError("There are no samples; give some with --data, or look scores up with --score-column.")
        if self.subject is None and not self.samples.has_labels:
            raise InputError("The samples have no labels and there is no teacher; give one or the other.")
        return self.samples

    def rmi_score(self, recipe: Recipe) -> tuple[RmiScore, Task]:
        """And the task at the size that it is scored at."""
        if self.subject is None:
            raise InputError("--score rmi needs a trained model; give --teacher, or use --score train.")
        lesson = lesson_of(self.teacher, recipe.samples, self._seed)
        inputs = _widened(lesson.inputs)
        if recipe.side and inputs.ndim == 4 and (share := recipe.side / min(inputs.shape[2:])) < 1:
            inputs = F.interpolate(inputs, scale_factor=share, mode="bilinear", antialias=True)
        return RmiScore(replace(lesson, inputs=inputs), recipe), replace(self.task, shape=tuple(inputs.shape[1:]))

    @torch.no_grad()
    def _example(self, inputs: Tensor, labels: np.ndarray | None, taught: bool) -> Example:
        scores = None
        if taught or labels is None:
            teacher, count = self.teacher, len(inputs)
            size = teacher.batch_size
            padded = inputs if teacher.batches_freely else inputs[torch.arange(-(-count // size) * size) % count]
            runs = (teacher.network.run({self.name: own}) for own in padded.split(size))
            scores = torch.cat([class_scores(self.teacher, run) for run in runs])[: len(inputs)]
            labels = scores.argmax(-1).cpu().numpy() if labels is None else labels
        return _widened(inputs), as_labels(labels), scores

    def _examples(self, indices: np.ndarray, augmenter: Augmenter | None = None) -> Iterator[Example]:
        for batch in self.require_targets().batches(indices, BATCH):
            inputs = torch.as_tensor(batch.feed[self.name])
            inputs = augmenter({self.name: inputs.float()})[self.name] if augmenter and augmenter.active else inputs
            if len(inputs) > 1 or augmenter is None:
                yield self._example(inputs, batch.labels, taught=augmenter is not None)

    def trained_score(self, steps: int) -> TrainedScore:
        samples, splits = self.require_targets(), []
        most = min(int(SCORING_BYTES / 8 / np.prod(self.task.shape)) + 2, steps * BATCH)
        for indices in (samples.fit[:most], samples.choose[: max(most // 8, 64)]):
            examples = [own for own in self._examples(indices) if own[0].shape[1:] == self.task.shape]
            splits.append((torch.cat([own[0] for own in examples]), torch.cat([own[1] for own in examples])))
        return TrainedScore(splits[0], splits[1], steps)

    def train(self, network: nn.Module, epochs: int) -> Generator[float, None, None]:
        """Distil it if there is a teacher, and leave it with its best held-out weights. Yields the share done."""
        samples, random = self.require_targets(), np.random.default_rng(self._seed)
        augmenter = Augmenter(self.teacher, self._seed) if self.subject else None
        each = -(-len(samples.fit) // BATCH)
        orders = (np.resize(random.permutation(samples.fit), each * BATCH) for _ in range(epochs))
        examples = (own for order in orders for own in self._examples(order, augmenter))
        best, kept = np.inf, {name: own.clone() for name, own in network.state_dict().items()}
        try:
            for step in training_steps(network, examples, epochs * each, self._device):
                if (
                    step % each == 0
                    and (bits := held_out(network, self._examples(samples.choose), self._device)[1]) < best
                ):
                    best, kept = bits, {name: own.clone() for name, own in network.state_dict().items()}
                yield step / (epochs * each)
            if best == np.inf:  # What is kept is still the untrained network.
                raise InputError("The winner diverged in its first epoch; search again with another --seed.")
        finally:
            network.load_state_dict(kept)
            network.cpu().eval()

    def exported(self, family: Family, network: nn.Module) -> bytes:
        """With the teacher's names, metadata and final softmax, so that it can take the teacher's place."""
        dtype = np.int64 if self.task.vocabulary else np.float32
        examples = [{self.name: np.zeros(self.task.shape, dtype)}]
        examples += [{self.name: np.zeros(self.task.shape[0] + 1, dtype)}] * bool(self.task.vocabulary)
        content = family.to_onnx(network, self.name) or pytorch.export(
            pytorch.TorchModel(network), examples, {}, None, True
        )
        model, original = from_bytes(content), self.subject and self.subject.original
        if original and (softmax := final_softmax(original.graph.outputs[0])) is not None:
            model.graph.append(last := ir.node(softmax.op_type, model.graph.outputs[:1], {"axis": -1}, name="final"))
            last.outputs[0].shape, last.outputs[0].type = last.inputs[0].shape, last.inputs[0].type
            model.graph.outputs[0] = last.outputs[0]
        source = model.graph.inputs[0]
        if original and (wanted := original.graph.inputs[0].dtype) != source.dtype:
            uses, cast = (
                list(source.uses()),
                nodes.insert(model.graph[0], "Cast", [source], "input.cast", to=int(source.dtype)),
            )
            for node, index in uses:
                node.replace_input_with(index, cast)
            source.dtype = wanted
        model.graph.outputs[0].name = original.graph.outputs[0].name if original else "logits"
        model.metadata_props.update(original.metadata_props if original else {})
        model.metadata_props.update({name: own for name, own in self.metadata.items() if own})
        return to_bytes(model)

    def as_subject(self, content: bytes) -> Subject:
        """A candidate at the shape that is timed."""
        subject = load_subject(onnx.load_from_string(content), shapes=self.shapes)
        return replace(subject, name="the network", samples=self.samples)
