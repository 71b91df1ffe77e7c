"""T(α): the layers that a plan would have, and their time by a table, for many plans at once and without weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from compressnas.compression.plans import Plans
from compressnas.latency.layers import FLOAT, Extent, Layer, deciding_layers
from compressnas.latency.predictor import TERMS, VECTOR, Predictor, is_recurrent, terms
from compressnas.latency.table import Signature
from compressnas.levers.effects import Factor, Fold, Narrow, Replace, Rescale, Retype
from compressnas.strategies.space import Plan
from compressnas.strategies.summed import Reach, Summed

UNCOVERED_MS = 1e6  # Keeps a search away from the layers that the table says nothing about.
NARROW = 0.5  # A layer gets a second fit at this share of its widths, which serves below this share of its work.


@dataclass(frozen=True)
class Slot:
    """A slot holds a layer that some plans have, and says which plans those are."""

    layer: Layer
    owner: str  # The original layer that it is, or is half of.
    sizes: np.ndarray  # [scale, (positions in, positions, inputs, outputs)], at full width. Zero where absent.
    conditions: tuple[tuple[int, bool], ...] = ()  # Choices, and whether each must have left its first level.
    middle_choice: int | None = None  # For half of a factored layer, the choice that sets the width between the two.
    half: int | None = None

    def given(self, choice: int, moved: bool) -> Slot:
        return replace(self, conditions=(*self.conditions, (choice, moved)))


def _sizes(layer: Layer | None) -> list[int]:
    return [0] * 4 if layer is None else [layer.positions_in, layer.positions, layer.inputs.size, layer.outputs.size]


def _whole_slots(plans: Plans) -> dict[str, Slot]:
    rescaled = [listing for effect in plans.effects(Rescale) for listing in effect.listings]
    named = [{layer.node.name: layer for layer in listing} for listing in (plans.loaded.layers, *rescaled)]
    layers: dict[str, Layer] = {}
    for listing in reversed(named):
        layers |= listing
    return {
        name: Slot(layer, name, np.array([_sizes(listing.get(name)) for listing in named], float))
        for name, layer in layers.items()
    }


def _halves(whole: Slot, effect: Factor) -> list[Slot]:
    positions_in, positions, inputs, outputs = whole.sizes.T
    shrinkage = np.sqrt((whole.sizes[:, :2] / whole.sizes[0, :2]).prod(axis=1))
    middle = np.round(effect.first.positions * shrinkage)
    by_level = np.zeros(len(middle))
    layers = replace(effect.first, inputs=whole.layer.inputs), effect.second
    sizes = (positions_in, middle, inputs, by_level), (middle, positions, by_level, outputs)
    conditions = ((effect.choice, True),)
    return [
        Slot(layers[half], whole.owner, np.stack(sizes[half], 1), conditions, effect.choice, half) for half in (0, 1)
    ]


def _folded(first: Slot, last: Slot, effect: Fold) -> Slot:
    sizes = np.where([True, False, True, False], first.sizes, last.sizes)
    return Slot(replace(effect.folded, inputs=first.layer.inputs), last.owner, sizes, ((effect.choice, True),))


def _slots(plans: Plans) -> list[Slot]:
    wholes = _whole_slots(plans)
    halves: list[Slot] = []
    for factor in plans.effects(Factor):
        name = factor.second.node.name
        halves += _halves(wholes[name], factor)
        wholes[name] = wholes[name].given(factor.choice, False)
    slots = [*wholes.values(), *halves]
    folds = plans.effects(Fold)
    folding = {name: fold.choice for fold in folds for name in fold.layers}
    slots = [slot.given(folding[slot.owner], False) if slot.owner in folding else slot for slot in slots]
    slots += [_folded(wholes[fold.layers[0]], wholes[fold.layers[-1]], fold) for fold in folds]
    for effect in plans.effects(Replace):
        for index, slot in enumerate(slots.copy()):
            if slot.layer.node.name == effect.layer:
                slots[index] = slot.given(effect.choice, False)
                twin = replace(slot, layer=replace(slot.layer, fused=list(effect.fused)))
                slots.append(twin.given(effect.choice, True))
    return slots


class PlanLayers:
    """Compiles the levers' effects to arrays, from which it lists the layers of many plans at once."""

    def __init__(self, plans: Plans) -> None:
        self.plans = plans
        self.slots = _slots(plans)
        self.sizes = np.stack([slot.sizes for slot in self.slots], 2).astype(np.float32)
        self.precisions = [FLOAT]
        if plans.switch is not None:
            self.precisions += [plans.switch.precision, f"{FLOAT} in {plans.switch.precision}"]
        self._scale_choices = [effect.choice for effect in plans.effects(Rescale)]
        self._precision_choice = self._precision_choices()
        self._middle_choice = np.array([slot.middle_choice or 0 for slot in self.slots])
        self._first, self._second = (np.array([slot.half == half for slot in self.slots]) for half in (0, 1))
        # A slot is there when every choice that it needs has moved, and none that it cannot bear.
        needs = [(c, i, 1 if moved else -1) for i, slot in enumerate(self.slots) for c, moved in slot.conditions]
        self._conditions = self._matrix(needs) - plans.dropped_by([frozenset([slot.owner]) for slot in self.slots])
        self._needed = np.array([sum(moved for _, moved in slot.conditions) for slot in self.slots])
        self._narrowing = [
            self._shares([getattr(slot.layer, side) for slot in self.slots]) for side in ("inputs", "outputs")
        ]

    def _matrix(self, entries: Sequence[tuple[int, int, float]]) -> csr_array:
        """[choice, slot]"""
        rows, columns, values = np.array(entries).reshape(-1, 3).T
        shape = len(self.plans.choices), len(self.slots)
        return csr_array((values.astype(np.float32), (rows.astype(int), columns.astype(int))), shape=shape)

    def _precision_choices(self) -> np.ndarray:
        """The choice that sets each slot's precision."""
        choices = {effect.layer: effect.choice for effect in self.plans.effects(Retype)}
        deciding = deciding_layers(self.plans.loaded.layers)
        return np.array([choices.get(deciding.get(slot.owner), 0) for slot in self.slots])

    def _shares(self, extents: list[Extent]) -> csr_array:
        """[choice, slot]: the share of an extent that goes with each removed unit."""
        shapes = self.plans.loaded.seen.shapes
        places: dict[str, list[tuple[int, int, float]]] = {}
        for effect in self.plans.effects(Narrow):
            for (value, axis), count in effect.places.items():
                places.setdefault(value, []).append((effect.choice, axis, count / shapes[value][axis]))
        return self._matrix(
            [
                (choice, index, share)
                for index, extent in enumerate(extents)
                for choice, axis, share in places.get(extent.value, ())
                if extent.axis in (None, axis)
            ]
        )

    def reach(self) -> Reach:
        others = np.zeros(self._conditions.shape, bool)
        others[self._scale_choices] = True
        if self.plans.switch is not None:
            others[self.plans.switch.choice] = True
            others[self._precision_choice, np.arange(len(self.slots))] = True
        return Reach(sum(self._narrowing, abs(self._conditions) + csr_array(others)))

    def of(self, plans: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
        """Each plan's scale; then, as [plan, slot], whether it is there, its precision and its four sizes."""
        space = self.plans
        if not space.choices:
            zeros = np.zeros((len(plans), len(self.slots)), int)
            return zeros[:, 0], zeros == 0, zeros, [sizes + zeros for sizes in self.sizes[0]]
        amounts = space.amounts[np.arange(plans.shape[1]), plans].astype(np.float32)
        removed = space.amounts[:, 0].astype(np.float32) - amounts
        scale = plans[:, self._scale_choices].sum(axis=1)
        positions_in, positions, *widths = self.sizes[scale].swapaxes(0, 1)
        inputs, outputs = (
            np.rint(width * (1 - removed @ share)) for width, share in zip(widths, self._narrowing, strict=True)
        )
        present = ((plans > 0).astype(np.float32) @ self._conditions == self._needed) & (positions > 0)
        if self._first.any():
            middle = amounts[:, self._middle_choice]
            inputs, outputs = np.where(self._second, middle, inputs), np.where(self._first, middle, outputs)
        precision = np.zeros(present.shape, int)
        if space.switch is not None:
            precision = plans[:, [space.switch.choice]] * (2 - plans[:, self._precision_choice])
        return scale, present, precision, [positions_in, positions, inputs, outputs]

    def listing(self, plan: Plan) -> list[tuple[Slot, Signature]]:
        _, present, precision, sizes = self.of(plan[None])
        listing = []
        for index in np.flatnonzero(present[0]):
            slot = self.slots[index]
            counts = (max(int(size[0, index]), 1) for size in sizes)
            listing.append((slot, Signature(slot.layer.kind, self.precisions[precision[0, index]], *counts)))
        return listing


def _narrowed(wide: Signature) -> Signature:
    def halved(width: int) -> int:
        return int(width * NARROW / VECTOR) * VECTOR or width

    return wide._replace(inputs=halved(wide.inputs), outputs=halved(wide.outputs))


class PlanLatency(Summed):
    """Predicts the time of plans as the sum of their layers' times in a table."""

    def __init__(self, layers: PlanLayers, predictor: Predictor) -> None:
        super().__init__(self.by_slot, layers.reach())
        self.layers = layers
        kinds = [slot.layer.kind for slot in layers.slots]
        self._steps = np.array([predictor.steps(kind) for kind in kinds], np.float32).T
        self._recurrent = np.array([is_recurrent(kind) for kind in kinds])
        shape = TERMS, 2, len(layers.sizes), len(layers.precisions), len(kinds)
        coefficients = np.zeros(shape, np.float32)
        self._full = np.ones((len(layers.sizes), len(kinds)), np.float32)
        for scale, precision, index in np.ndindex(shape[2:]):
            slot = layers.slots[index]
            middle = 1 if slot.middle_choice is None else layers.plans.choices[slot.middle_choice].levels[1] // 2 + 1
            wide = Signature(kinds[index], layers.precisions[precision], *(int(n) or middle for n in slot.sizes[scale]))
            self._full[scale, index] = wide.inputs * wide.outputs
            fitted = predictor.coefficients(wide)
            narrow = predictor.coefficients(_narrowed(wide)) if fitted is not None else None
            coefficients[:, :, scale, precision, index] = (
                np.eye(TERMS)[:, :1] * UNCOVERED_MS
                if fitted is None
                else np.stack([fitted, fitted if narrow is None else narrow], 1)
            )
        self._coefficients = coefficients.reshape(TERMS, -1)

    def by_slot(self, plans: np.ndarray) -> np.ndarray:
        layers = self.layers
        scale, present, precision, (positions_in, positions, *widths) = layers.of(plans)
        narrow = widths[0] * widths[1] < NARROW * self._full[scale]
        fit = (narrow * len(layers.sizes) + scale[:, None]) * len(layers.precisions) + precision
        at = fit * len(layers.slots) + np.arange(len(layers.slots))
        inputs, outputs = (np.ceil(width / step) * step for width, step in zip(widths, self._steps, strict=True))
        parts = zip(self._coefficients, terms(positions_in, positions, inputs, outputs, self._recurrent), strict=True)
        return sum(coefficient[at] * term for coefficient, term in parts) * present

    def one(self, plan: Plan) -> float:
        return float(self(plan[None])[0])
