"""Merge: the activations inside a block go, and its layers fold into one (after Fu et al., 2022, and Kim et al., 2024).

An inverted bottleneck becomes one convolution, and an MLP one matrix. At most one of the layers has a window, so once
the activations are straight lines the fold is exact, except at a padded border.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from compressnas.graph import nodes
from compressnas.graph.activations import smooth_activations
from compressnas.graph.linear import Linear, linear
from compressnas.graph.nodes import attribute, operator, sole_user
from compressnas.graph.runtime import Trace, trace
from compressnas.latency.layers import layers_of
from compressnas.levers.base import Choice, Damage, Findings, Hardware, Lever, Original
from compressnas.levers.effects import Fold
from compressnas.recovery.probes import Probe, Watched
from compressnas.recovery.student import Student

MOST_LAYERS = 3
_RECTIFIERS = ("Relu", "Clip", "LeakyRelu", "PRelu")
_GEOMETRY = ("strides", "dilations", "pads", "auto_pad")

type Block = Sequence[Linear]  # Each layer but the last feeds an activation, and that feeds the next layer alone.


def _has_window(layer: Linear) -> bool:
    node = layer.node
    return max([*layer.kernel.shape[2:], *attribute(node, "strides", [1])]) > 1 or any(attribute(node, "pads", ()))


def _saves_work(block: Block, seen: Trace) -> bool:
    first, last = block[0], block[-1]
    if first.groups > 1 or last.groups > 1 or sum(map(_has_window, block)) > 1:
        return False
    taps = prod(prod(layer.kernel.shape[2:]) for layer in block)
    apart = sum(layer.kernel[0].size * prod(seen.shape(layer.output)) for layer in block)
    return first.kernel.shape[1] * taps * prod(seen.shape(last.output)) < apart


def _activated(model: ir.Model) -> dict[ir.Value, ir.Value]:
    """For each value that only an activation reads, what comes out of that."""
    results = {
        found.source: found.result
        for found in smooth_activations(model)
        if set(found.source.consumers()) <= set(found.members) and not found.source.is_graph_output()
    }
    rectifiers = (node for node in model.graph if operator(node) in _RECTIFIERS and sole_user(node.inputs[0]) is node)
    return results | {node.inputs[0]: node.outputs[0] for node in rectifiers}


def _blocks(model: ir.Model, seen: Trace) -> list[Block]:
    """The longest blocks that save work as one layer. No two share a layer."""
    activated = _activated(model)

    def following(layer: Linear) -> Linear | None:
        result = activated.get(layer.output)
        reader = None if result is None else linear(sole_user(result))
        alike = reader is not None and reader.node.op_type == layer.node.op_type != "ConvTranspose"
        return reader if alike and reader and reader.node.inputs[0] is result else None

    blocks: list[Block] = []
    taken: set[ir.Node] = set()
    for first in filter(None, map(linear, model.graph)):
        block = [first]
        while len(block) < MOST_LAYERS and first.node not in taken and (layer := following(block[-1])):
            block.append(layer)
        while len(block) > 1 and not _saves_work(block, seen):
            block.pop()
        if len(block) > 1:
            blocks.append(block)
            taken.update(layer.node for layer in block)
    return blocks


def folded(block: Block, lines: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The kernel and the bias of the one layer. A line is the [(slope, intercept), channel] of an activation."""
    kernel, bias = block[0].kernel, block[0].bias
    kernel = kernel.reshape(*kernel.shape[:2], -1)
    for layer, (slopes, intercepts) in zip(block[1:], lines, strict=True):
        kernel, bias = kernel * slopes[:, None, None], bias * slopes + intercepts
        outputs, inputs = layer.kernel.shape[:2]
        grouped = layer.kernel.reshape(layer.groups, -1, inputs, layer.kernel[0, 0].size)
        earlier = kernel.reshape(layer.groups, inputs, *kernel.shape[1:])
        kernel = np.einsum("goit,gicu->goctu", grouped, earlier, optimize=True).reshape(outputs, kernel.shape[1], -1)
        bias = np.einsum("goit,gi->go", grouped, bias.reshape(layer.groups, -1)).ravel() + layer.bias
    taps = max((layer.kernel.shape[2:] for layer in block), key=prod)
    return kernel.reshape(*kernel.shape[:2], *taps), bias


