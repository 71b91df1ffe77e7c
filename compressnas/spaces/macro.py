"""Whole convolutional networks (Zoph and Le, 2017): each layer's filter, stride, width, and the layers that feed it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compressnas.spaces.family import Edge, Family, Recipe, Task
from compressnas.spaces.parts import head
from compressnas.strategies.space import Plan

SETTINGS = ((1, 3, 5, 7), (1, 3, 5, 7), (1, 2, 3), (1, 2, 3), (24, 36, 48, 64))
USUAL_SIDE = 32


@dataclass(frozen=True)
class Layer:
    """A layer is one convolution's settings, with the earlier layers that feed it."""

    sources: list[int]  # None of them: it reads the image.
    kernel: tuple[int, int]
    stride: tuple[int, int]
    filters: int


def _joined(maps: Sequence[Tensor], sizes: Sequence[np.ndarray]) -> Tensor:
    """By channel, the smaller ones padded with zeros."""
    gaps = (np.max(sizes, axis=0) - sizes).tolist()
    padded = [F.pad(x, (0, gap[1], 0, gap[0])) if any(gap) else x for x, gap in zip(maps, gaps, strict=True)]
    return torch.cat(padded, 1) if len(padded) > 1 else padded[0]


def _shapes(layers: Sequence[Layer], shape: Sequence[int]) -> tuple[list[int], list[np.ndarray]]:
    """Each layer's input channels and output size."""
    inputs = []
    sizes = list[np.ndarray]()
    for layer in layers:
        inputs.append(sum(layers[source].filters for source in layer.sources) or shape[0])
        largest = np.max([sizes[source] for source in layer.sources] or [np.array(shape[1:])], axis=0)
        sizes.append(-(-largest // layer.stride))
    return inputs, sizes


def _unconsumed(layers: Sequence[Layer]) -> list[int]:
    return [index for index in range(len(layers)) if not any(index in layer.sources for layer in layers)]


def _block(inputs: int, layer: Layer) -> nn.Module:
    padding = layer.kernel[0] // 2, layer.kernel[1] // 2
    convolution = nn.Conv2d(inputs, layer.filters, layer.kernel, layer.stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(layer.filters), nn.ReLU(inplace=True))


class Network(nn.Module):
    """A network runs the layers in order, and classifies from those that feed no other."""

    def __init__(self, layers: Sequence[Layer], task: Task) -> None:
        super().__init__()
        self._layers = layers
        inputs, self._sizes = _shapes(layers, task.shape)
        self.blocks = nn.ModuleList(map(_block, inputs, layers, strict=False))
        self.head = head(sum(layers[index].filters for index in _unconsumed(layers)), task.classes)

    def forward(self, image: Tensor) -> Tensor:
        maps: list[Tensor] = []

        def read(sources: Sequence[int]) -> Tensor:
            if not sources:
                return image
            return _joined([maps[source] for source in sources], [self._sizes[source] for source in sources])

        for layer, block in zip(self._layers, self.blocks, strict=True):
            maps.append(block(read(layer.sources)))
        return self.head(read(_unconsumed(self._layers)))


class Macro(Family):
    """The macro space chooses every layer of a network separately."""

    takes = "images"
    quick = Recipe(samples=16, steps=40, rate=0.05)

    def __init__(self, depth: int = 6) -> None:
        sizes = list[int]()
        self.anchors = list[int]()
        links = dict[int, int]()
        for layer in range(depth):
            self.anchors.append(len(sizes))
            links |= {len(sizes) + earlier: earlier for earlier in range(layer)}
            sizes += [2] * layer + [len(options) for options in SETTINGS]
        super().__init__(sizes)
        self.links = links
        self._shape = [3, USUAL_SIDE, USUAL_SIDE]

    def check(self, task: Task) -> None:
        super().check(task)
        self._shape = list(task.shape)

    def layers(self, plan: Plan) -> list[Layer]:
        found = []
        for layer, start in enumerate(self.anchors):
            sources = np.flatnonzero(plan[start : start + layer]).tolist()
            chosen = [options[plan[start + layer + i]] for i, options in enumerate(SETTINGS)]
            rows, columns, down, across, filters = chosen
            found.append(Layer(sources, (rows, columns), (down, across), filters))
        return found

    def describe(self, plan: Plan) -> str:
        words = []
        for layer in self.layers(plan):
            sources = "+".join(map(str, layer.sources)) or "in"
            words.append("{}>{}x{}/{}x{}:{}".format(sources, *layer.kernel, *layer.stride, layer.filters))
        return " ".join(words)

    def parse(self, text: str) -> Plan:
        plan: list[int] = []
        for layer, word in zip(range(len(self.anchors)), text.split(), strict=True):
            sources, numbers = word.split(">")
            plan += [str(earlier) in sources.split("+") for earlier in range(layer)]
            values = numbers.replace("/", "x").replace(":", "x").split("x")
            plan += [options.index(int(value)) for options, value in zip(SETTINGS, values, strict=True)]
        return np.array(plan, int)

    def features(self, plans: np.ndarray) -> np.ndarray:
        """The work on the image, the work on maps, the elements written, and those copied to be joined."""
        rows = np.arange(len(plans))
        total = np.zeros((4, len(plans)))
        sizes = np.zeros((len(plans), 0, 2))
        widths = np.zeros((len(plans), 0))
        for layer, start in enumerate(self.anchors):
            fed = plans[:, start : start + layer]
            height, width, *strides, filters = (
                np.array(options)[plans[:, start + layer + i]] for i, options in enumerate(SETTINGS)
            )
            first = fed.sum(1) == 0
            size = np.where(first[:, None], self._shape[1:], (sizes * fed[..., None]).max(1, initial=0))
            inputs = np.where(first, self._shape[0], (widths * fed).sum(1))
            output = np.ceil(size / np.stack(strides, 1))
            written = output.prod(1) * np.ceil(filters / 8) * 8
            total[1 - first, rows] += written * inputs * height * width
            total[2:] += written, size.prod(1) * inputs * (fed.sum(1) > 1)
            sizes = np.concatenate([sizes, output[:, None]], 1)
            widths = np.column_stack([widths, filters])
        return total.T

    def edges(self, plan: Plan) -> list[Edge]:
        layers = self.layers(plan)
        names = [f"{index}: {word.split('>')[1]}" for index, word in enumerate(self.describe(plan).split())]
        found = []
        for name, layer in zip(names, layers, strict=True):
            sources = [names[source] for source in layer.sources] or ["image"]
            found += [(source, name, "") for source in sources]
        return found + [(names[index], "classifier", "") for index in _unconsumed(layers)]

    def build(self, plan: Plan, task: Task, shallow: bool = False) -> nn.Module:
        return Network(self.layers(plan), task)
