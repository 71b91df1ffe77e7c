"""How much each position of a value matters to the outputs: real tokens and not padding, objects and not the sky."""

from collections.abc import Mapping, Sequence

import torch
from torch import Generator, Tensor

from compressnas.execution.network import Network, Values
from compressnas.quality.heads import Head

EVEN_SHARE = 0.1  # Of the weight, spread evenly over the positions that matter at all.


def projection(values: Values, heads: Sequence[Head], samples: int, random: Generator) -> Tensor | None:
    """A random sum of the outputs, whose change squared is the divergence. None if no weight bears on it."""
    outputs = [(values[head.value], head) for head in heads if isinstance(values[head.value], Tensor)]
    total = sum((y * head.probe(y.detach(), samples, random)).sum() for y, head in outputs)
    return total if isinstance(total, Tensor) and total.requires_grad else None


def gradients_at(values: Values, names: Sequence[str], heads: Sequence[Head], random: Generator) -> dict[str, Tensor]:
    """Those of one projection, up to a common factor, for the named values that it depends on."""
    names = [name for name in names if getattr(values.get(name), "requires_grad", False)]
    if not names or (total := projection(values, heads, 1, random)) is None:
        return {}
    gradients = torch.autograd.grad(total, [values[name] for name in names], allow_unused=True)
    return {name: gradient for name, gradient in zip(names, gradients, strict=True) if gradient is not None}


def relevance(gradient: Tensor, axis: int) -> Tensor:
    """For each position, with a mean of 1 in each sample. The first axis is taken for the sample."""
    sizes = gradient.float().square().sum(axis, keepdim=True).sqrt_()  # Twice as fast as a norm, channels last.
    within = tuple(range(1, sizes.ndim))

    def shares(weights: Tensor) -> Tensor:
        return weights / (weights.mean(within, keepdim=True) + 1e-30) if within else weights.sign()

    return (1 - EVEN_SHARE) * shares(sizes) + EVEN_SHARE * shares(sizes.sign())


def weighted_draw(weights: Tensor, count: int, random: Generator | None = None) -> Tensor:
    """At most `count` different places, in proportion to the weights. One of no weight is never drawn."""
    weights = weights.flatten()
    races = torch.empty(len(weights)).exponential_(generator=random).to(weights.device)
    return (weights / races).topk(min(count, int(weights.count_nonzero())), sorted=False).indices


def row_relevance(
    network: Network, heads: Sequence[Head], inputs: Values, axes: Mapping[str, int], random: Generator
) -> dict[str, Tensor]:
    """For some values with their channel axes, the relevance of each row, where a gradient reaches them."""
    with torch.enable_grad():
        values = network.advance(dict(inputs), keep=axes)
        gradients = gradients_at(values, list(axes), heads, random)
    return {name: relevance(found, axes[name]).nan_to_num(0, 0, 0).flatten() for name, found in gradients.items()}


def weighted_by_use(value: Tensor, axis: int) -> Tensor:
    """The value, for a loss that is to count each position as far as the gradient from its other readers does."""
    if not value.requires_grad:
        return value
    held: list[Tensor] = []

    def hold(gradient: Tensor) -> Tensor:
        held.append(gradient)
        return torch.zeros_like(gradient)

    twin = value.view_as(value)
    twin.register_hook(hold)
    value.register_hook(lambda gradient: gradient + (relevance(gradient, axis) * held.pop()).to(gradient.dtype))
    return twin
