"""Rank: a layer becomes two with a narrow middle. A k×k kernel splits into k×1 and 1×k, a matrix into two.

The factors are the leading singular vectors in the metric of the inputs' covariance and the outputs' gradients, so
every rank is a prefix of one factorisation.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from compressnas.execution.spatial import conv
from compressnas.graph import nodes
from compressnas.graph.builder import filler
from compressnas.graph.linear import Linear, linear
from compressnas.graph.nodes import attribute
from compressnas.graph.runtime import trace
from compressnas.latency.layers import layers_of
from compressnas.levers.base import Choice, Damage, Findings, Hardware, Lever, Original
from compressnas.levers.effects import Factor
from compressnas.levers.width import component_losses, stepped_sizes, tail_damage
from compressnas.recovery.probes import Moments, Probe, Watched, relevant_rows, thin
from compressnas.recovery.student import Student

WHOLE = 0  # The level of a layer that is not factored.
MAX_SIDE = 4096
MIN_SHARE = 0.002  # Of the model's work; a smaller layer cannot repay a second kernel launch.
ROWS_PER_PROBE = 2048


def middle_name(layer: str) -> str:
    return f"{layer}.narrow"


def _matrix(kernel: np.ndarray) -> np.ndarray:
    """[outputs, inputs, first tap, other taps] as [(first tap, inputs), (other taps, outputs)]."""
    shaped = kernel.reshape(*kernel.shape[:2], kernel.shape[2] if kernel.ndim > 2 else 1, -1)
    return shaped.transpose(2, 1, 3, 0).reshape(shaped.shape[1] * shaped.shape[2], -1)


def _kernels(left: np.ndarray, right: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The factors of `_matrix` as the kernels of the two layers."""
    outputs, inputs, *taps = shape
    rank = left.shape[1]
    first_taps = [size if axis == 0 else 1 for axis, size in enumerate(taps)]
    second_taps = [1 if axis == 0 else size for axis, size in enumerate(taps)]
    first = left.reshape(-1, inputs, rank).transpose(2, 1, 0).reshape(rank, inputs, *first_taps)
    second = right.reshape(rank, -1, outputs).transpose(2, 0, 1).reshape(outputs, rank, *second_taps)
    return first, second


def split_geometry(node: ir.Node, taps: Sequence[int]) -> list[dict[str, object]]:
    """The attributes of the two convolutions. The second takes the later spatial axes, if it has taps on them."""
    halves: list[dict[str, object]] = [{}, {}]
    for name, neutral in (("strides", 1), ("dilations", 1), ("pads", 0)):
        if (values := attribute(node, name)) is not None:
            for half, geometry in enumerate(halves):
                geometry[name] = [
                    v if (i % len(taps) > 0 and prod(taps[1:]) > 1) == half else neutral for i, v in enumerate(values)
                ]
    if "auto_pad" in node.attributes:
        return [geometry | {"auto_pad": attribute(node, "auto_pad")} for geometry in halves]
    return halves


