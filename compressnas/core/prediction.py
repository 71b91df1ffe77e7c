"""A whole model's time by a table, in float or in a low precision."""

from collections.abc import Iterator
from dataclasses import replace

from compressnas.core.model import LoadedModel
from compressnas.errors import InputError
from compressnas.graph.lifted import lifted
from compressnas.graph.runtime import RUNTIME_ERRORS
from compressnas.latency.layers import FLOAT, Layer, deciding_layers
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import Signature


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


def predicted_ms(loaded: LoadedModel, predictor: Predictor) -> float:
    uncovered: list[Layer] = []
    for listing in _listings(loaded):
        times = [(layer, predictor.layer_ms(signature)) for layer, signature in listing]
        if not (lacking := [layer for layer, ms in times if ms is None]):
            return sum(ms or 0 for _, ms in times)
        uncovered = uncovered or lacking
    raise InputError(
        f"The table does not cover {len(uncovered)} of the layers of {loaded.name}, such as "
        f"'{uncovered[0].node.name}' ({uncovered[0].kind}); run `compressnas profile` on this model to extend it."
    )
