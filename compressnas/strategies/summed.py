"""A measure that is a sum of parts, each of which depends on few choices."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from compressnas.strategies.space import Plan

PLANS_AT_ONCE = 256


class Reach:
    """A reach says which parts each choice can change, as [choice, part]. Choices of one colour share none."""

    def __init__(self, touches: csr_array) -> None:
        self.touches = (touches != 0).astype(np.float32).tocsr()
        self.colours = np.zeros(touches.shape[0], int)
        taken = np.zeros((1, touches.shape[1]), bool)
        for choice, parts in enumerate(np.split(self.touches.indices, self.touches.indptr[1:-1])[: len(self.colours)]):
            self.colours[choice] = colour = taken[:, parts].any(axis=1).argmin()  # The last colour is always unused.
            if colour == len(taken) - 1:
                taken = np.vstack([taken, taken[-1:]])
            taken[colour, parts] = True


class Summed:
    """A summed measure adds up parts, so that many single moves can be measured in one evaluation."""

    def __init__(self, parts: Callable[[np.ndarray], np.ndarray], reach: Reach) -> None:
        """`parts` takes [plan, choice] to [plan, part]."""
        self._parts = parts
        self._reach = reach

    def __call__(self, plans: np.ndarray) -> np.ndarray:
        blocks = (plans[start : start + PLANS_AT_ONCE] for start in range(0, len(plans), PLANS_AT_ONCE))
        return np.concatenate([np.zeros(0), *(self._parts(block).sum(axis=1, dtype=float) for block in blocks)])

    def after(self, plan: Plan, choices: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """The measure after each one move. Moves of one colour are made together, and told apart by their parts."""
        _, rows = np.unique(self._reach.colours[choices] * (levels.max(initial=0) + 1) + levels, return_inverse=True)
        plans = np.tile(plan, (int(rows.max(initial=-1)) + 2, 1))
        plans[rows, choices] = levels
        parts = self._parts(plans)  # The last is the plan itself.
        return parts[-1].sum(dtype=float) + (self._reach.touches @ (parts - parts[-1]).T)[choices, rows]
