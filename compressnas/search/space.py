"""What a strategy sees of a search space."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Plan = np.ndarray  # One level for each choice; level 0 is the original, and later levels are cheaper.
Measure = Callable[[np.ndarray], np.ndarray]  # Plans as [plan, choice] -> one number each.


@dataclass(frozen=True)
class Region:
    """The plans to search: each choice runs from `first` to `last`, and is pinned where they are equal."""

    first: Plan
    last: Plan

    def pin(self, choices: list[int], level: int) -> "Region":
        first, last = self.first.copy(), self.last.copy()
        first[choices] = last[choices] = level
        return Region(first, last)

    def moves(self) -> tuple[np.ndarray, np.ndarray]:
        """Every (choice, level) of the choices that are free."""
        counts = np.where(self.last > self.first, self.last - self.first + 1, 0)
        choices = np.repeat(np.arange(len(counts)), counts)
        return choices, self.first[choices] + np.arange(len(choices)) - np.repeat(np.cumsum(counts) - counts, counts)
