"""What a choice does to a model's layers, as data. From these the layers of any plan follow without building it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compressnas.latency.layers import Layer


@dataclass(frozen=True)
class Narrow:
    """Each unit that the choice removes takes some positions from some axes."""

    choice: int
    places: Mapping[tuple[str, int], int]  # (Value, axis) -> positions for each unit.


@dataclass(frozen=True)
class Drop:
    """Past its first level, the choice removes these nodes."""

    choice: int
    nodes: frozenset[str]


@dataclass(frozen=True)
class Factor:
    """Past its first level, the choice turns a layer into two, and the level is the width between them."""

    choice: int
    first: Layer
    second: Layer  # It keeps the name of the layer that the two replace.


@dataclass(frozen=True)
class Fold:
    """Past its first level, the choice turns some layers in a row into one, and the choices inside them are moot."""

    choice: int
    layers: Sequence[str]
    inner_values: frozenset[str]  # What the layers after the first read.
    folded: Layer  # It keeps the name of the last.

    def covers(self, other: Effect) -> bool:
        if isinstance(other, Narrow):
            return any(value in self.inner_values for value, _ in other.places)
        if isinstance(other, Factor):
            return other.second.node.name in self.layers
        return isinstance(other, Replace | Retype) and other.layer in self.layers[:-1]


@dataclass(frozen=True)
class Replace:
    """Past its first level, the choice gives a layer other cheap operators to follow it."""

    choice: int
    layer: str
    fused: Sequence[str]


@dataclass(frozen=True)
class Rescale:
    """The choice changes the positions of every layer."""

    choice: int
    listings: Sequence[Sequence[Layer]]  # The model's layers at each level after the first.


@dataclass(frozen=True)
class Retype:
    """Past its first level, the choice lowers a layer's precision. With no layer, it is the switch for them all."""

    choice: int
    precision: str
    layer: str | None = None


Effect = Narrow | Drop | Factor | Fold | Replace | Rescale | Retype
