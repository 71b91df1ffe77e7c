"""A whole model's time by a table, in float or in a low precision."""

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


def predicted_ms(loaded: LoadedModel, predictor: Predictor) -> float:
    lowered = _as_lowered(loaded)
    times = [(layer, predictor.layer_ms(signature)) for layer, signature in lowered]
    if not times or any(ms is None for _, ms in times):  # The table may have been measured on the model as it is.
        plain = [(layer, predictor.layer_ms(layer.signature())) for layer in loaded.layers]
        times = times if times and any(ms is None for _, ms in plain) else plain
    if uncovered := [layer for layer, ms in times if ms is None]:
        raise InputError(
            f"The table does not cover {len(uncovered)} of the layers of {loaded.name}, such as "
            f"'{uncovered[0].node.name}' ({uncovered[0].kind}); run `compressnas profile` on this model to extend it."
        )
    return sum(ms or 0 for _, ms in times)
