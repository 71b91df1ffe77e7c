"""Train a network from scratch: briefly for its score, or fully for a search's result."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from compressnas.execution.network import laid_out
from compressnas.scoring.rmi import cross_entropy
from compressnas.training.batches import Batches, Piece
from compressnas.training.compute import mixed_precision
from compressnas.training.optimiser import TorchOptimiser
from compressnas.training.trainer import Budget, Trainer, TrainingRecipe

BATCH = 64
RATE = 6e-3
DECAY = 0.02
WARM_UP, MAX_GRADIENT_NORM = 0.1, 1.0

type Labelled = tuple[Tensor, Tensor]  # Inputs and labels.


def from_scratch(steps: int) -> TrainingRecipe:
    """AdamW over one cycle."""

    def one_cycle(step: int, done: float) -> float:
        return min((step + 1) / (WARM_UP * steps), (1 - done) / (1 - WARM_UP), 1)

    optimiser = partial(TorchOptimiser, torch.optim.AdamW, weight_decay=DECAY)
    return TrainingRecipe(optimiser, RATE, one_cycle, MAX_GRADIENT_NORM)


def place(network: nn.Module, device: torch.device) -> None:
    for weight in network.to(device).parameters():
        weight.data = laid_out(weight.data)


def training_scores(network: nn.Module, inputs: Tensor) -> Tensor:
    with mixed_precision(inputs.device):
        return network.train()(laid_out(inputs)).float()


@torch.no_grad()
def held_out(network: nn.Module, examples: Iterable[Labelled], device: torch.device) -> tuple[float, float]:
    """Top-1 accuracy in percent, and bits for each label."""
    hits, bits = [], []
    for inputs, labels in examples:
        scores = network.eval()(laid_out(inputs.to(device))).cpu()
        hits.append(((scores[:, -1] if scores.ndim > labels.ndim + 1 else scores).argmax(-1) == labels).flatten())
        bits.append(cross_entropy(scores, labels, "none").flatten() / np.log(2))
    return 100 * float(torch.cat(hits).float().mean()), float(torch.cat(bits).mean().nan_to_num(np.inf, np.inf))


@dataclass(frozen=True)
class TrainedScore:
    """The score is the held-out accuracy or, with a label for each step of a sequence, minus the bits for each."""

    fitting: Labelled
    choosing: Labelled
    steps: int

    def _pieces(self) -> Iterator[Piece]:
        """Whole batches, since batch normalisation would make a score from smaller pieces depend on free memory."""
        inputs, labels = self.fitting
        random = torch.Generator().manual_seed(0)
        size = min(BATCH if labels.ndim == 1 else BATCH // 2, len(inputs))
        epochs = self.steps * size // len(inputs) + 1
        for rows in torch.cat([torch.randperm(len(inputs), generator=random) for _ in range(epochs)]).split(size):
            yield Piece({"inputs": inputs[rows], "labels": labels[rows]})

    def __call__(self, network: nn.Module, device: torch.device) -> float:
        def loss(batch: dict[str, Tensor]) -> Tensor:
            return cross_entropy(training_scores(network, batch["inputs"]), batch["labels"])

        place(network, device)
        pieces = self._pieces()
        trainer = Trainer(network, loss, Batches(lambda _: next(pieces)), from_scratch(self.steps))
        if trainer.fit(Budget(self.steps)).diverged:
            return -np.inf
        inputs, labels = self.choosing
        accuracy, bits = held_out(network, zip(inputs.split(256), labels.split(256), strict=True), device)
        return -bits if labels.ndim > 1 or not np.isfinite(bits) else accuracy


@dataclass(frozen=True)
class UserScore:
    """The score is whatever the user's function says of the untrained network."""

    function: Callable[[nn.Module], float]

    def __call__(self, network: nn.Module, device: torch.device) -> float:
        return float(self.function(network))