def _windows(x: Tensor, axis: int, taps: int) -> Tensor:
    """Some runs of `taps` neighbours along a spatial axis, as rows of (tap, channel)."""
    x = x.movedim(1, -1).movedim(axis - 1, -2)
    lines = thin(x.flatten(0, -3), max(ROWS_PER_PROBE // x.shape[-2], 1))
    return F.pad(lines, (0, 0, taps // 2, (taps - 1) // 2)).unfold(1, taps, 1).mT.flatten(2).flatten(0, 1)


class _Variances:
    """Stands in for the moments of a vocabulary's gradients, whose covariance would not fit in memory."""

    def __init__(self) -> None:
        self._squares = torch.zeros(())

    def add(self, rows: Tensor) -> None:
        self._squares = self._squares + rows.square().sum(0)

    def covariance(self) -> Tensor:
        """The diagonal. The classes that the samples lack share as much weight as the others have."""
        return self._squares + self._squares.mean() + 1e-30


class Rank(Lever):
    """Each large layer is a choice: it stays whole, or the level is the width between its two factors."""

    name = "rank"
    variants = 8
    learns = True

    def __init__(self, original: Original, hardware: Hardware) -> None:
        self._original = original
        self.layers: list[Linear] = []
        self.choices = []
        layers = [layer for layer in map(linear, original.model.graph) if layer]
        work = [layer.kernel[0].size * prod(original.seen.shape(layer.output)) for layer in layers]
        for layer, layer_work in zip(layers, work, strict=True):
            shape, strides = layer.kernel.shape, attribute(layer.node, "strides", [1])
            rows, columns = shape[1] * prod(shape[2:3]), shape[0] * prod(shape[3:])
            usable = layer.node.op_type != "ConvTranspose" and layer.groups == 1 and len(shape) <= 4
            if not usable or rows > MAX_SIDE or layer_work < MIN_SHARE * sum(work):
                continue
            break_even = rows * columns / (rows * (prod(strides[1:]) if prod(shape[3:]) > 1 else 1) + columns)
            step = max(hardware.width_steps.get("convolution" if layer.is_convolution else "matrix", 1), 4)
            if ranks := stepped_sizes(int(0.9 * break_even) + 1, step, break_even / 12):
                self.layers.append(layer)
                name = layer.node.name
                self.choices.append(Choice(name, (WHOLE, *ranks), frozenset([name]), nested_from=1))
        self.forget()

    def effects(self) -> list[Factor]:
        student = Student.of(self._original.model)
        self.apply(student, [choice.levels[-1] for choice in self.choices], None)
        listing = layers_of(student.model, trace(student.model, self._original.feed))
        halves = {layer.node.name: layer for layer in listing}
        return [
            Factor(index, halves[middle_name(choice.name)], halves[choice.name])
            for index, choice in enumerate(self.choices)
        ]

    def variant(self, number: int, spread: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Every third has whole layers. The first ones factor every layer, and later ones a mix."""
        if number % 3 == 0:
            return np.zeros_like(spread)
        levels = np.maximum(random.integers(0, [len(choice.levels) for choice in self.choices]), 1)
        factored = random.random(len(levels)) < 0.6
        return levels if number < 3 else np.where(factored, levels, 0)

    def forget(self) -> None:
        self._moments: dict[int, tuple[Moments, Moments | _Variances]] = {}
        self._factors: dict[int, list[Tensor]] = {}
        self._energies: dict[int, np.ndarray] = {}

    def watched(self) -> list[Watched]:
        return [item for layer in self.layers for item in ((layer.node.name, 0), layer.node.outputs[0].name)]

    def observe(self, probe: Probe) -> None:
        for index, layer in enumerate(self.layers):
            if (layer.node.name, 0) not in probe.tensors:
                continue
            x, gradient = probe.tensors[layer.node.name, 0][0], probe.tensors[layer.node.outputs[0].name][1]
            taps = layer.kernel.shape[2:]
            if layer.is_convolution and (prod(taps) > 1 or x.shape[2:] != gradient.shape[2:]):
                rows = _windows(x, 2, taps[0])
                slopes = _windows(gradient, gradient.ndim - 1, prod(taps[1:]))
                slopes = slopes.unflatten(1, (prod(taps[1:]), -1)).flip(1).flatten(1)  # A tap reaches backwards.
            else:
                values = probe.rows((layer.node.name, 0), layer.channel_axis)[0]
                gradients = probe.rows(layer.node.outputs[0].name, layer.channel_axis)[1]
                rows = values.flatten(0, 1)[relevant_rows(gradients, ROWS_PER_PROBE)]
                slopes = thin(gradients.flatten(0, 1), ROWS_PER_PROBE)
            if index not in self._moments:
                self._moments[index] = Moments(), Moments() if slopes.shape[1] <= MAX_SIDE else _Variances()
            for moments, seen in zip(self._moments[index], (rows, slopes), strict=True):
                moments.add(seen)

    def conclude(self) -> Findings:
        findings = {}
        for index, (layer, choice) in enumerate(zip(self.layers, self.choices, strict=True)):
            matrix = torch.tensor(_matrix(layer.kernel))
            covariance, metric = torch.eye(len(matrix)), torch.ones(matrix.shape[1])
            if index in self._moments:
                covariance, metric = (moments.covariance() for moments in self._moments.pop(index))
                matrix = matrix.to(covariance.device)
            left, right, self._energies[index] = factorise(matrix, covariance, metric, choice.levels[1])
            findings[f"rank/{index}/left"], findings[f"rank/{index}/right"] = left.cpu().numpy(), right.cpu().numpy()
            kernels = _kernels(left.cpu().numpy(), right.cpu().numpy(), layer.kernel.shape)
            self._factors[index] = [torch.tensor(kernel, device=matrix.device) for kernel in kernels]
        return findings

    def price(self, probe: Probe) -> Damage:
        curves = []
        for index, (layer, choice) in enumerate(zip(self.layers, self.choices, strict=True)):
            if (layer.node.name, 0) not in probe.tensors:
                curves.append(np.zeros(len(choice.levels)))
                continue
            edge, output = (layer.node.name, 0), layer.node.outputs[0].name
            first, second = self._factors[index]
            gradient = probe.rows(output, layer.channel_axis)[1]
            if layer.is_convolution:
                geometry = split_geometry(layer.node, layer.kernel.shape[2:])
                middle = conv(probe.tensors[edge][0], first, **geometry[0]).requires_grad_()  # type: ignore[arg-type]
                with torch.enable_grad():
                    rebuilt = conv(middle, second, **geometry[1])  # type: ignore[arg-type]
                slopes = torch.autograd.grad(rebuilt, middle, probe.tensors[output][1])[0]
                middle, slopes = (
                    v.detach().movedim(1, -1).reshape(len(gradient), -1, len(first)) for v in (middle, slopes)
                )
            else:
                middle, slopes = probe.rows(edge, -1)[0] @ first.T, gradient @ second
            losses = component_losses(((middle - middle.mean((0, 1))) * slopes).sum(1))  # Intercepts keep the means.
            # The components beyond the highest rank are priced by their energy, at the rate of those just before.
            late, energies = len(losses) // 2, self._energies[index]
            rest = losses[late:].sum() * energies[len(losses) :].sum() / (energies[late : len(losses)].sum() + 1e-30)
            curves.append(np.append(0, tail_damage(np.append(losses, rest), choice.levels[1:])))
        return curves

    def apply(self, student: Student, amounts: Sequence[int], findings: Findings | None) -> None:
        ours, theirs = nodes.by_name(student.model), nodes.by_name(student.guide)
        for index, (original, rank) in enumerate(zip(self.layers, amounts, strict=True)):
            if rank == WHOLE:
                continue
            name, shape = original.node.name, original.kernel.shape
            if findings is None:
                rows, columns = shape[1] * prod(shape[2:3]), shape[0] * prod(shape[3:])
                left, right = (filler(*size, fan=size[0]) for size in ((rows, rank), (rank, columns)))
            else:
                left, right = findings[f"rank/{index}/left"][:, :rank], findings[f"rank/{index}/right"][:rank]
            first, second = _kernels(left, right, shape)
            layer = linear(ours[name])
            assert layer is not None
            axes = student.kept.get(layer.node.inputs[1].name, {})
            outputs, inputs = (
                axes.get(axis, slice(None)) for axis in (layer.stored_output_axis, 1 - layer.stored_output_axis)
            )
            if findings is not None:
                student.side_values.append(_insert_first(theirs[name], first).name)
            layer.node.replace_input_with(0, middle := _insert_first(layer.node, first[:, inputs]))
            if axes.pop(1 - layer.stored_output_axis, None) is not None:  # The first half reads the inputs now.
                student.kept[middle.producer().inputs[1].name] = {int(layer.is_convolution): np.asarray(inputs)}
            if layer.is_convolution:
                geometry = split_geometry(layer.node, shape[2:])[1]
                nodes.become(layer.node, "Conv", layer.node.inputs, **geometry)
            layer.write(second[outputs], layer.bias)


def factorise(matrix: Tensor, covariance: Tensor, metric: Tensor, rank: int) -> tuple[Tensor, Tensor, np.ndarray]:
    """L and R whose leading parts minimise tr(EᵀCE·G) for E = matrix - L·R, at every rank up to the given one.

    Also the relative energies of all components, the largest first. G may be given as its diagonal.
    """
    unit = covariance / covariance.trace()
    colour = (
        (metric / metric.sum()).sqrt() if metric.ndim == 1 else torch.linalg.cholesky(metric.double() / metric.trace())
    )
    weighted = matrix * colour if metric.ndim == 1 else matrix @ colour.float()
    if len(matrix) < matrix.shape[1]:  # The smaller side has the same eigenvalues.
        whitened = torch.linalg.cholesky(unit.double()).float().T @ weighted
        energies, sources = torch.linalg.eigh(whitened @ whitened.T)
        directions = F.normalize(whitened.T @ sources.flip(1)[:, :rank], dim=0, eps=1e-30)
    else:
        energies, directions = torch.linalg.eigh(weighted.T @ unit @ weighted)
        directions = directions.flip(1)[:, :rank]
    left = weighted @ directions
    if metric.ndim == 1:
        right = directions.T / colour
    else:
        right = torch.linalg.solve_triangular(colour.T, directions.double(), upper=True).T.float()
    # Equal variances in the middle suit int8, which has one scale for all its channels.
    spread = ((covariance @ left) * left).sum(0).clamp(min=0).sqrt()
    spread = (spread + 1e-3 * spread.max() + 1e-20) / covariance.diagonal().mean().sqrt()
    balance = (spread / right.norm(dim=1).clamp(min=1e-20)).sqrt()
    return left / balance, right * balance[:, None], energies.flip(0).clamp(min=0).cpu().numpy()


def _insert_first(node: ir.Node, kernel: np.ndarray) -> ir.Value:
    kernel = kernel.astype(nodes.constant(node.inputs[1]).dtype)
    if node.op_type == "Conv":
        geometry = split_geometry(node, nodes.constant(node.inputs[1]).shape[2:])[0]
        return nodes.insert(node, "Conv", [node.inputs[0], kernel], middle_name(node.name), **geometry)
    return nodes.insert(node, node.op_type, [node.inputs[0], kernel.T], middle_name(node.name))
