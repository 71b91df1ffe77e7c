"""What the metric of every task must be able to do, and those that add up over samples."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from compressnas.errors import InputError
from compressnas.quality.bounds import Errors, drop_bound, single_part
from compressnas.quality.outputs import Outputs

type Example = tuple[Outputs, Any]  # The original's outputs on one sample, and its label.

FEWEST_MISNUMBERED = 10  # Objects, from which another class is no chance.
MISNUMBERED_SHARE, ALWAYS = 0.25, 0.9


class Scored(ABC):
    """The task's metric for a result and for the original, on the same samples."""

    name: str
    outputs: tuple[str, ...]  # That it speaks of.
    result: float
    original: float
    is_the_users = False

    @abstractmethod
    def drop_bound(self, confidence: float, repeats: float = 1) -> float:
        """An upper bound on the points lost. With `repeats`, as if there were that many times the samples."""

    @property
    def drop(self) -> float:
        return self.original - self.result


class Task(ABC):
    """Holds one output, or several that belong together, against the labels."""

    name: str

    @abstractmethod
    def measure(self, outputs: Outputs, label: Any) -> Any:
        """All that the metric needs to know of one sample."""

    @abstractmethod
    def scored(self, ours: Sequence[Any], theirs: Sequence[Any], groups: np.ndarray) -> Scored:
        """From each sample's measures. A sample of group -1 counts in the metric, and is no evidence for its bound."""


class LabelScore(Scored):
    """A metric that adds up over samples."""

    def __init__(self, name: str, outputs: tuple[str, ...], ours: Errors, theirs: Errors, groups: np.ndarray) -> None:
        self.name = name
        self.outputs = outputs
        self.result, self.original = (100 * (1 - float(errors.shares[0])) for errors in (ours, theirs))
        self._grouped = [errors[groups >= 0].by_group(groups[groups >= 0]) for errors in (ours, theirs)]

    def drop_bound(self, confidence: float, repeats: float = 1) -> float:
        return drop_bound(self._grouped[0], self._grouped[1], confidence, repeats)


@dataclass(frozen=True)
class AdditiveTask(Task):
    """A task in which each sample loses a part of what it has at stake."""

    name: str
    outputs: tuple[str, ...]
    against_label: Callable[[Outputs, Any], tuple[float, float]]

    def measure(self, outputs: Outputs, label: Any) -> tuple[float, float]:
        return self.against_label(outputs, label)

    def scored(self, ours: Sequence[Any], theirs: Sequence[Any], groups: np.ndarray) -> Scored:
        result, original = (single_part(*np.array(counts).T) for counts in (ours, theirs))
        return LabelScore(self.name, self.outputs, result, original, groups)


def check_score(task: Task, examples: Sequence[Example], least: float, suspects: str) -> None:
    """Stop where the original scores so little that the labels cannot be meant as they are read."""
    measures = [task.measure(*example) for example in examples]
    score = task.scored(measures, measures, np.arange(len(measures))).original
    if score < least:
        raise InputError(
            f"The original model's {task.name} on the labels is only {max(score, 0):.1f}: "
            f"the preprocessing or {suspects} is probably wrong; correct it, or leave the labels out."
        )


def check_class_order(pairs: Sequence[tuple[int, int]]) -> None:
    """`pairs` has the labelled class of each object that the original locates, and the class that it gives it."""
    mistakes = Counter(pair for pair in pairs if pair[0] != pair[1])
    if not mistakes:
        return
    classes, places = np.unique(pairs, return_inverse=True)
    table = np.zeros((len(classes), len(classes)))
    np.add.at(table, tuple(places.reshape(-1, 2).T), 1)
    gain = table[linear_sum_assignment(table, maximize=True)].sum() - table.trace()
    totals = Counter(labelled for labelled, _ in pairs)
    steady = [pair for pair, count in mistakes.items() if count >= max(FEWEST_MISNUMBERED, ALWAYS * totals[pair[0]])]
    if steady or gain >= max(FEWEST_MISNUMBERED / 2, MISNUMBERED_SHARE * len(pairs)):
        labelled, found = max(steady or mistakes, key=mistakes.__getitem__)
        raise InputError(
            f"The labels are in another class order than the model: what they give as its class {labelled}, it finds "
            f"as class {found}; number them as the model does."
        )
