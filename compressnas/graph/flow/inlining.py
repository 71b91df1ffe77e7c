"""What it takes to put a subgraph's nodes in the place of the If, Loop or Scan that holds them."""

import re
from collections.abc import Iterable, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from compressnas.graph import nodes

_LAYER = re.compile("Conv|Gemm|MatMul|Einsum|Attention|RNN|GRU|LSTM")  # Their int8 forms too.
_KEPT = "kept because"


def has_layers(members: Iterable[ir.Node]) -> bool:
    return any(_LAYER.search(node.op_type) for node in nodes.with_inner(members))


def keep(node: ir.Node, reason: str) -> None:
    node.meta[_KEPT] = reason


def why_kept(node: ir.Node) -> str | None:
    return node.meta.get(_KEPT)


def hoisted(graph: ir.Graph, body: ir.Graph) -> dict[ir.Value, ir.Value]:
    """For each of the body's constants, an equal one in the graph."""
    return {value: nodes.add_constant(graph, nodes.constant(value), name) for name, value in body.initializers.items()}


def splice(before: ir.Node, body: ir.Graph, given: Mapping[ir.Value, ir.Value]) -> list[ir.Value]:
    """Copy a body's nodes in front of a node, and return its outputs. `given` has its inputs and its constants.

    The copies keep their names, so `fix_names` must follow.
    """
    copy = body.clone(allow_outer_scope_values=True)
    named = {inner.name: value for inner, value in given.items()}
    outer = {value: named[value.name] for value in (*copy.inputs, *copy.initializers.values())}
    outputs = [outer.get(value, value) for value in copy.outputs]
    copy.outputs.clear()
    for inner, value in outer.items():
        inner.replace_all_uses_with(value)
    members = list(copy)
    copy.remove(members)
    before.graph.insert_before(before, members)
    for node in members:
        nodes.forget_shapes(node)
    return outputs


def replace_outputs(node: ir.Node, values: Iterable[ir.Value]) -> None:
    for old, new in zip(node.outputs, values, strict=False):
        # An output of the model needs a value of its own, whose name it can take.
        nodes.supersede(old, nodes.insert(node, "Identity", [new]) if old.is_graph_output() else new)


def fix_names(model: ir.Model) -> None:
    NameFixPass()(model)
    model.graph.meta.pop("names", None)
