"""The time of a layer that was not measured exactly, from its measured neighbours.

A layer's time is a non-negative mix of its work, its traffic and a fixed cost, with widths rounded up to the
hardware's step. Each layer gets a fit of its own, which favours the entries nearest to it in size.
"""

from collections import defaultdict
from functools import cache

import numpy as np
from scipy.optimize import nnls

from compressnas.graph.nodes import RECURRENT
from compressnas.latency.table import Signature, Table

TERMS = 6
MAX_EXTRAPOLATION = 12  # In work, beyond the measured range of a kind. Further out, a layer is not covered.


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
    ]


def family(kind: str) -> str:
    """Which width step applies."""
    return "convolution" if kind.startswith("Conv") else "matrix"


def is_recurrent(kind: str) -> bool:
    return kind.startswith(RECURRENT)


class Predictor:
    def __init__(self, table: Table) -> None:
        self.table = table
        grouped = defaultdict(list)
        for signature, ms, *_ in table.entries:
            grouped[signature.kind, signature.precision].append((*signature[2:], ms))
        self._rows = {key: np.array(rows, float) for key, rows in grouped.items()}
        self.coefficients = cache(self._fit)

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

    def _fit(self, signature: Signature) -> np.ndarray | None:
        """The coefficients of `terms` around a signature; None where the table does not cover it."""
        rows = self._rows.get((signature.kind, signature.precision))
        if rows is None:
            return None
        sizes, ms, own = rows[:, :4], rows[:, 4], np.array(signature[2:], float)
        work, own_work = sizes[:, 1:].prod(axis=1), own[1:].prod()
        if not work.min() / MAX_EXTRAPOLATION <= own_work <= work.max() * MAX_EXTRAPOLATION:
            return None
        distance = np.square(np.log(sizes[:, 1:] / own[1:])) @ [4.0, 1.0, 1.0]
        weights = 1 / (0.3 + distance - distance.min()) / (ms + 0.1 * np.median(ms) + 1e-3)
        design = self._terms(signature.kind, sizes) * weights[:, None]
        scale = np.linalg.norm(design, axis=0) + 1e-30
        # Where the entries cannot tell the terms apart, the time is taken to follow the work.
        doubt = np.diag([0.02, 0.0, 0.01, 0.01, 0.02, 0.0])
        return nnls(np.vstack([design / scale, doubt]), np.append(ms * weights, np.zeros(TERMS)))[0] / scale

    def layer_ms(self, signature: Signature) -> float | None:
        coefficients = self.coefficients(signature)
        if coefficients is None:
            return None
        return float(self._terms(signature.kind, np.array([signature[2:]], float))[0] @ coefficients)
