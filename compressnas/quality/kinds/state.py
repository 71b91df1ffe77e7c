"""A state that the caller feeds back."""

from dataclasses import dataclass
from typing import Self

from compressnas.quality.heads import Head
from compressnas.quality.kinds.base import OutputKind
from compressnas.quality.outputs import Context, Output
from compressnas.quality.variance import plain_head


@dataclass(frozen=True)
class State(OutputKind):
    """A state is the model's own business. It is judged by the other outputs, over a rollout that feeds it back."""

    name = "state"
    outputs: tuple[str, ...]

    @classmethod
    def detect(cls, output: Output, context: Context, stated: bool = False) -> Self | None:
        return cls((output.name,)) if output.name in context.states else None

    def tally(self) -> None:
        return None

    def head(self, matched: Output) -> Head:
        return plain_head(matched, self.name)
