"""Compute once what does not depend on the inputs."""

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.nodes import constant
from compressnas.graph.runtime import evaluate

_NEVER_FOLDED = ("DequantizeLinear", "Dropout", *nodes.RANDOM)


def is_vector(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or sum(size > 1 for size in array.shape) <= 1


def fold_constants(model: ir.Model) -> None:
    def foldable(value: ir.Value) -> bool:
        array = constant(value)
        if array is None:
            return value.producer() in folded
        # Folding through a shared matrix would untie it, unless it is only being taken apart.
        return (
            is_vector(array)
            or all(node.op_type in ("Slice", "Split") for node in value.consumers())
            or (len(value.uses()) == 1)
        )

    folded: dict[ir.Node, None] = {}
    for node in model.graph:
        pure = not node.domain and node.op_type not in _NEVER_FOLDED and not node.op_type.startswith("Seq")
        inner = not any(value.is_graph_output() for value in node.outputs)
        if pure and inner and not nodes.subgraphs(node) and all(map(foldable, nodes.reads(node))):
            folded[node] = None
    frontier = [v for node in folded for v in node.outputs if any(user not in folded for user in v.consumers())]
    if frontier:
        arrays = evaluate(model, list(folded), {}, [value.name for value in frontier])
        for value in frontier:
            if isinstance(arrays[value.name], np.ndarray):
                value.replace_all_uses_with(nodes.add_constant(model.graph, arrays[value.name], value.name))
        nodes.remove_unused(model.graph)
