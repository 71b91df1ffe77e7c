"""A chain of mobile blocks, each with a kernel and an expansion, or skipped."""

from collections.abc import Hashable

import numpy as np
from torch import Tensor, nn

from compressnas.spaces.family import Family, Recipe, Task
from compressnas.spaces.parts import conv_bn, conv_bn_relu, head
from compressnas.strategies.space import Plan

BLOCKS = ((7, 6), (5, 6), (3, 6), (7, 3), (5, 3), (3, 3), (0, 0))  # Kernel and expansion.
SKIP = len(BLOCKS) - 1
WIDTHS = (32, 48, 96, 136, 192)  # MobileNetV3's times 1.2, in steps of 8.
STRIDES = (2, 2, 2, 1, 2)
DEPTH = 4
STEM = 24
LAST = 1152
SMALLEST_MAP = 4


class Block(nn.Module):
    """A block is an inverted residual: it widens, filters each channel, and narrows again."""

    def __init__(self, inputs: int, outputs: int, kernel: int, expansion: int, stride: int) -> None:
        super().__init__()
        inner = inputs * expansion
        self._residual = inputs == outputs and stride == 1
        widening = [conv_bn_relu(inputs, inner)] if expansion > 1 else []
        self.branch = nn.Sequential(
            *widening, conv_bn_relu(inner, inner, kernel, stride, inner), conv_bn(inner, outputs)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x) if self._residual else self.branch(x)


class Chain(Family):
    """The chain space has five stages of four blocks."""

    takes = "images"
    published = Recipe(samples=128, steps=350, rate=0.025, decay=3e-4, cosine=True, trees=140)
    quick = Recipe(samples=16, steps=30, rate=0.05, decay=3e-4, cosine=True, trees=140, side=64)

    def __init__(self) -> None:
        super().__init__([len(BLOCKS)] * DEPTH * len(WIDTHS))

    def option(self, choice: int, index: int) -> str:
        return "skip" if index == SKIP else "k{}e{}".format(*BLOCKS[index])

    def key(self, plan: Plan) -> Hashable:
        return tuple(
            (first, *(block for block in rest if block != SKIP)) for first, *rest in plan.reshape(-1, DEPTH).tolist()
        )

    def features(self, plans: np.ndarray) -> np.ndarray:
        """For each stage: the pointwise and the depthwise work of its first block, and of the others."""
        kernels, expansions = np.array(BLOCKS)[plans].reshape(len(plans), -1, DEPTH, 2).transpose(3, 0, 1, 2)
        works = expansions, expansions * kernels**2
        return np.concatenate([part for work in works for part in (work[..., 0], work[..., 1:].sum(2))], axis=1)

    def build(self, plan: Plan, task: Task, shallow: bool = False) -> nn.Module:
        """Small images skip the first halvings, so that the last map is not smaller than 4."""
        strides = [2, *STRIDES]
        spare = int(np.log2(max(min(task.shape[1:]) / SMALLEST_MAP, 1)))
        for index in reversed(range(len(strides))):
            if spare <= 0:
                strides[index] = 1
            elif strides[index] > 1:
                spare -= 1
        layers = [conv_bn_relu(task.shape[0], STEM, 3, strides[0]), Block(STEM, STEM, 3, 1, 1)]
        inputs = STEM
        for width, stride, blocks in zip(WIDTHS, strides[1:], plan.reshape(-1, DEPTH).tolist(), strict=True):
            layers.append(Block(inputs, width, *(BLOCKS[blocks[0]] if blocks[0] != SKIP else (3, 1)), stride))
            layers += [Block(width, width, *BLOCKS[block], 1) for block in blocks[1:] if block != SKIP]
            inputs = width
        return nn.Sequential(*layers, nn.Sequential(conv_bn_relu(inputs, LAST), head(LAST, task.classes)))
