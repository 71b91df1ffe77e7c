"""Representation mutual information (Zheng et al., 2022): how well a teacher's features are learned on a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compressnas.execution.network import laid_out
from compressnas.spaces.family import Recipe
from compressnas.training.batches import Batches
from compressnas.training.compute import mixed_precision
from compressnas.training.optimiser import TorchOptimiser
from compressnas.training.trainer import Budget, Trainer, TrainingRecipe

BETA, STAGES = 0.8, 3
MAX_GRADIENT_NORM = 5.0


def gram(features: Tensor) -> Tensor:
    """HXXᵀH at unit norm, so that CKA is an inner product. Constant features give zero, with finite gradients."""
    rows = (features.movedim(1, -1) if features.ndim == 4 else features).flatten(1).float()
    rows = rows - rows.mean(0)
    kernel = rows @ rows.T / rows.shape[1]
    return kernel * (kernel.square().sum() + 1e-24).rsqrt()


def cka(features: Tensor, other_gram: Tensor) -> Tensor:
    return (gram(features) * other_gram).sum()


def pick_stages(shapes: Sequence[Sequence[int]]) -> list[int]:
    """Of values in order: the last at each of the last image sizes, or a few spread evenly."""
    by_size = {tuple(shape[2:]): index for index, shape in enumerate(shapes) if len(shape) == 4 and prod(shape[2:]) > 1}
    if len(by_size) > 1:
        return sorted(by_size.values())[-STAGES:]
    return sorted(set(np.linspace(len(shapes) - 1, -1, STAGES, endpoint=False).round().clip(0).astype(int).tolist()))


def by_sample(x: Tensor, count: int) -> Tensor:
    """With the samples first. Recurrent layers put time there."""
    return x.movedim(x.shape.index(count), 0) if count in x.shape else x.reshape(count, -1)


def cross_entropy(scores: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    """Classes are on the last axis. With one label for a sequence, its last step counts."""
    scores = scores[:, -1] if scores.ndim > labels.ndim + 1 else scores
    return F.cross_entropy(scores.float().movedim(-1, 1), labels, reduction=reduction)


def rmi_loss(features: Sequence[Tensor], teacher_grams: Sequence[Tensor], task_loss: Tensor) -> Tensor:
    """Stages are paired from the last."""
    pairs = zip(reversed(features), reversed(teacher_grams), strict=False)
    return BETA * sum(1 - cka(stage, teacher_gram) for stage, teacher_gram in pairs) + (1 - BETA) * task_loss


@dataclass(frozen=True)
class RmiBatch:
    """The teacher's surest samples, with the Gram matrices of its stages on them."""

    inputs: Tensor
    labels: Tensor
    grams: list[Tensor]


def _training_recipe(recipe: Recipe) -> TrainingRecipe:
    def cosine(step: int, done: float) -> float:
        return (1 + np.cos(np.pi * step / recipe.steps)) / 2

    optimiser = partial(TorchOptimiser, torch.optim.SGD, momentum=0.9, weight_decay=recipe.decay)
    if recipe.cosine:
        return TrainingRecipe(optimiser, recipe.rate, cosine, MAX_GRADIENT_NORM)
    return TrainingRecipe(optimiser, recipe.rate)


def _parts(network: nn.Module) -> list[nn.Module]:
    children = list(network.children())
    if len(children) == 1:
        return _parts(children[0])
    return [part for child in children for part in (child if isinstance(child, nn.ModuleList) else [child])]


@dataclass(frozen=True)
class RmiScore:
    """The score is the RMI loss after training on the one batch, negated so that higher is better."""

    batch: RmiBatch
    recipe: Recipe

    def __call__(self, network: nn.Module, device: torch.device) -> float:
        inputs = laid_out(self.batch.inputs.to(device))
        labels = self.batch.labels.to(device)
        grams = [teacher_gram.to(device) for teacher_gram in self.batch.grams]
        if inputs.ndim == 4:
            network = network.to(memory_format=torch.channels_last)
        network = network.to(device).train()
        seen: list[Tensor] = []
        for part in _parts(network):
            part.register_forward_hook(lambda _, __, out: seen.append(out[0] if isinstance(out, tuple) else out))

        def loss(_: object = None) -> Tensor:
            seen.clear()
            with mixed_precision(device):
                scores = network(inputs)
            inner = [value for value in seen if value is not scores] or [scores]
            stages = pick_stages([value.shape for value in inner])
            features = [by_sample(inner[stage], len(inputs)) for stage in stages]
            return rmi_loss(features, grams, cross_entropy(scores, labels))

        trainer = Trainer(network, loss, Batches.constant(), _training_recipe(self.recipe))
        if trainer.fit(Budget(self.recipe.steps - 1)).diverged:
            return -np.inf
        with torch.no_grad():
            score = -float(loss())
        if self.recipe.per_weight:
            return score / (sum(weight.numel() for weight in network.parameters()) / 1e6)
        return score
