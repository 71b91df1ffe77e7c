"""Train a network from scratch: briefly for its score, or fully with a teacher."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from compressnas.execution.network import laid_out
from compressnas.scoring.rmi import cross_entropy
from compressnas.training.compute import mixed_precision

BATCH, RATE, DECAY = 64, 6e-3, 0.02
WARM_UP, MAX_GRADIENT_NORM = 0.1, 1.0
TEMPERATURE, DISTILLED = 3.0, 0.7

Example = tuple[Tensor, Tensor, Tensor | None]  # Inputs, labels, and perhaps a teacher's scores.


def training_steps(network: nn.Module, examples: Iterable[Example], steps: int, device: torch.device) -> Iterator[int]:
    """AdamW over one cycle. Yields after each step, and ends early if the loss stops being finite."""
    weights = list(network.to(device).parameters())
    for own in weights:
        own.data = laid_out(own.data)
    optimiser = torch.optim.AdamW(weights, weight_decay=DECAY, fused=True)
    for step, (inputs, labels, theirs) in zip(range(1, steps + 1), examples, strict=False):
        optimiser.param_groups[0]["lr"] = RATE * min(
            step / (WARM_UP * steps), (1 - (step - 1) / steps) / (1 - WARM_UP), 1
        )
        with mixed_precision(device):
            scores = network.train()(laid_out(inputs.to(device))).float()
        loss = cross_entropy(scores, labels.to(device))
        if theirs is not None:
            soft = (
                -((theirs.to(device) / TEMPERATURE).softmax(-1) * (scores / TEMPERATURE).log_softmax(-1)).sum(-1).mean()
            )
            loss = (1 - DISTILLED) * loss + DISTILLED * TEMPERATURE**2 * soft
        optimiser.zero_grad()
        loss.backward()
        if not nn.utils.clip_grad_norm_(weights, MAX_GRADIENT_NORM).isfinite():
            return
        optimiser.step()
        yield step


@torch.no_grad()
def held_out(network: nn.Module, examples: Iterable[Example], device: torch.device) -> tuple[float, float]:
    """Top-1 accuracy in percent, and bits for each label."""
    hits, bits = [], []
    for inputs, labels, _ in examples:
        scores = network.eval()(laid_out(inputs.to(device))).cpu()
        hits.append(((scores[:, -1] if scores.ndim > labels.ndim + 1 else scores).argmax(-1) == labels).flatten())
        bits.append(cross_entropy(scores, labels, "none").flatten() / np.log(2))
    return 100 * float(torch.cat(hits).float().mean()), float(torch.cat(bits).mean().nan_to_num(np.inf, np.inf))


@dataclass(frozen=True)
class TrainedScore:
    """Accuracy on held-out samples or, with a label for each step of a sequence, minus the bits for each."""

    fitting: tuple[Tensor, Tensor]
    choosing: tuple[Tensor, Tensor]
    steps: int

    def __call__(self, network: nn.Module, device: torch.device) -> float:
        (inputs, labels), random = self.fitting, torch.Generator().manual_seed(0)
        size = min(BATCH if labels.ndim == 1 else BATCH // 2, len(inputs))
        order = torch.cat(
            [torch.randperm(len(inputs), generator=random) for _ in range(self.steps * size // len(inputs) + 1)]
        )
        examples = ((inputs[own], labels[own], None) for own in order.split(size))
        if sum(1 for _ in training_steps(network, examples, self.steps, device)) < self.steps:
            return -np.inf
        accuracy, bits = held_out(
            network, ((x, y, None) for x, y in zip(*(own.split(256) for own in self.choosing), strict=True)), device
        )
        return -bits if labels.ndim > 1 or not np.isfinite(bits) else accuracy


@dataclass(frozen=True)
class OwnScore:
    function: Callable[[nn.Module], float]

    def __call__(self, network: nn.Module, device: torch.device) -> float:
        return float(self.function(network))
