"""What a strategy sees of a search space."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Plan = np.ndarray  # One option for each choice. Where they are ordered, 0 is the largest and later ones are cheaper.
type Measure = Callable[[np.ndarray], np.ndarray]  # Plans as [plan, choice] -> one number each.


class Space:
    """A space is a list of choices, each with a number of options."""

    sizes: Sequence[int]  # How many options each choice has.
    ordered = False
    # For a controller's attention: the choices at which a layer starts, and those that link an earlier one to it.
    anchors: Sequence[int] = ()
    links: Mapping[int, int] = {}

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        return random.integers(self.sizes, size=(count, len(self.sizes)))

    def valid(self, plans: np.ndarray) -> np.ndarray:
        return np.ones(len(plans), bool)

    def key(self, plan: Plan) -> Hashable:
        """Equal for plans that make the same network, so that it is scored once."""
        return tuple(plan.tolist())

    def equivalents(self, plan: Plan) -> np.ndarray:
        """The ways to write this plan, for edit distances."""
        return plan[None]

    def option(self, choice: int, index: int) -> str | None:
        """The name of an operation, where the choice is of one."""
        return None

    def coordinates(self, plans: np.ndarray) -> np.ndarray:
        """Plans as a model of their scores sees them."""
        if self.ordered:
            return 1 - plans / np.maximum(np.array(self.sizes) - 1, 1)
        return np.concatenate([np.eye(size)[picks] for size, picks in zip(self.sizes, plans.T, strict=True)], axis=1)

    def mode(self, plans: np.ndarray) -> Plan:
        """Each choice's most frequent option. The plans come best first, which settles ties."""
        ballots = 1 + 1e-6 * np.linspace(1, 0, len(plans))
        return np.array([np.bincount(picks, ballots).argmax() for picks in plans.T])

    def mutate(self, plans: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Each plan with one choice changed."""
        sizes = np.array(self.sizes)
        changed = plans.copy()
        rows = np.arange(len(plans))
        choices = random.choice(np.flatnonzero((sizes > 1) | (sizes.max() == 1)), len(plans))
        size = sizes[choices]
        level = plans[rows, choices]
        moved = (level + random.integers(1, np.maximum(size, 2))) % size
        if self.ordered:
            step = random.geometric(np.minimum(6 / size, 1)) * random.choice([-1, 1], len(plans))
            moved = np.where((level + step >= 0) & (level + step < size), level + step, moved)
        changed[rows, choices] = moved
        return changed

    @property
    def everything(self) -> Region:
        return Region(np.zeros(len(self.sizes), int), np.array(self.sizes, int) - 1)


@dataclass(frozen=True)
class Region:
    """A region is the plans in which each choice runs from `first` to `last`. Equal ends pin the choice."""

    first: Plan
    last: Plan

    def pin(self, choices: list[int], level: int) -> Region:
        first = self.first.copy()
        last = self.last.copy()
        first[choices] = last[choices] = level
        return Region(first, last)

    def moves(self) -> tuple[np.ndarray, np.ndarray]:
        """Every (choice, level) of the choices that are free."""
        counts = np.where(self.last > self.first, self.last - self.first + 1, 0)
        choices = np.repeat(np.arange(len(counts)), counts)
        return choices, self.first[choices] + np.arange(len(choices)) - np.repeat(np.cumsum(counts) - counts, counts)

    def neighbours(self, plan: Plan) -> np.ndarray:
        """The plans that the moves lead to."""
        choices, levels = self.moves()
        plans = np.tile(plan, (len(choices), 1))
        plans[np.arange(len(choices)), choices] = levels
        return plans
