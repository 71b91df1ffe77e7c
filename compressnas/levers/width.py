"""Width: how many units of each group stay."""

from collections import defaultdict
from collections.abc import Sequence
from math import gcd

import numpy as np
import torch
from torch import Tensor

from compressnas.channels.coupling import Group
from compressnas.channels.labels import Reader
from compressnas.channels.slicing import cut
from compressnas.graph.nodes import CONVOLUTIONS, by_name
from compressnas.levers.base import Choice, Damage, Findings, Hardware, Lever, Original
from compressnas.levers.effects import Narrow
from compressnas.levers.selection import greedy_order
from compressnas.recovery.probes import Moments, Probe, Watched, relevant_rows, thin
from compressnas.recovery.student import Student

MAX_LEVELS = 24
ROWS_PER_PROBE = 4096


def stepped_sizes(size: int, step: int, smallest: float) -> list[int]:
    """Multiples of the step below `size`, descending, thinned out evenly where there are many."""
    counts = np.arange((size - 1) // step, 0, -1)
    counts = counts[counts * step >= smallest]
    picks = np.unique(np.linspace(0, len(counts) - 1, min(len(counts), MAX_LEVELS)).round().astype(int))
    coarse = step * 2 ** int(np.log2(max(len(counts) / MAX_LEVELS, 1)) + 0.5)
    sizes = counts[picks] * step if coarse == step else counts[counts * step % coarse == 0] * step
    return sizes.tolist()


class Width(Lever):
    """Each group of coupled channels is a choice, whose levels are the numbers of units that stay."""

    name = "width"
    variants = 10
    learns = True

    def __init__(self, original: Original, hardware: Hardware) -> None:
        self.coupling = original.coupling
        nodes = by_name(original.model)
        self.groups: list[Group] = []
        self.choices = []
        for group in self.coupling.groups:
            convolved = any(nodes[name].op_type in CONVOLUTIONS for name in group.producers)
            step = hardware.width_steps.get("convolution" if convolved else "matrix", 1)
            size = len(group.units)
            smallest = max(size / 16, min(size - 1, 2))
            if sizes := stepped_sizes(size, step // gcd(step, group.channels_per_unit), smallest):
                self.groups.append(group)
                readers = frozenset(reader.node for reader in group.readers)
                self.choices.append(Choice(group.producers[0], (size, *sizes), readers, nested_from=0))
        self.forget()

    def effects(self) -> list[Narrow]:
        return [Narrow(index, group.places) for index, group in enumerate(self.groups)]

    def variant(self, number: int, spread: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return spread

    def forget(self) -> None:
        self._moments: dict[tuple[int, Reader], tuple[Moments, Moments]] = defaultdict(lambda: (Moments(), Moments()))
        self._bases: dict[tuple[int, Reader], tuple[Tensor, Tensor, Tensor]] = {}

    def watched(self) -> list[Watched]:
        return [(reader.node, reader.index) for group in self.groups for reader in group.readers]

    def _rows(self, probe: Probe, group: Group, reader: Reader) -> list[Tensor]:
        """The reader's input and gradient as [sample, position, copy, unit]."""
        units = self.coupling.units[reader.value, reader.axis]
        positions = np.flatnonzero(np.isin(units, group.units))
        positions = positions[np.argsort(units[positions], kind="stable")].reshape(len(group.units), -1).T.ravel()
        whole = len(positions) == len(units) and (np.diff(positions) == 1).all()
        rows = probe.rows((reader.node, reader.index), reader.axis)
        picks = torch.as_tensor(positions, device=rows[0].device)
        return [(x if whole else x.index_select(2, picks)).unflatten(2, (-1, len(group.units))) for x in rows]

    def observe(self, probe: Probe) -> None:
        for index, group in enumerate(self.groups):
            for reader in group.readers:
                if (reader.node, reader.index) in probe.tensors:
                    values, gradients = self._rows(probe, group, reader)
                    covariance, metric = self._moments[index, reader]
                    covariance.add(values.flatten(0, 1)[relevant_rows(gradients, ROWS_PER_PROBE)])
                    gradients = gradients.flatten(0, 1)
                    # Weighted by the size of the map, as its errors are.
                    metric.add(thin(gradients, ROWS_PER_PROBE) * (gradients[..., 0].numel() / probe.samples) ** 0.5)

    def conclude(self) -> Findings:
        findings = {}
        for index, group in enumerate(self.groups):
            seen = {r: self._moments.pop((index, r)) for r in group.readers if (index, r) in self._moments}
            order = torch.arange(len(group.units))
            if seen:
                covariances, metrics = (torch.stack([pair[i].covariance() for pair in seen.values()]) for i in (0, 1))
                order = greedy_order(covariances, metrics)
                for (reader, (moments, _)), covariance in zip(seen.items(), covariances, strict=True):
                    # In greedy order, x = L z with z uncorrelated, and dropping a unit loses its z alone.
                    lower = torch.linalg.cholesky(covariance[order][:, order].double())
                    inverse = torch.linalg.solve_triangular(lower, torch.eye(len(lower)).to(lower), upper=False)
                    back = order.argsort()
                    self._bases[index, reader] = moments.mean, inverse.T[back].float(), lower[back].float()
            findings[f"width/{index}"] = order.cpu().numpy()
        return findings

    def price(self, probe: Probe) -> Damage:
        curves = []
        for index, (group, choice) in enumerate(zip(self.groups, self.choices, strict=True)):
            # By the number of rows: readers that cannot tell samples apart add up apart.
            effects: dict[int, Tensor] = {}
            for reader in group.readers:
                if (index, reader) in self._bases:
                    mean, whiten, colour = self._bases[index, reader]
                    values, gradients = self._rows(probe, group, reader)
                    effect = (((values - mean) @ whiten) * (gradients @ colour)).sum((1, 2))
                    effects[len(effect)] = effects.get(len(effect), 0) + effect
            losses = sum((component_losses(effect) for effect in effects.values()), np.zeros(len(group.units)))
            curves.append(tail_damage(losses, choice.levels))
        return curves

    def apply(self, student: Student, amounts: Sequence[int], findings: Findings | None) -> None:
        removed = [
            (group.units if findings is None else group.units[findings[f"width/{index}"]])[amount:]
            for index, (group, amount) in enumerate(zip(self.groups, amounts, strict=True))
        ]
        student.kept = cut(student.model, self.coupling, np.concatenate(removed))


def component_losses(effects: Tensor) -> np.ndarray:
    """From [sample, component] effects, what losing each component costs.

    The products between components are left out: they are mostly noise, and the rest is a change of scale that the
    refit undoes.
    """
    return effects.square().sum(0).cpu().numpy()


def tail_damage(losses: np.ndarray, kept_counts: Sequence[int]) -> np.ndarray:
    return np.append(losses[::-1].cumsum()[::-1], 0)[list(kept_counts)]
