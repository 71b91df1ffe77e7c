"""The full training of a search's winner."""

from collections.abc import Callable, Iterator
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from compressnas.errors import InputError
from compressnas.nas.dataset import SearchDataset
from compressnas.scoring.rmi import cross_entropy
from compressnas.scoring.training import BATCH, from_scratch, held_out, place, training_scores
from compressnas.training.augment import Augmenter
from compressnas.training.batches import Batches, Piece
from compressnas.training.trainer import Budget, Trainer, Validation

STEPS_PER_EPOCH, LEAST_BATCH = 24, 8  # Few samples come in smaller batches, or there would be too few steps.
SETTLING_STEPS, SETTLING_BATCHES = 200, 8  # Until then, batch normalisation's running statistics lag the weights.
TEMPERATURE, DISTILLED = 3.0, 0.7
IDENTITY_WEIGHT = 3.5  # In norms of a filter.


@torch.no_grad()
def start_near_identity(network: nn.Module) -> None:
    """Add the identity to each normalised convolution that keeps its width (after Zagoruyko and Komodakis, 2017).

    A deep stack of random ones scrambles its input, and without residual edges takes many epochs to learn anything.
    """
    for block in network.modules():
        for layer, following in pairwise(block.children()):
            normalised = isinstance(block, nn.Sequential) and isinstance(following, nn.BatchNorm2d)
            if normalised and isinstance(layer, nn.Conv2d) and layer.in_channels == layer.out_channels:
                identity = nn.init.dirac_(torch.empty_like(layer.weight), layer.groups)
                layer.weight.add_(identity * IDENTITY_WEIGHT * layer.weight.flatten(1).norm(dim=1).mean())


class _WinnerTraining:
    """The batches and the losses with which one network learns from the labels, and from a teacher if there is one."""

    def __init__(self, dataset: SearchDataset, network: nn.Module) -> None:
        self._dataset = dataset
        self._network = network
        self._samples = dataset.require_targets()
        self._random = np.random.default_rng(dataset.seed)
        self._augmenter = Augmenter(dataset.teacher, dataset.seed) if dataset.loaded else None
        size = int(np.clip(len(self._samples.fit) // STEPS_PER_EPOCH, LEAST_BATCH, BATCH))
        self.steps_per_epoch = -(-len(self._samples.fit) // size)
        self.batches = Batches(self._draw, size, size, self._with_targets)
        self._pieces: Iterator[Piece] = iter(())
        self._piece_size = size

    def _epoch(self, size: int) -> Iterator[Piece]:
        order = np.resize(self._random.permutation(self._samples.fit), self.steps_per_epoch * self.batches.size)
        for inputs, labels in self._dataset.inputs(order, size):
            if len(inputs) > 1 or size == 1:  # Batch normalisation may need two.
                yield Piece({"inputs": inputs} if labels is None else {"inputs": inputs, "labels": labels}, len(inputs))

    def _draw(self, size: int) -> Piece:
        piece = next(self._pieces, None) if size == self._piece_size else None
        if piece is None:
            self._pieces = self._epoch(size)
            self._piece_size = size
            piece = next(self._pieces, None)
        if piece is None:
            raise InputError("No two samples have the same shape, so they make no batch; give them one size.")
        return piece

    def _with_targets(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._augmenter is None:
            return batch
        name, inputs = self._dataset.name, batch["inputs"]
        if not self._augmenter.has_signals:  # A signal's label may belong to the step that a view moves.
            inputs = self._augmenter({name: inputs})[name]
        scores = self._dataset.teacher_scores(inputs)
        return {"inputs": inputs, "labels": batch.get("labels", scores.argmax(-1)), "teacher": scores}

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        scores = training_scores(self._network, batch["inputs"])
        loss = cross_entropy(scores, batch["labels"])
        if "teacher" not in batch:
            return loss
        soft = -((batch["teacher"] / TEMPERATURE).softmax(-1) * (scores / TEMPERATURE).log_softmax(-1)).sum(-1).mean()
        return (1 - DISTILLED) * loss + DISTILLED * TEMPERATURE**2 * soft

    def held_out_loss(self, steps: int) -> float:
        dataset = self._dataset
        if steps < SETTLING_STEPS:
            whole = (inputs for inputs, _ in dataset.inputs(self._samples.fit) if len(inputs) > 1)
            update_bn(islice(whole, SETTLING_BATCHES), self._network, dataset.device)
        return held_out(self._network, dataset.labelled(self._samples.choose), dataset.device)[1]


def train_winner(
    dataset: SearchDataset, network: nn.Module, epochs: int, advance: Callable[[float], None] = lambda share: None
) -> None:
    """Distil it if there is a teacher. It is left on the CPU with its best held-out weights, after Ctrl-C too."""
    start_near_identity(network)
    place(network, dataset.device)
    training = _WinnerTraining(dataset, network)
    steps = epochs * training.steps_per_epoch
    try:
        trainer = Trainer(network, training.loss, training.batches, from_scratch(steps))
        history = trainer.fit(Budget(steps), Validation(training.held_out_loss, epochs), advance=advance)
    finally:
        network.cpu().eval()
    if history.best_loss == np.inf:  # What is kept is still the untrained network.
        raise InputError("The winner diverged in its first epoch; search again with another --seed.")
