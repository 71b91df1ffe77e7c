"""T(α): the layers that a plan would have, and their time by a table, for many plans at once and without weights."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from compressnas.compression.plans import Plans
from compressnas.graph.runtime import trace
from compressnas.latency.layers import FLOAT, Extent, Layer, deciding_layers, layers_of
from compressnas.latency.predictor import TERMS, VECTOR, Predictor, is_recurrent, terms
from compressnas.latency.table import Signature
from compressnas.levers.precision import Precision
from compressnas.levers.rank import Rank, middle_name
from compressnas.levers.resolution import Resolution
from compressnas.levers.width import Width
from compressnas.strategies.space import Plan
from compressnas.strategies.summed import Reach, Summed

UNCOVERED_MS = 1e6  # Keeps a search away from the layers that the table says nothing about.
NARROW = 0.5  # A layer gets a second fit at this share of its widths, which serves below this share of its work.


@dataclass(frozen=True)
class Slot:
    """A layer that some plans have."""

    layer: Layer
    owner: str  # The original layer that it is, or is half of.
    sizes: np.ndarray  # [resolution, (positions in, positions, inputs, outputs)], at full width. Zero where absent.
    rank_choice: int | None = None
    half: int | None = None  # Of a factored layer; None is the whole one.


def _sizes(layer: Layer | None) -> list[int]:
    return [0] * 4 if layer is None else [layer.positions_in, layer.positions, layer.inputs.size, layer.outputs.size]


def _slots(plans: Plans) -> list[Slot]:
    resolution, rank = plans.lever(Resolution), plans.lever(Rank)
    listings = [plans.loaded.layers, *(layers_of(*variant) for variant in (resolution.variants if resolution else ()))]
    named = [{layer.node.name: layer for layer in listing} for listing in listings]
    slots = {
        name: Slot(layer, name, np.array([_sizes(own.get(name)) for own in named], float))
        for name, layer in (named[-1] | named[0]).items()
    }
    if rank is None:
        return list(slots.values())
    plan = plans.original.copy()
    plan[plans.span("rank")] = plans.everything.last[plans.span("rank")]
    model = plans.student(plan, None).model
    factored = {layer.node.name: layer for layer in layers_of(model, trace(model, plans.loaded.feed))}
    halves = []
    for index, choice in zip(plans.span("rank"), rank.choices, strict=True):
        whole = slots[choice.name] = replace(slots[choice.name], rank_choice=index)
        first, second = factored[middle_name(choice.name)], factored[choice.name]
        shrinkage = np.sqrt((whole.sizes[:, :2] / whole.sizes[0, :2]).prod(axis=1))
        middle, (positions_in, positions, inputs, outputs) = np.round(first.positions * shrinkage), whole.sizes.T
        sizes = [(positions_in, middle, inputs, 0 * middle), (middle, positions, 0 * middle, outputs)]
        for half, layer in enumerate((replace(first, inputs=whole.layer.inputs), second)):
            halves.append(Slot(layer, choice.name, np.stack(sizes[half], 1), index, half))
    return [*slots.values(), *halves]


def _precision_choices(plans: Plans, slots: list[Slot]) -> np.ndarray:
    """The choice that sets each slot's precision."""
    switch, *others = plans.span("precision") or [0]
    own: dict[str | None, int] = {plans.choices[index].name: index for index in others}
    deciding = deciding_layers(plans.loaded.layers)
    return np.array([own.get(deciding.get(slot.owner), switch) for slot in slots])


