"""What a search learns from: the samples, perhaps a teacher, and the task that they set."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressnas.core.model import LoadedModel, load_model
from compressnas.errors import InputError
from compressnas.files import content_key
from compressnas.graph.interface import Input, Interface, Shapes
from compressnas.samples.catalogue import open_arrays, open_source
from compressnas.samples.dataset import Samples
from compressnas.samples.labels import without_labels
from compressnas.samples.preprocess import parse_preprocess
from compressnas.samples.sources import LABELS
from compressnas.scoring.stages import as_labels, class_scores
from compressnas.scoring.training import BATCH, Labelled
from compressnas.spaces.family import Task
from compressnas.training.teacher import Teacher

CIFAR = Task((3, 32, 32), 10)  # What the published tables are for.
MAX_CLASSES = 1_000_000


def _samples_without_teacher(data: Any, preprocess: str | None, seed: int) -> Samples:
    source = open_arrays(data, 1)
    settings = parse_preprocess(preprocess) if preprocess else None
    if source is None:
        source = open_source(
            data, Interface((Input("input", np.dtype("float32"), (None, 3, None, None), 0),), (), {}), settings
        )
    first = source[0] if len(source) else {"input": np.zeros(1)}
    inputs = without_labels(first, 1)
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


def widened(inputs: Tensor) -> Tensor:
    return inputs.float() if inputs.is_floating_point() else inputs.long()


class SearchDataset:
    """Holds a search's samples and its teacher, either of which may be missing, and the task that they set."""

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
        self.loaded: LoadedModel | None = None
        self.samples: Samples | None = None
        self.seed = seed
        self.device = device
        if teacher is not None and data is None:
            raise InputError("A teacher needs samples; give some with --data.")
        if teacher is not None:
            self.loaded = load_model(teacher, data, shapes, preprocess, seed, batch)
            self.samples = self.loaded.samples
            face = self.loaded.interface
            if len(face.inputs) > 1 or len(face.outputs) > 1 or face.inputs[0].batch_axis != 0:
                raise InputError(f"The teacher {self.loaded.name} must have one input, samples first, and one output.")
        elif data is not None:
            self.samples = _samples_without_teacher(data, preprocess, seed)
        self.name = self.samples.interface.inputs[0].name if self.samples else "input"
        self.task = self._task(shapes)
        self.shapes = shapes or {"": (batch or 1, *self.task.shape)}
        self.metadata = {"preprocess": preprocess, "vocabulary": self.samples and self.samples.vocabulary}
        self.key = content_key(self.samples and self.samples.key, self.loaded and self.loaded.content, self.task, seed)

    @cached_property
    def teacher(self) -> Teacher:
        assert self.loaded is not None and self.samples is not None
        return Teacher(self.loaded, self.device)

    def _task(self, shapes: Shapes) -> Task:
        samples = self.samples
        if samples is None:
            return replace(CIFAR, shape=tuple(next(iter(shapes.values()))[1:])) if shapes else CIFAR
        shape = samples.typical()[self.name].shape[1:]
        labels = samples.integer_ranges.get(LABELS)
        if samples.has_labels and (labels is None or labels[0] < 0 or labels[1] >= MAX_CLASSES):
            raise InputError("The labels must be class numbers, from 0 to a million; correct them, or leave them out.")
        tokens = samples.integer_ranges.get(self.name)
        if tokens and not 0 <= tokens[0] <= tokens[1] < MAX_CLASSES:
            raise InputError("Integer samples must be tokens, from 0 to a million; correct them.")
        classes = max(labels[1] + 1 if labels else 0, len(samples.vocabulary or ""))
        if self.loaded is not None:
            head = self.teacher.heads[0]
            scores = self.loaded.seen.shapes[head.value]
            if len(scores) not in (2, 3) or head.class_axis not in (None, len(scores) - 1) or classes > scores[-1]:
                raise InputError(
                    f"The teacher gives {list(scores)}; it must give a score for each class, on the last axis."
                )
            classes = scores[-1]
        vocabulary = tokens[1] + 1 if tokens else 0
        if tokens and (samples.vocabulary or self.loaded is not None):  # Whatever it predicts may be fed back.
            vocabulary = max(vocabulary, classes)
        return Task(shape, classes or CIFAR.classes, vocabulary)

    def require_targets(self) -> Samples:
        if self.samples is None:
            raise InputError("There are no samples; give some with --data, or look scores up with --score-column.")
        if self.loaded is None and not self.samples.has_labels:
            raise InputError("The samples have no labels and there is no teacher; give one or the other.")
        return self.samples

    @torch.no_grad()
    def teacher_scores(self, inputs: Tensor) -> Tensor:
        """On the compute device, with the classes last."""
        teacher, count = self.teacher, len(inputs)
        size = teacher.batch_size
        padded = inputs if teacher.batches_freely else inputs[torch.arange(-(-count // size) * size) % count]
        runs = (teacher.network.run({self.name: part}) for part in padded.split(size))
        return torch.cat([class_scores(teacher, run) for run in runs])[:count]

    def inputs(self, indices: np.ndarray, size: int = BATCH) -> Iterator[tuple[Tensor, Tensor | None]]:
        """In batches, with their labels if they have any."""
        for batch in self.require_targets().batches(indices, size):
            labels = None if batch.labels is None else as_labels(batch.labels)
            yield widened(torch.as_tensor(batch.feed[self.name])), labels

    def labelled(self, indices: np.ndarray) -> Iterator[Labelled]:
        """Without labels, the teacher's predictions serve."""
        for inputs, labels in self.inputs(indices):
            yield inputs, self.teacher_scores(inputs).argmax(-1).cpu() if labels is None else labels