@dataclass
class _Regression:
    """Gathers each channel's straight line from an activation's inputs to its outputs."""

    sums: Any = 0  # Of 1, x, y, x² and xy.

    def add(self, x: Tensor, y: Tensor) -> None:
        terms = torch.ones_like(x[:1, :1]), x, y, x.square(), x * y
        self.sums = self.sums + torch.stack([term.mean((0, 1)) for term in terms]).double()

    def line(self) -> Tensor:
        x, y, squares, products = self.sums[1:] / self.sums[0]
        slopes = (products - x * y) / (squares - x.square()).clamp(min=1e-12)
        return torch.stack([slopes, y - slopes * x]).float()


class Merge(Lever):
    """Each block is a choice: its layers stay, or they become one."""

    name = "merge"
    variants = 3
    learns = True
    coarse = True

    def __init__(self, original: Original, hardware: Hardware) -> None:
        self._original = original
        self._blocks = _blocks(original.model, original.seen)
        lasts = [block[-1].node.name for block in self._blocks]
        self.choices = [
            Choice(name, (len(b), 1), frozenset([name])) for name, b in zip(lasts, self._blocks, strict=True)
        ]
        self.forget()

    @staticmethod
    def _activations(block: Block) -> list[tuple[str, str]]:
        """The names of each one's input and output."""
        return [
            (layer.output.name, reader.node.inputs[0].name) for layer, reader in zip(block, block[1:], strict=False)
        ]

    def effects(self) -> list[Fold]:
        student = Student.of(self._original.model)
        self.apply(student, [1] * len(self.choices), None)
        listing = layers_of(student.model, trace(student.model, self._original.feed))
        merged = {layer.node.name: layer for layer in listing}
        return [
            Fold(
                index,
                tuple(layer.node.name for layer in block),
                frozenset(result for _, result in self._activations(block)),
                merged[block[-1].node.name],
            )
            for index, block in enumerate(self._blocks)
        ]

    def variant(self, number: int, spread: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Every third block by turns, so that most variants still show a block's own layers."""
        return ((np.arange(len(spread)) + number) % 3 == 0).astype(int)

    def watched(self) -> list[Watched]:
        return [name for block in self._blocks for pair in self._activations(block) for name in pair]

    def forget(self) -> None:
        self._regressions: dict[str, _Regression] = {}

    def observe(self, probe: Probe) -> None:
        for block in self._blocks:
            for source, result in self._activations(block):
                if source in probe.tensors:
                    x, y = (probe.rows(name, block[0].channel_axis)[0] for name in (source, result))
                    self._regressions.setdefault(result, _Regression()).add(x, y)

    def conclude(self) -> Findings:
        return {f"merge/{name}": seen.line().cpu().numpy() for name, seen in self._regressions.items()}

    def price(self, probe: Probe) -> Damage:
        curves = []
        for block in self._blocks:
            effects = torch.zeros(())
            for source, result in self._activations(block):
                if result in self._regressions:
                    slopes, intercepts = self._regressions[result].line()
                    x = probe.rows(source, block[0].channel_axis)[0]
                    y, gradients = probe.rows(result, block[0].channel_axis)
                    effects = effects + ((torch.addcmul(intercepts, slopes, x) - y) * gradients).sum((1, 2))
            curves.append(np.array([0, float(effects.square().sum())]))
        return curves

    def apply(self, student: Student, amounts: Sequence[int], findings: Findings | None) -> None:
        by_name = nodes.by_name(student.model)
        for original, count in zip(self._blocks, amounts, strict=True):
            if count > 1:
                continue
            block = list(filter(None, (linear(by_name[layer.node.name]) for layer in original)))
            first, last = block[0], block[-1]
            lines = [
                (findings or {}).get(f"merge/{result}", np.outer([0.5, 0], np.ones(len(layer.kernel))))
                for layer, (_, result) in zip(block, self._activations(original), strict=False)
            ]
            kernel, bias = folded(block, lines)
            if last.is_convolution:
                window = next(filter(_has_window, block), last).node
                geometry = {name: attribute(window, name) for name in _GEOMETRY if name in window.attributes}
                nodes.become(last.node, "Conv", last.node.inputs, **geometry)
            last.node.replace_input_with(0, first.node.inputs[0])
            last.write(kernel, bias)
            inputs = student.kept.get(first.node.inputs[1].name, {}).get(1 - first.stored_output_axis)
            if inputs is not None:
                student.kept.setdefault(last.node.inputs[1].name, {})[1 - last.stored_output_axis] = inputs
        nodes.remove_unused(student.model.graph)
