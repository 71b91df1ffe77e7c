"""The time of a layer that was not measured exactly, from its measured neighbours.

A layer's time is a non-negative mix of its work, its traffic and a fixed cost, with widths rounded up to the
hardware's step. Each layer gets a fit of its own, which favours the entries nearest to it in size.
"""

from collections import defaultdict
from functools import cache

import numpy as np

from compressnas.graph.nodes import RECURRENT
from compressnas.latency.table import Signature, Table

TERMS = 7
WRITTEN = 2  # The term that counts the output's elements.
VECTOR = 16  # The channels beyond a multiple of this take a slower path in many kernels, above all in int8.
NEIGHBOURS = 60
COST_ENTRIES = 8
FEW_ENTRIES = 5
NEAR, MISALIGNED = 1.0, 6.0  # Distances, in squared logarithms of the sizes.
MAX_EXTRAPOLATION = 12  # In work, beyond the measured range of a kind. Further out, a layer is not covered.
_SUBSETS = np.array(list(np.ndindex(*[2] * TERMS)), bool)


def terms(
    positions_in: np.ndarray, positions: np.ndarray, inputs: np.ndarray, outputs: np.ndarray, recurrent: np.ndarray
) -> list[np.ndarray]:
    written = positions * outputs
    return [
        np.ones_like(written),
        written * inputs,
        written,
        positions_in * inputs,
        inputs * outputs,
        written * outputs * recurrent,
        positions * (np.floor(outputs / VECTOR) * VECTOR < outputs),
    ]


