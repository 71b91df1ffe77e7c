"""Representation mutual information (Zheng et al., 2022): how well one batch teaches a teacher's features."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compressnas.execution.network import laid_out
from compressnas.spaces.family import Recipe
from compressnas.training.compute import mixed_precision

BETA, STAGES = 0.8, 3
MAX_GRADIENT_NORM = 5.0


def gram(features: Tensor) -> Tensor:
    """HXXᵀH at unit norm, so that CKA is an inner product. Constant features give zero, with finite gradients."""
    rows = (features.movedim(1, -1) if features.ndim == 4 else features).flatten(1).float()
    rows = rows - rows.mean(0)
    kernel = rows @ rows.T / rows.shape[1]
    return kernel * (kernel.square().sum() + 1e-24).rsqrt()


def cka(features: Tensor, other_gram: Tensor) -> Tensor:
    return (gram(features) * other_gram.to(features.device)).sum()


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


@dataclass(frozen=True)
class Lesson:
    """The teacher's surest samples, with the Gram matrices of its stages on them."""

    inputs: Tensor
    labels: Tensor | None
    grams: list[Tensor]

    def loss(self, features: Sequence[Tensor], task_loss: Tensor) -> Tensor:
        pairs = zip(reversed(features), reversed(self.grams), strict=False)
        return BETA * sum(1 - cka(own, theirs) for own, theirs in pairs) + (1 - BETA) * task_loss


def descend(weights: Iterable[Tensor], loss: Callable[[], Tensor], recipe: Recipe) -> float:
    """Train on the one batch. The score is the last loss, negated so that higher is better."""
    weights = list(weights)
    optimiser = torch.optim.SGD(weights, recipe.rate, momentum=0.9, weight_decay=recipe.decay, fused=True)
    for step in range(recipe.steps - 1):
        optimiser.zero_grad()
        value = loss()
        if step % 8 == 0 and not value.isfinite():
            return -np.inf
        value.backward()
        if recipe.cosine:
            optimiser.param_groups[0]["lr"] = recipe.rate * (1 + np.cos(np.pi * step / recipe.steps)) / 2
            nn.utils.clip_grad_norm_(weights, MAX_GRADIENT_NORM)
        optimiser.step()
    with torch.no_grad():
        return -float(loss())


def _parts(network: nn.Module) -> list[nn.Module]:
    children = list(network.children())
    if len(children) == 1:
        return _parts(children[0])
    return [part for own in children for part in (own if isinstance(own, nn.ModuleList) else [own])]


@dataclass(frozen=True)
class RmiScore:
    lesson: Lesson
    recipe: Recipe

    def __call__(self, network: nn.Module, device: torch.device) -> float:
        assert self.lesson.labels is not None
        inputs, labels = laid_out(self.lesson.inputs.to(device)), self.lesson.labels.to(device)
        if inputs.ndim == 4:
            network = network.to(memory_format=torch.channels_last)
        network, seen = network.to(device).train(), list[Tensor]()
        for part in _parts(network):
            part.register_forward_hook(lambda _, __, own: seen.append(own[0] if isinstance(own, tuple) else own))

        def loss() -> Tensor:
            seen.clear()
            with mixed_precision(device):
                scores = network(inputs)
            inner = [own for own in seen if own is not scores] or [scores]
            features = [by_sample(inner[own], len(inputs)) for own in pick_stages([own.shape for own in inner])]
            return self.lesson.loss(features, cross_entropy(scores, labels))

        millions = sum(own.numel() for own in network.parameters()) / 1e6
        return descend(network.parameters(), loss, self.recipe) / (millions if self.recipe.per_weight else 1)
