"""The widths of any network that a function builds."""

from collections.abc import Callable, Sequence
from inspect import signature
from itertools import pairwise
from math import prod

import numpy as np
from torch import Tensor, nn

from compressnas.errors import InputError
from compressnas.spaces.family import Family, Recipe, Task
from compressnas.strategies.space import Plan

MAX_LEVELS = 4096
MAX_LAYERS = 200
BLOCK = 8


class Widths(Family):
    """This space chooses widths between the least and the most for `build(widths)` or `build(widths, task)`."""

    ordered = True
    quick = published = Recipe(steps=60, rate=0.05, cosine=True)

    def __init__(
        self,
        build: Callable[..., nn.Module],
        least: Sequence[int],
        most: Sequence[int],
        steps: int | Sequence[int] | None = None,
    ) -> None:
        sized = np.ravel(least if steps is None else steps)
        if len(least) != len(most) or len(sized) not in (1, len(least)) or not 0 < len(least) <= MAX_LAYERS:
            raise InputError(f"The least widths, the greatest and the steps must be as many, and at most {MAX_LAYERS}.")
        self._least = np.array(least)
        self._steps = np.resize(sized, len(least))
        if min(*least, *sized) < 1 or (np.array(most) < self._least).any():
            raise InputError("Widths and steps must be 1 or more, and no least width above its greatest.")
        super().__init__(((most - self._least) // self._steps + 1).tolist())
        if max(self.sizes) > MAX_LEVELS:
            raise InputError(f"A layer has over {MAX_LEVELS} widths to choose among; give it larger steps.")
        self.function = build

    def widths(self, plans: np.ndarray) -> np.ndarray:
        return self._least + (self.everything.last - plans) * self._steps

    def describe(self, plan: Plan) -> str:
        return str(self.widths(plan).tolist())

    def parse(self, text: str) -> Plan:
        widths = np.array(text.strip("[] ").replace(",", " ").split(), int).reshape(len(self.sizes))
        plan = self.everything.last - (widths - self._least) // self._steps
        if (self.widths(plan) != widths).any() or (plan < 0).any() or (plan >= self.sizes).any():
            raise ValueError("it is outside the space")
        return plan

    def features(self, plans: np.ndarray) -> np.ndarray:
        """Kernels work on whole blocks of channels, and a partly filled one can even cost more than a full one."""
        widths = self.widths(plans).astype(float)
        padded = np.ceil(widths / BLOCK) * BLOCK
        uneven = (self._least % BLOCK > 0) | (self._steps % BLOCK > 0)
        stairs = [widths[:, uneven], (padded > widths)[:, uneven]]
        return np.hstack([padded, padded**2, padded[:, 1:] * padded[:, :-1], *stairs])

    def edges(self, plan: Plan) -> list[tuple[str, str, str]]:
        names = ["input", *(f"layer {i}: {width}" for i, width in enumerate(self.widths(plan).tolist(), 1)), "output"]
        return [(source, end, "") for source, end in pairwise(names)]

    def build(self, plan: Plan, task: Task, shallow: bool = False) -> nn.Module:
        widths = self.widths(plan).tolist()
        required = [p for p in signature(self.function).parameters.values() if p.default is p.empty]
        return self.function(widths, task) if len(required) > 1 else self.function(widths)


def _dense(widths: Sequence[int], classes: int) -> list[nn.Module]:
    return [*(nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in pairwise(widths)), nn.Linear(widths[-1], classes)]


def mlp(widths: Sequence[int], task: Task) -> nn.Module:
    return nn.Sequential(nn.Flatten(), *_dense([prod(task.shape), *widths], task.classes))


def lenet(widths: Sequence[int], task: Task) -> nn.Module:
    """Two convolutions, and a dense layer for each further width."""
    channels, *sides = task.shape
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(channels, widths[0], 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Conv2d(widths[0], widths[1], 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *_dense([widths[1] * prod((side // 2 - 4) // 2 for side in sides), *widths[2:]], task.classes),
    )


class _Lstm(nn.LSTM):
    """This LSTM returns only its sequence, so that it can stand in an `nn.Sequential`."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0]


def lstm(widths: Sequence[int], task: Task) -> nn.Module:
    """Scores for each step, from tokens through an embedding of 64, or from vectors."""
    first = [nn.Embedding(task.vocabulary, 64)] if task.vocabulary else []
    layers = (_Lstm(*pair, batch_first=True) for pair in pairwise([64 if first else task.shape[-1], *widths]))
    return nn.Sequential(*first, *layers, nn.Linear(widths[-1], task.classes))


NETWORKS = {"lenet": lenet, "mlp": mlp, "lstm": lstm}
