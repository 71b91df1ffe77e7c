"""What a teacher offers the RMI score: its stages, found from its graph, and its surest samples."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from compressnas.execution.network import Values
from compressnas.graph.nodes import reads, weight
from compressnas.scoring.rmi import RmiBatch, by_sample, cross_entropy, gram, pick_stages
from compressnas.training.teacher import Teacher

POOL = 16  # Samples drawn for each one kept.


def stage_names(teacher: Teacher) -> list[str]:
    """Among the values through which everything flows or, in a graph without enough such, the layers' inputs."""
    nodes = [step.node for step in teacher.network.steps]
    flowing = {value for node in nodes for value in node.outputs if value.name in teacher.seen.floats}
    last = max((index for index, node in enumerate(nodes) if weight(node) is not None), default=len(nodes))
    first = min((index for index, node in enumerate(nodes) if weight(node) is not None), default=0)
    waiting = Counter(value for node in nodes for value in reads(node) if value in flowing)
    trunk = []
    alive: set[object] = set()
    for node in nodes[:last]:
        waiting.subtract(reads(node))
        alive = {value for value in (*alive, *node.outputs) if waiting[value] > 0}
        trunk += [value for value in node.outputs if alive == {value}]
    entering = [node.inputs[0] for node in nodes[first + 1 :] if weight(node) is not None and node.inputs[0] in flowing]
    images = [value for value in trunk if len(teacher.seen.shape(value)) == 4]
    convolutional = (
        any(node.op_type == "Conv" for node in nodes) and len({teacher.seen.shape(value)[2:] for value in images}) > 2
    )
    values = list(dict.fromkeys(images if convolutional else entering)) or nodes[-1].outputs[:1]
    return [values[index].name for index in pick_stages([teacher.seen.shape(value) for value in values])]


def class_scores(teacher: Teacher, values: Values) -> Tensor:
    head = teacher.heads[0]
    return values[head.value].movedim(-1 if head.class_axis is None else head.class_axis, -1)


def as_labels(labels: np.ndarray) -> Tensor:
    """A column is one label for each sample."""
    return torch.as_tensor(labels.ravel() if labels.size == len(labels) else labels).long()


def _batch_size(teacher: Teacher, names: Sequence[str], most: int) -> int:
    """Unlike any of the stages' other sizes, so that the samples' axis can be told."""
    taken = {size for name in names for size in teacher.seen.shapes[name]}
    return next((size for size in range(most, 1, -1) if size not in taken), 1)


@torch.no_grad()
def surest(teacher: Teacher, count: int, seed: int) -> np.ndarray:
    """Of a random pool, the samples with the least cross-entropy; without labels, against the teacher's value picks."""
    pool = np.random.default_rng(seed).permutation(teacher.samples.fit)[: POOL * count]
    shapes: Counter[object] = Counter()
    losses: dict[int, tuple[object, float]] = {}
    for batch in teacher.batches(pool):
        scores = class_scores(teacher, teacher.network.run(batch.feed)).cpu()
        entropies = torch.zeros(len(batch.indices))
        if teacher.heads[0].class_axis is not None and len(scores) >= len(entropies):
            fitting = (
                batch.labels is not None
                and batch.labels.dtype.kind in "iu"
                and batch.labels.size * scores.shape[-1] == scores.numel()
            )
            labels = torch.as_tensor(batch.labels).long().view(scores.shape[:-1]) if fitting else scores.argmax(-1)
            entropies = cross_entropy(scores, labels.clamp(0, scores.shape[-1] - 1), "none")
            entropies = entropies.reshape(len(scores), -1).mean(1)
        shape = tuple(array.size // len(batch.indices) for array in batch.feed.values())
        shapes[shape] += len(batch.indices)
        losses |= {index: (shape, loss) for index, loss in zip(batch.indices, entropies.tolist(), strict=False)}
    usual = shapes.most_common(1)[0][0]
    return np.array(sorted((index for index in losses if losses[index][0] == usual), key=losses.__getitem__)[:count])


class StageReader:
    """Holds chosen samples in batches, and reads the stages from runs on them of the teacher or a variant of it."""

    def __init__(self, teacher: Teacher, indices: np.ndarray) -> None:
        self.names = stage_names(teacher)
        self.batches = list(teacher.batches(indices, _batch_size(teacher, self.names, len(indices))))
        self._fixed = None if teacher.batches_freely else teacher.samples.interface.fixed_batch

    def features(self, runs: Sequence[Values]) -> list[Tensor]:
        counts = [len(batch.indices) for batch in self.batches]
        return [
            torch.cat(
                [by_sample(run[name], self._fixed or count)[:count] for run, count in zip(runs, counts, strict=True)]
            )
            for name in self.names
            if name in runs[0]
        ]


@torch.no_grad()
def rmi_batch(teacher: Teacher, count: int, seed: int) -> RmiBatch:
    """For a teacher with one input, samples first, and class scores."""
    reader = StageReader(teacher, surest(teacher, count, seed))
    runs = [teacher.network.run(batch.feed, keep=reader.names) for batch in reader.batches]
    inputs, labels = [], []
    for batch, run in zip(reader.batches, runs, strict=True):
        picks = class_scores(teacher, run).argmax(-1).cpu() if batch.labels is None else as_labels(batch.labels)
        inputs.append(torch.as_tensor(next(iter(batch.feed.values())))[: len(batch.indices)])
        labels.append(picks[: len(batch.indices)])
    return RmiBatch(torch.cat(inputs), torch.cat(labels), [gram(stage).cpu() for stage in reader.features(runs)])
