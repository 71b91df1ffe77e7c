"""What a space of architectures must say besides its choices: its notation, and the network of a plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from compressnas.errors import InputError
from compressnas.strategies.space import Plan, Space

type Edge = tuple[str, str, str]  # From, to, and the operation between them.


@dataclass(frozen=True)
class Task:
    """A task gives the shape of a network's input and the number of its classes."""

    shape: tuple[int, ...]  # Of one sample.
    classes: int
    vocabulary: int = 0  # Where the samples are tokens, how many there are.


@dataclass(frozen=True)
class Recipe:
    """A recipe says how a candidate is trained on one batch for its RMI score."""

    samples: int = 32
    steps: int = 40
    rate: float = 0.1
    decay: float = 5e-4
    cosine: bool = False
    trees: int = 30
    side: int | None = None  # Larger images are shrunk to this.
    shallow: bool = False  # With fewer cells than the real network has.
    leaders: int = 0  # Scored again at the real depth, which shows what a shallow network cannot: how well it trains.
    per_weight: bool = False  # Any small network memorises so few samples, which hides what more weights are worth.


class Family(Space, ABC):
    """A family is a space whose plans are neural networks."""

    takes = "anything"  # Or "images", or "tokens".
    columns: Sequence[str] = ("arch",)  # Of a benchmark table; joined by spaces, they give the notation.
    quick = published = Recipe()

    @abstractmethod
    def build(self, plan: Plan, task: Task, shallow: bool = False) -> nn.Module:
        """From a batch of samples to class scores. Its direct children's outputs are the features that RMI compares."""

    def describe(self, plan: Plan) -> str:
        return " ".join(self.option(choice, index) or str(index) for choice, index in enumerate(plan.tolist()))

    def parse(self, text: str) -> Plan:
        """The reverse of `describe`. Raises ValueError."""
        names = [[self.option(choice, i) or str(i) for i in range(size)] for choice, size in enumerate(self.sizes)]
        return np.array([known.index(word) for known, word in zip(names, text.split(), strict=True)])

    def features(self, plans: np.ndarray) -> np.ndarray:
        """Non-negative amounts of which the latency is about a weighted sum. Fewer take less timing to fit."""
        return self.coordinates(plans)

    def edges(self, plan: Plan) -> list[Edge]:
        """For the drawing in the report."""
        words = self.describe(plan).split()
        names = ["input", *map(str, range(1, len(words))), "output"]
        return list(zip(names, names[1:], words, strict=False))

    def to_onnx(self, network: nn.Module, name: str) -> bytes | None:
        """For a network that tracing cannot export; `name` is its input's."""
        return None

    def check(self, task: Task) -> None:
        if self.takes == "images" and (len(task.shape) != 3 or task.shape[0] > 16 or task.vocabulary):
            raise InputError(f"This space takes images with their channels first, not samples of {list(task.shape)}.")
        if self.takes == "tokens" and not task.vocabulary:
            raise InputError("This space takes sequences of tokens; give a text file, or integer samples.")


class Choices(Family):
    """This space is made of named options and a function `build(task, **chosen)` that makes the network."""

    def __init__(self, build: Callable[..., nn.Module], **options: Sequence[Any]) -> None:
        if not options or not all(map(len, options.values())):
            raise InputError("A space needs one or more choices, each with one or more options.")
        super().__init__([len(values) for values in options.values()])
        self.function = build
        self._options = options

    def _chosen(self, plan: Plan) -> Mapping[str, Any]:
        return {name: values[index] for (name, values), index in zip(self._options.items(), plan, strict=True)}

    def option(self, choice: int, index: int) -> str:
        name, values = list(self._options.items())[choice]
        return f"{name}={getattr(values[index], '__name__', values[index])}".replace(" ", "")

    def build(self, plan: Plan, task: Task, shallow: bool = False) -> nn.Module:
        return self.function(task, **self._chosen(plan))
