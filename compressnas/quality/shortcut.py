"""What a model's outputs get from its inputs without passing through any layer, as a denoiser's do."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.storage import to_bytes

SILENCE = 0.01  # What the layers give in place of their outputs. Not zero, which would also silence a gated input.


def _last_layers(output: ir.Value, states: Collection[str]) -> tuple[set[ir.Node], ir.Value | None]:
    """The layers that feed an output directly, and an input that reaches it past them."""
    layers = set()
    copied = None
    pending = [output]
    visited = {output}
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None:
            if value.const_value is None and value.name not in states and value.dtype.is_floating_point():
                copied = value
        elif nodes.weight(node) is not None or nodes.subgraphs(node):
            layers.add(node)
        elif node.op_type not in nodes.SHAPE_READING:
            sources = set(nodes.reads(node)) - visited
            visited |= sources
            pending += sources
    return layers, copied


def shortcut_model(model: ir.Model, states: Collection[str]) -> tuple[bytes, list[str]] | None:
    """The model with its last layers silenced, and the outputs that still depend on an input. None if none does."""
    model, names = nodes.copy(model), []
    silenced: dict[ir.Value, np.dtype] = {}
    for output in model.graph.outputs:
        layers, copied = _last_layers(output, states)
        if layers and copied is not None and not any(map(nodes.subgraphs, layers)):
            names.append(output.name)
            silenced |= {node.outputs[0]: nodes.constant(nodes.weight(node)).dtype for node in layers}
    for value, dtype in silenced.items():
        for user, index in list(value.uses()):
            if user.graph is model.graph:
                zeros = nodes.insert(user, "Mul", [value, np.zeros((), dtype)])
                user.replace_input_with(index, nodes.insert(user, "Add", [zeros, np.array(SILENCE, dtype)]))
    return (to_bytes(model), names) if names else None
