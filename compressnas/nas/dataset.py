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
from compressnas.samples.dataset import Samples, open_arrays, open_source
from compressnas.samples.images import parse_preprocess
from compressnas.samples.sources import LABELS
from compressnas.scoring.teaching import as_labels, class_scores
from compressnas.scoring.training import BATCH, Example
from compressnas.spaces.family import Task
from compressnas.training.augment import Augmenter
from compressnas.training.teacher import Teacher

CIFAR = Task((3, 32, 32), 10)  # What the published tables are for.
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


def widened(inputs: Tensor) -> Tensor:
    return inputs.float() if inputs.is_floating_point() else inputs.long()


class SearchDataset:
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
        self.seed, self.device = seed, device
        if teacher is not None and data is None:
            raise InputError("A teacher needs samples; give some with --data.")
        if teacher is not None:
            self.loaded = load_model(teacher, data, shapes, preprocess, seed, batch)
            self.samples, face = self.loaded.samples, self.loaded.interface
            if len(face.inputs) > 1 or len(face.outputs) > 1 or face.inputs[0].batch_axis != 0:
                raise InputError(f"The teacher {self.loaded.name} must have one input, samples first, and one output.")
        elif data is not None:
            self.samples = _untaught_samples(data, preprocess, seed)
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
        shape, labels = samples.typical()[self.name].shape[1:], samples.integer_ranges.get(LABELS)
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
        sequential = tokens is not None and (samples.vocabulary or self.loaded is not None)
        return Task(shape, classes or CIFAR.classes, max(tokens[1] + 1, classes * bool(sequential)) if tokens else 0)

    def require_targets(self) -> Samples:
        if self.samples is None:
            raise InputError("There are no samples; give some with --data, or look scores up with --score-column.")
        if self.loaded is None and not self.samples.has_labels:
            raise InputError("The samples have no labels and there is no teacher; give one or the other.")
        return self.samples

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
        return widened(inputs), as_labels(labels), scores

    def examples(self, indices: np.ndarray, augmenter: Augmenter | None = None, size: int = BATCH) -> Iterator[Example]:
        for batch in self.require_targets().batches(indices, size):
            inputs = torch.as_tensor(batch.feed[self.name])
            inputs = augmenter({self.name: inputs.float()})[self.name] if augmenter and augmenter.active else inputs
            if len(inputs) > 1 or augmenter is None:
                yield self._example(inputs, batch.labels, taught=augmenter is not None)