def non_negative_fit(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Least squares on every subset of the few terms. Importing SciPy's solver would take half of `predict`'s time."""
    grams = design.T @ design * _SUBSETS[:, :, None] * _SUBSETS[:, None] + np.eye(TERMS) * (~_SUBSETS[:, None] + 1e-12)
    moments = target @ design * _SUBSETS
    fits = np.linalg.solve(grams, moments[..., None])[..., 0]
    return fits[np.where((fits >= 0).all(1), (fits * moments).sum(1), -1).argmax()]


def is_recurrent(kind: str) -> bool:
    return kind.startswith(RECURRENT)


def _parts(kind: str) -> tuple[str, tuple[str, ...]]:
    """The operation, and the operators fused to it, as in ("Conv 1x1/1x1", ("Mul", "Sigmoid"))."""
    operation, *fused = kind.split(" +")
    return operation, tuple(fused)


class Predictor:
    """Gives any layer's time from the entries of one table."""

    def __init__(self, table: Table) -> None:
        self.table = table
        grouped = defaultdict(list)
        for signature, ms, _, count in table.entries:
            grouped[signature.kind, signature.precision].append((*signature[2:], ms, count))
        self._rows = {key: np.array(rows, float) for key, rows in grouped.items()}
        self.coefficients = cache(self._coefficients)
        self._fused_ms = cache(self._fused_cost)

    def steps(self, kind: str) -> tuple[int, int]:
        """What a layer's inputs and outputs are rounded up to."""
        if not kind.startswith("Conv"):
            return 1, 1
        step = self.table.width_steps.get("convolution", 1)
        return 1 if any(word in kind for word in ("depthwise", "grouped", "stem")) else step, step

    def _terms(self, kind: str, sizes: np.ndarray) -> np.ndarray:
        positions_in, positions, *widths = sizes.T
        inputs, outputs = (np.ceil(width / step) * step for width, step in zip(widths, self.steps(kind), strict=True))
        return np.stack(terms(positions_in, positions, inputs, outputs, np.array(is_recurrent(kind))), -1)

    def _alignment(self, kind: str, sizes: np.ndarray) -> np.ndarray:
        """Widths that are off the step can fall to other, far slower kernels."""
        if not kind.startswith("Conv") or "stem" in kind:
            return np.zeros(len(sizes))
        step = self.steps(kind)[1]
        inputs, outputs = sizes[:, 2:].T
        width = outputs if "depthwise" in kind else inputs
        return (width % step > 0) * 1.0 + (width % min(step, 4) > 0)

    def _fit(self, signature: Signature) -> tuple[np.ndarray, float] | None:
        """From the entries of this very kind: the coefficients, and the distance to the nearest entry."""
        kind = signature.kind
        wanted = np.array([signature[2:]], float)
        rows = self._rows.get((kind, signature.precision))
        if rows is None:
            return None
        work = rows[:, 1:4].prod(axis=1)
        if not work.min() / MAX_EXTRAPOLATION <= wanted[0, 1:].prod() <= work.max() * MAX_EXTRAPOLATION:
            return None
        distance = np.square(np.log(rows[:, 1:4] / wanted[:, 1:])) @ [4.0, 1.0, 1.0]
        distance += MISALIGNED * np.abs(self._alignment(kind, rows[:, :4]) - self._alignment(kind, wanted))
        nearest = np.argsort(distance, kind="stable")[:NEIGHBOURS]
        sizes, ms, distance = rows[nearest, :4], rows[nearest, 4], distance[nearest]
        weights = (
            np.minimum(rows[nearest, 5], 4) ** 0.25 / (0.3 + distance - distance[0]) / (ms + 0.1 * np.median(ms) + 1e-3)
        )
        design = self._terms(kind, sizes) * weights[:, None]
        scale = np.linalg.norm(design, axis=0) + 1e-30
        # Where the entries cannot tell the terms apart, the time is taken to follow the work.
        doubt = np.diag([0.02, 0.0, 0.01, 0.01, 0.02, 0.0, 0.02])
        fitted = non_negative_fit(np.vstack([design / scale, doubt]), np.append(ms * weights, np.zeros(TERMS))) / scale
        return fitted, float(distance[0])

    def _fused_cost(self, fused: tuple[str, ...], precision: str) -> float | None:
        """What these operators add for each element, from the layers that were measured with and without them."""
        costs = []
        for (kind, measured_precision), rows in self._rows.items():
            operation, theirs = _parts(kind)
            if (theirs, measured_precision) != (fused, precision):
                continue
            written = self._terms(kind, rows[:, :4])[:, WRITTEN]
            for index in np.argsort(rows[:, 4] / written)[:COST_ENTRIES]:  # Where they are the largest share.
                bare = self._fit(Signature(operation, precision, *rows[index, :4].astype(int).tolist()))
                if bare and bare[1] < NEAR:
                    bare_ms = self._terms(kind, rows[index, None, :4])[0] @ bare[0]
                    costs.append((rows[index, 4] / written[index], (rows[index, 4] - bare_ms) / written[index]))
        if costs:
            return max(float(np.median([cost for _, cost in sorted(costs)[: 2 * COST_ENTRIES]])), 0)
        for index in range(len(fused)) if len(fused) > 1 else ():
            parts = [
                self._fused_ms(part, precision)
                for part in (fused[index : index + 1], fused[:index] + fused[index + 1 :])
            ]
            if None not in parts:
                return sum(filter(None, parts))
        name, _, count = fused[0].partition("*")
        single = self._fused_ms((name,), precision) if count and len(fused) == 1 else None
        return None if single is None else single * int(count)

    def _as_among_floats(self, signature: Signature) -> np.ndarray | None:
        """A few entries of a float layer among low ones hide its fixed cost. They only say what the conversions add."""
        precision, _, among = signature.precision.partition(" in ")
        rows = self._rows.get((signature.kind, signature.precision), np.zeros(0))
        if not among or not 0 < len(rows) < min(FEW_ENTRIES, len(self._rows.get((signature.kind, precision), ()))):
            return None
        nearest = rows[np.square(np.log(rows[:, 1:4] / signature[3:])).sum(1).argmin()]
        plain = self.coefficients(signature._replace(precision=precision))
        bare_ms = self.layer_ms(Signature(signature.kind, precision, *nearest[:4].astype(int).tolist()))
        if plain is None or bare_ms is None:
            return None
        return plain + max(nearest[4] - bare_ms, 0) * np.eye(TERMS)[0]

    def _coefficients(self, signature: Signature) -> np.ndarray | None:
        """The coefficients of `terms` around a signature; None where the table does not cover it."""
        if (borrowed := self._as_among_floats(signature)) is not None:
            return borrowed
        found = self._fit(signature)
        operation, fused = _parts(signature.kind)
        if fused and (found is None or found[1] > NEAR):
            bare = self._fit(signature._replace(kind=operation))
            cost = self._fused_ms(fused, signature.precision) if bare and (not found or bare[1] < found[1]) else None
            if bare and cost is not None:
                return bare[0] + cost * np.eye(TERMS)[WRITTEN]
        return None if found is None else found[0]

    def layer_ms(self, signature: Signature) -> float | None:
        coefficients = self.coefficients(signature)
        if coefficients is None:
            return None
        return float(self._terms(signature.kind, np.array([signature[2:]], float))[0] @ coefficients)
