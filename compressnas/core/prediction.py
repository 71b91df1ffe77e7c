"""A whole model's time by a table, in float or in a low precision."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from compressnas.core.model import LoadedModel
from compressnas.errors import InputError
from compressnas.graph.lifted import lifted
from compressnas.graph.runtime import RUNTIME_ERRORS
from compressnas.latency.estimates import estimated_ms
from compressnas.latency.layers import FLOAT, Layer, deciding_layers
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import Signature

MOST_ESTIMATED = 0.1  # Of a model's time.


@dataclass(frozen=True)
class Prediction:
    """A model's time, and by name the part of it that is only estimated, for layers which the table does not cover."""

    ms: float
    estimated_ms: dict[str, float]


def _as_lowered(loaded: LoadedModel) -> list[tuple[Layer, Signature]]:
    """Its layers as a plan of its float model would list them; none if it cannot be read so."""
    if (found := lifted(loaded.original)) is None:
        return []
    model, precision, low = found
    try:
        layers = replace(loaded, original=model).layers
    except RUNTIME_ERRORS:
        return []
    deciding = deciding_layers(layers)
    names = {True: precision, False: f"{FLOAT} in {precision}"}
    lowered = {None, *low}
    return [
        (layer, layer.signature()._replace(precision=names[deciding[layer.node.name] in lowered])) for layer in layers
    ]


def _listings(loaded: LoadedModel) -> Iterator[list[tuple[Layer, Signature]]]:
    """The truest first. A table may have been measured on a lowered model as it is, or only on the canonical graph."""
    deployed = replace(loaded, as_deployed=True)
    if lowered := _as_lowered(deployed):
        yield lowered
    for version in (deployed, loaded):
        yield [(layer, layer.signature()) for layer in version.layers]


def predicted(loaded: LoadedModel, predictor: Predictor, most_estimated: float = 0.0) -> Prediction:
    """Layers that the table does not cover are refused, unless together they take at most that share of the time."""
    incomplete = []
    for listing in _listings(loaded):
        times = [predictor.layer_ms(signature) for _, signature in listing]
        known_ms = sum(filter(None, times))
        if None not in times:
            return Prediction(known_ms, {})
        incomplete.append((known_ms, [pair for pair, ms in zip(listing, times, strict=True) if ms is None]))
    for known_ms, lacking in incomplete if most_estimated else ():
        estimates = {layer.node.name: estimated_ms(predictor.table, signature) for layer, signature in lacking}
        rough_ms = sum(estimates.values())
        if rough_ms < most_estimated * (known_ms + rough_ms):
            return Prediction(known_ms + rough_ms, estimates)
    uncovered = [layer for layer, _ in incomplete[0][1]]
    raise InputError(
        f"The table does not cover {len(uncovered)} of the layers of {loaded.name}, such as "
        f"'{uncovered[0].node.name}' ({uncovered[0].kind}); run `compressnas profile` on this model to extend it."
    )