class PlanLayers:
    def __init__(self, plans: Plans) -> None:
        self.plans, self.slots = plans, _slots(plans)
        self.sizes = np.stack([slot.sizes for slot in self.slots], 2).astype(np.float32)
        precision = plans.lever(Precision)
        self.precisions = [FLOAT, *([precision.mode, f"{FLOAT} in {precision.mode}"] if precision else [])]
        self._precision_choice = _precision_choices(plans, self.slots)
        self._rank_choice = np.array([slot.rank_choice or 0 for slot in self.slots])
        self._whole, self._first, self._second = (
            np.array([slot.rank_choice is not None and slot.half == half for slot in self.slots])
            for half in (None, 0, 1)
        )
        self._dropping = plans.dropped_by([frozenset([slot.owner]) for slot in self.slots])
        self._narrowing = [
            self._shares([getattr(slot.layer, side) for slot in self.slots]) for side in ("inputs", "outputs")
        ]

    def _shares(self, extents: list[Extent]) -> csr_array:
        """[choice, slot]: the share of an extent that goes with each removed unit."""
        width, shapes = self.plans.lever(Width), self.plans.loaded.seen.shapes
        places: dict[str, list[tuple[int, int, float]]] = {}
        for choice, group in zip(self.plans.span("width"), width.groups if width else (), strict=True):
            for (value, axis), count in group.places.items():
                places.setdefault(value, []).append((choice, axis, count / shapes[value][axis]))
        found = [
            (choice, index, share)
            for index, extent in enumerate(extents)
            for choice, axis, share in places.get(extent.value, ())
            if extent.axis in (None, axis)
        ]
        rows, columns, shares = np.array(found).reshape(-1, 3).T
        shape = len(self.plans.choices), len(extents)
        return csr_array((shares.astype(np.float32), (rows.astype(int), columns.astype(int))), shape=shape)

    def reach(self) -> Reach:
        plans, slots = self.plans, np.arange(len(self.slots))
        others = np.zeros(self._dropping.shape, bool)
        others[plans.span("resolution") + plans.span("precision")[:1]] = True
        if plans.span("precision"):
            others[self._precision_choice, slots] = True
        factored = self._whole | self._first | self._second
        others[self._rank_choice[factored], slots[factored]] = True
        return Reach(sum(self._narrowing, self._dropping + csr_array(others)))

    def of(self, plans: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
        """Each plan's resolution; then, as [plan, slot], whether it is there, its precision and its four sizes."""
        space = self.plans
        if not space.choices:
            absent = np.zeros((len(plans), len(self.slots)), int)
            return absent[:, 0], absent == 0, absent, [own + absent for own in self.sizes[0]]
        amounts = space.amounts[np.arange(plans.shape[1]), plans].astype(np.float32)
        removed = space.amounts[:, 0].astype(np.float32) - amounts
        resolution = plans[:, space.span("resolution")].sum(axis=1)
        positions_in, positions, *widths = self.sizes[resolution].swapaxes(0, 1)
        inputs, outputs = (
            np.rint(own * (1 - removed @ share)) for own, share in zip(widths, self._narrowing, strict=True)
        )
        present = ((plans > 0).astype(np.float32) @ self._dropping == 0) & (positions > 0)
        if space.span("rank"):
            ranks = amounts[:, self._rank_choice]
            inputs, outputs = np.where(self._second, ranks, inputs), np.where(self._first, ranks, outputs)
            present &= np.where(ranks > 0, ~self._whole, ~(self._first | self._second))
        precision = np.zeros(present.shape, int)
        if switch := space.span("precision")[:1]:
            precision = plans[:, switch] * (2 - plans[:, self._precision_choice])
        return resolution, present, precision, [positions_in, positions, inputs, outputs]

    def listing(self, plan: Plan) -> list[tuple[Slot, Signature]]:
        _, present, precision, sizes = self.of(plan[None])
        return [
            (
                slot,
                Signature(
                    slot.layer.kind, self.precisions[precision[0, i]], *(max(int(own[0, i]), 1) for own in sizes)
                ),
            )
            for i, slot in enumerate(self.slots)
            if present[0, i]
        ]


def _narrowed(wide: Signature) -> Signature:
    def halved(width: int) -> int:
        return int(width * NARROW / VECTOR) * VECTOR or width

    return wide._replace(inputs=halved(wide.inputs), outputs=halved(wide.outputs))


class PlanLatency(Summed):
    def __init__(self, layers: PlanLayers, predictor: Predictor) -> None:
        super().__init__(self.by_slot, layers.reach())
        self.layers = layers
        kinds = [slot.layer.kind for slot in layers.slots]
        self._steps = np.array([predictor.steps(kind) for kind in kinds], np.float32).T
        self._recurrent = np.array([is_recurrent(kind) for kind in kinds])
        shape = TERMS, 2, len(layers.sizes), len(layers.precisions), len(kinds)
        coefficients, full = np.zeros(shape, np.float32), np.ones((len(layers.sizes), len(kinds)), np.float32)
        for resolution, precision, index in np.ndindex(shape[2:]):
            slot = layers.slots[index]
            rank = 0 if slot.half is None else layers.plans.choices[slot.rank_choice or 0].levels[1] // 2 + 1
            wide = Signature(
                kinds[index], layers.precisions[precision], *(int(n) or rank or 1 for n in slot.sizes[resolution])
            )
            full[resolution, index] = wide.inputs * wide.outputs
            fitted = predictor.coefficients(wide)
            narrow = predictor.coefficients(_narrowed(wide)) if fitted is not None else None
            coefficients[:, :, resolution, precision, index] = (
                np.eye(TERMS)[:, :1] * UNCOVERED_MS
                if fitted is None
                else np.stack([fitted, fitted if narrow is None else narrow], 1)
            )
        self._coefficients, self._full = coefficients.reshape(TERMS, -1), full

    def by_slot(self, plans: np.ndarray) -> np.ndarray:
        layers = self.layers
        resolution, present, precision, (positions_in, positions, *widths) = layers.of(plans)
        narrow = widths[0] * widths[1] < NARROW * self._full[resolution]
        at = ((narrow * len(layers.sizes) + resolution[:, None]) * len(layers.precisions) + precision) * len(
            layers.slots
        )
        at += np.arange(len(layers.slots))
        inputs, outputs = (np.ceil(own / step) * step for own, step in zip(widths, self._steps, strict=True))
        parts = zip(self._coefficients, terms(positions_in, positions, inputs, outputs, self._recurrent), strict=True)
        return sum(coefficient[at] * term for coefficient, term in parts) * present

    def one(self, plan: Plan) -> float:
        return float(self(plan[None])[0])
