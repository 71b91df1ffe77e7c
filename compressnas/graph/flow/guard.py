"""A graph that stands for the original on some inputs only, and the file that serves all inputs."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import onnx
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.runtime import Feed, open_session
from compressnas.graph.storage import from_bytes, from_proto, to_bytes

SHRUNK = "shrunk/"  # In front of the names of the guarded graph, in the file.
_GUARD = "guard"
_session = lru_cache(16)(partial(open_session, optimise=False, threads=1))


@dataclass(frozen=True)
class Guard:
    """A guard says on which inputs a graph is right, and holds the model that serves the others."""

    tests: tuple[bytes, ...]  # Models with one boolean output. Each may fail to run unless those before it pass.
    fallback: bytes
    words: str  # The tests, as a clause for the user.
    choices: tuple[str, ...]  # The names of the Ifs that made it necessary.

    def admits(self, feed: Feed) -> bool:
        return all(_session(test).run(None, feed)[0].item() for test in self.tests)


def guard_of(model: ir.Model) -> Guard | None:
    return model.graph.meta.get(_GUARD)


def set_guard(model: ir.Model, guard: Guard | None) -> None:
    """Copies of the model carry it, whatever the levers do to them."""
    model.graph.meta[_GUARD] = guard


def guarded(content: bytes, guard: Guard | None) -> bytes:
    """The file with its graph as one branch of an If, and the guard's fallback as the other."""
    if guard is None:
        return content
    model = from_bytes(content)
    inner = model.graph
    inputs = [_like(value) for value in inner.inputs]
    outputs = [_like(value) for value in inner.outputs]
    opsets = dict(inner.opset_imports)

    def part(source: bytes, prefix: str) -> ir.Graph:
        proto = onnx.load_from_string(source)
        if next(entry.version for entry in proto.opset_import if not entry.domain) != opsets[""]:
            proto = onnx.version_converter.convert_version(proto, opsets[""])
        graph = from_proto(proto).graph
        opsets.update(graph.opset_imports | opsets)
        return _enclosed(graph, inputs, prefix)

    first, *later = (part(test, f"test{index}/") for index, test in enumerate(guard.tests))
    passed = first.outputs.pop()
    members = list(first)
    first.remove(members)
    constants = [first.initializers.pop(name) for name in list(first.initializers)]
    for index, test in enumerate(later, start=1):
        members.append(_and_then(passed, test, f"passed{index}/"))
        passed = members[-1].outputs[0]
    fallback = part(guard.fallback, "original/")
    for ours, theirs in zip(inner.outputs, fallback.outputs, strict=True):
        ours.shape = theirs.shape
    branches = {"then_branch": _enclosed(inner, inputs, SHRUNK), "else_branch": fallback}
    members.append(ir.node("If", [passed], branches, outputs=outputs, name="guard"))
    model.graph = ir.Graph(
        inputs,
        outputs,
        nodes=members,
        initializers=constants,
        opset_imports=opsets,
        name=inner.name,
        doc_string=inner.doc_string,
        metadata_props=inner.metadata_props,
    )
    return to_bytes(model)


def _like(value: ir.Value) -> ir.Value:
    return ir.Value(
        name=value.name,
        type=value.type,
        shape=value.shape,
        doc_string=value.doc_string,
        metadata_props=value.metadata_props,
    )


def _enclosed(graph: ir.Graph, inputs: list[ir.Value], prefix: str) -> ir.Graph:
    """A model's graph as a subgraph that reads `inputs`, with names that no other part of the file has."""
    for index, value in enumerate(graph.outputs):
        if value.producer() is None:  # A subgraph must compute what it returns.
            copy = _like(value)
            copy.name = nodes.fresh_name(graph, value.name)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=copy.name))
            graph.outputs[index] = copy
    for ours, theirs in zip(graph.inputs, inputs, strict=True):
        ours.replace_all_uses_with(theirs)
    graph.inputs.clear()
    for body in (graph, *graph.subgraphs()):
        constants = [body.initializers.pop(name) for name in list(body.initializers)]
        for named in {*body.inputs, *constants, *body, *(value for node in body for value in node.outputs)}:
            named.name = named.name and prefix + named.name
        for value in constants:
            body.register_initializer(value)
    return graph


def _and_then(passed: ir.Value, test: ir.Graph, prefix: str) -> ir.Node:
    """An If that runs a test only where those before it have passed."""

    def truth(name: str) -> ir.Value:
        return ir.val(prefix + name, ir.DataType.BOOL, [])

    def constant(array: np.ndarray, output: ir.Value) -> ir.Node:
        return ir.node("Constant", [], {"value": ir.tensor(array)}, outputs=[output])

    no_axes = constant(np.zeros(0, np.int64), ir.val(prefix + "shape"))
    scalar = ir.node("Reshape", [test.outputs[0], *no_axes.outputs], outputs=[truth("outcome")])
    test.extend([no_axes, scalar])
    test.outputs[0] = scalar.outputs[0]
    false = constant(np.array(False), truth("false"))
    failed = ir.Graph([], false.outputs, nodes=[false], name=prefix + "failed")
    branches = {"then_branch": test, "else_branch": failed}
    return ir.node("If", [passed], branches, outputs=[truth("so_far")], name=prefix + "If")
