"""Vectors that are compared with one another, as in retrieval and face recognition."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from compressnas.quality.bounds import side_by_side, single_part
from compressnas.quality.heads import Head
from compressnas.quality.kinds.base import Comparison, OutputKind, Tally
from compressnas.quality.outputs import Context, Output, Outputs
from compressnas.quality.variance import Parts, VarianceTally, plain_head

EMBEDDING_NAME = re.compile(r"emb|feat|descriptor|pooler|pooled", re.IGNORECASE)
FEWEST_DIMENSIONS = 8
NEIGHBOURS = 5


def _unit(vectors: np.ndarray) -> np.ndarray:
    return np.nan_to_num(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30))


class _NeighboursTally(Tally):
    """Looks each new vector up among the original's, as in a gallery that was stored before the model changed."""

    def __init__(self, name: str, parts: Parts) -> None:
        self._name = name
        self._values = VarianceTally(name, parts)
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        self._values.add(ours, theirs)
        self._pairs.append((ours[self._name].ravel(), theirs[self._name].ravel()))

    def result(self, held_out: np.ndarray) -> Comparison:
        values = self._values.result(held_out)
        queries, gallery = (_unit(np.array(column, np.float32)) for column in zip(*self._pairs, strict=True))
        count = min(NEIGHBOURS, len(gallery) // 4)
        if not count:
            return values
        true, found = gallery @ gallery.T, queries @ gallery.T
        average = (true.sum(1) - true.diagonal()) / (len(gallery) - 1)
        for similarities in (true, found):
            np.fill_diagonal(similarities, -np.inf)
        # Swapping two neighbours that are equally near costs nothing; picking at random costs everything.
        best, picked = (
            np.take_along_axis(true, np.argpartition(similarities, -count)[:, -count:], 1).mean(1)
            for similarities in (true, found)
        )
        neighbours = single_part(np.maximum(best - picked, 0), np.maximum(best - average, 1e-9))
        return replace(values, errors=side_by_side(values.errors, neighbours), members=None)


@dataclass(frozen=True)
class Embedding(OutputKind):
    """A vector for each sample, judged by its nearest neighbours and by how far it moves."""

    name = "embedding"
    outputs: tuple[str, ...]
    parts: Parts

    @classmethod
    def detect(cls, output: Output, context: Context, stated: bool = False) -> Self | None:
        size = output.examples[0].size
        if not (output.is_real and output.keeps_its_shape and size > 1):
            return None
        lengths = [np.linalg.norm(example.astype(np.float32)) for example in output.examples]
        likely = EMBEDDING_NAME.search(output.name) or np.allclose(lengths, 1, atol=0.01)
        is_vector = size == max(output.shape) >= FEWEST_DIMENSIONS and output.decision_axis is None
        if not (stated or likely and is_vector):
            return None
        parts = Parts.of(output, None)
        return cls((output.name,), replace(parts, axis=None, variances=parts.variances.mean(keepdims=True)))

    def tally(self) -> Tally:
        return _NeighboursTally(self.outputs[0], self.parts)

    def head(self, matched: Output) -> Head:
        return plain_head(matched, self.name)
