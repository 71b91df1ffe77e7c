"""Where a training's batches come from.

The host draws a piece of a batch: its samples, or only their numbers, and the random numbers for their views. All the
rest happens on the compute device, and depends on nothing but the piece.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressnas.execution.network import Values, to_tensor
from compressnas.samples.dataset import Batch
from compressnas.training.augment import NOISE_COLUMNS
from compressnas.training.teacher import Teacher

RESIDENT_SHARE = 0.25  # Of a GPU's free memory, for the samples.
UPLOAD_SIZE = 1024
ECHO_BYTES = 600e6


@dataclass(frozen=True)
class Piece:
    """A batch, or as much of one as memory holds at a time."""

    tensors: dict[str, Tensor]
    count: int = 1  # Of samples.
    prepared: Any = None  # What `Batches.prepare` gives, if that is known already.


@dataclass
class Batches:
    """An endless source of batches of `size` samples. With a size of 1, each piece is a batch that cannot be split."""

    draw: Callable[[int], Piece]  # Of at most that many samples.
    size: int = 1
    piece_size: int = 1
    prepare: Callable[[dict[str, Tensor]], Any] = dict  # What needs no gradient: views, and the teacher's answers.
    random: np.random.Generator | None = None  # Behind the draws. A checkpoint keeps its state.

    @classmethod
    def constant(cls) -> Batches:
        """For a loss that holds its one batch itself."""
        return cls(lambda _: Piece({}))

    def pieces(self) -> list[Piece]:
        pieces: list[Piece] = []
        while sum(piece.count for piece in pieces) < self.size:
            pieces.append(self.draw(self.piece_size))
        return pieces


class Echoes:
    """Gives each prepared piece to several steps, where preparing it costs about as much as learning from it.

    This is data echoing (Choi et al., 2019). Pieces are drawn until they fill the memory or an epoch, and are then
    repeated in other orders.
    """

    def __init__(self, source: Batches, uses: int, epoch: int, random: np.random.Generator) -> None:
        self._draw = source.draw
        self._prepare = source.prepare
        self._uses = uses
        self._epoch = epoch
        self._random = random
        self._fresh: list[Piece] = []
        self._repeats: list[Piece] = []
        self._size = 0

    def draw(self, size: int) -> Piece:
        if size != self._size:  # Memory ran out.
            self._fresh, self._repeats, self._size = [], [], size
        if self._repeats:
            return self._repeats.pop()
        drawn = self._draw(size)
        with torch.no_grad():
            piece = Piece({}, drawn.count, self._prepare(drawn.tensors))
        self._fresh.append(piece)
        if len(self._fresh) * piece.prepared.nbytes > ECHO_BYTES or len(self._fresh) * piece.count >= self._epoch:
            orders = [self._random.permutation(len(self._fresh)) for _ in range(self._uses - 1)]
            self._repeats = [self._fresh[index] for order in orders for index in order]
            self._fresh = []
        return piece


def _room_for_samples(device: torch.device) -> float:
    return RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


class FittingSamples:
    """The fitting split in a new order for each epoch. A GPU keeps the samples, if they are alike and it has room."""

    def __init__(self, teacher: Teacher, random: np.random.Generator) -> None:
        self._teacher = teacher
        self._random = random
        self._axes = {f"input {spec.name}": spec.batch_axis for spec in teacher.samples.interface.inputs}
        self._axes["labels"] = 0
        self._resident = self._upload()
        self._pieces: Iterator[Piece] = iter(())
        self._size = 0

    @property
    def resident(self) -> bool:
        return self._resident is not None

    @staticmethod
    def _tensors(batch: Batch) -> dict[str, Tensor]:
        tensors = {f"input {name}": to_tensor(array) for name, array in batch.feed.items()}
        if batch.labels is not None and batch.labels.dtype.kind in "iu":
            tensors["labels"] = torch.as_tensor(batch.labels.astype(np.int64))
        return tensors

    def _upload(self) -> dict[str, Tensor] | None:
        teacher, samples = self._teacher, self._teacher.samples
        first = self._tensors(next(teacher.batches(samples.fit, 1)))
        needed = 2 * len(samples.fit) * sum(tensor.nbytes for tensor in first.values())
        if not teacher.batches_freely or None in self._axes.values() or needed > _room_for_samples(teacher.device):
            return None
        parts: dict[str, list[Tensor]] = {name: [] for name in first}
        for batch in teacher.batches(samples.fit, UPLOAD_SIZE):
            for name, tensor in self._tensors(batch).items():
                if tensor.narrow(self._axes[name] or 0, 0, 1).shape != first[name].shape:
                    return None
                parts[name].append(tensor.to(teacher.device))
        return {name: torch.cat(tensors, self._axes[name] or 0) for name, tensors in parts.items()}

    def _epoch(self, size: int) -> Iterator[Piece]:
        fit = self._teacher.samples.fit
        if self._resident is None:
            for batch in self._teacher.batches(self._random.permutation(fit), size):
                yield Piece(self._tensors(batch), len(batch.indices))
        else:  # The last piece is filled up, so that every step has the same shapes.
            for rows in np.resize(self._random.permutation(len(fit)), (-(-len(fit) // size), size)):
                yield Piece({"rows": torch.from_numpy(rows)}, size)

    def draw(self, size: int) -> Piece:
        piece = next(self._pieces, None) if size == self._size else None
        if piece is None:
            self._pieces = self._epoch(size)
            self._size = size
            piece = next(self._pieces)
        piece.tensors["noise"] = torch.from_numpy(self._random.random((piece.count, NOISE_COLUMNS), np.float32))
        return piece

    def read(self, tensors: dict[str, Tensor]) -> tuple[Values, Tensor | None]:
        """The inputs of a piece that is on the device, and its labels if they are class numbers."""
        if self._resident is not None:
            rows = tensors["rows"]
            tensors = {name: whole.index_select(self._axes[name] or 0, rows) for name, whole in self._resident.items()}
        inputs = {spec.name: tensors[f"input {spec.name}"] for spec in self._teacher.samples.interface.inputs}
        return inputs, tensors.get("labels")
