"""Replace each If by the branch that the samples take, so that the levers reach its layers.

Where other inputs could take the other branch, the model gets a guard, which sends those to the original.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, reduce

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.flow import inlining
from compressnas.graph.flow.guard import Guard, set_guard
from compressnas.graph.flow.inlining import has_layers
from compressnas.graph.interface import interface
from compressnas.graph.nodes import attribute, insert, operator
from compressnas.graph.proofs import computing, proven
from compressnas.graph.runtime import Feed, open_session
from compressnas.graph.storage import to_bytes

type Feeds = Callable[[], Iterable[Feed]]


def inline_branches(model: ir.Model, feeds: Feeds, states: Iterable[str]) -> None:
    """In place. `feeds` gives the timed feed and every sample; `states` names the inputs that a rollout changes."""
    inliner = _Inliner(model, feeds, set(states))
    while choice := next((n for n in model.graph if operator(n) == "If" and not inlining.why_kept(n)), None):
        inliner.settle(choice)
    inliner.finish()


def _branch(choice: ir.Node, taken: bool) -> ir.Graph:
    return attribute(choice, "then_branch" if taken else "else_branch")


def _take(model: ir.Model, choice: ir.Node, taken: bool) -> None:
    branch = _branch(choice, taken)
    inlining.replace_outputs(choice, inlining.splice(choice, branch, inlining.hoisted(model.graph, branch)))
    nodes.remove_unused(model.graph)
    inlining.fix_names(model)


def _is_in_the_way(choice: ir.Node) -> bool:
    """Whether it holds layers, or stands between some."""
    after = nodes.descendants(choice.graph, choice.outputs)
    later = [node for node in choice.graph if not after.isdisjoint(node.outputs)]
    return has_layers([choice]) or (has_layers(nodes.ancestors(nodes.reads(choice))) and has_layers(later))


def _in_words(condition: ir.Value, taken: bool) -> str:
    node = condition.producer()
    while operator(node) == "Cast":
        node = node.inputs[0].producer()
    if operator(node) == "Equal":
        source, number = node.inputs
        if source.is_graph_input() and nodes.constant(number) is not None:
            return f"'{source.name}' is {'' if taken else 'not '}{nodes.constant(number).item()}"
    return f"'{condition.name}' is {'true' if taken else 'false'}"


def _name_axes(choice: ir.Node) -> None:
    """Runtimes tell callers the names that both branches give to an output's axes."""
    for output, *ends in zip(choice.outputs, *(branch.outputs for branch in nodes.subgraphs(choice)), strict=True):
        if output.is_graph_output() and ends[0].shape is not None and ends[0].shape == ends[1].shape:
            output.shape = ends[0].shape


class _Inliner:
    """Settles one If after another, and gathers the tests that an input must pass for the result to be right."""

    def __init__(self, model: ir.Model, feeds: Feeds, states: set[str]) -> None:
        self._model = model
        self._feeds = feeds
        self._states = states
        self._pinned: dict[tuple[str, int], int] = {}
        self._tests: list[bytes] = []
        self._words: list[str] = []
        self._choices: list[str] = []
        self._fallback: ir.Model | None = None
        self._other_branch: bool | None = None  # Of the first guarded If, where its own condition is the test.

    def settle(self, choice: ir.Node) -> None:
        model, condition = self._model, choice.inputs[0]
        if (known := proven(model, condition, self._pinned)) is not None:
            _take(model, choice, bool(known))
        elif not _is_in_the_way(choice):
            inlining.keep(choice, "it holds no layers")
        elif not all(isinstance(value.type, ir.TensorType) for value in model.graph.outputs):
            inlining.keep(choice, "the model has an output that is no tensor")
        elif (obstacle := self._obstacle(condition)) is None:
            self._settle_by_condition(choice)
        elif condition in nodes.descendants(model.graph, model.graph.inputs):
            inlining.keep(choice, f"its condition depends on {obstacle}")
        else:
            self._settle_by_sizes(choice)

    def _obstacle(self, condition: ir.Value) -> str | None:
        """What keeps a condition from being tested ahead of the model, on each sample by itself."""
        before = nodes.ancestors([condition])
        read = {condition.name, *(value.name for node in before for value in nodes.reads(node))}
        if has_layers(before):
            return "what the layers compute"
        if nodes.is_random(before):
            return "chance"
        return "a state" if read & self._states else None

    def _settle_by_condition(self, choice: ir.Node) -> None:
        condition = choice.inputs[0]
        session = open_session(self._test(choice, condition), optimise=False, threads=1)
        outcomes = (bool(session.run(None, feed)[0]) for feed in self._feeds())
        taken = next(outcomes)
        if any(outcome != taken for outcome in outcomes):
            inlining.keep(choice, "the samples and the timed input do not all take one branch")
            return
        passing = condition if taken else insert(choice, "Not", [condition])
        self._guard(choice, passing, _in_words(condition, taken))
        self._other_branch = not taken
        _take(self._model, choice, taken)

    @cached_property
    def _steady_sizes(self) -> dict[tuple[str, int], int]:
        """The dynamic axes that have one size in all feeds, the batches first. A state may grow during a rollout."""
        inputs = interface(self._model).inputs
        seen = {
            (spec.name, axis): set[int]()
            for batches in (True, False)
            for spec in inputs
            for axis, size in enumerate(spec.dims)
            if size is None and (axis == spec.batch_axis) == batches and (batches or spec.name not in self._states)
        }
        for feed in self._feeds():
            for (name, axis), sizes in seen.items():
                sizes.add(feed[name].shape[axis])
        return {place: min(sizes) for place, sizes in seen.items() if len(sizes) == 1}

    def _settle_by_sizes(self, choice: ir.Node) -> None:
        """The condition reads the shapes of inner values, so the test is on the fewest input sizes that decide it."""
        model, condition = self._model, choice.inputs[0]
        needed = {place: size for place, size in self._steady_sizes.items() if place not in self._pinned}
        if (known := proven(model, condition, self._pinned | needed)) is None:
            inlining.keep(choice, "its condition depends on sizes that vary")
            return
        for place in list(needed):
            fewer = {other: size for other, size in needed.items() if other != place}
            if proven(model, condition, self._pinned | fewer) is not None:
                needed = fewer
        inputs = {value.name: value for value in model.graph.inputs}
        matches = []
        for (name, axis), size in needed.items():
            actual = insert(choice, "Gather", [insert(choice, "Shape", [inputs[name]]), np.array(axis)])
            matches.append(insert(choice, "Equal", [actual, np.array(size)]))
        words = " and ".join(f"axis {axis} of '{name}' has size {size}" for (name, axis), size in needed.items())
        self._guard(choice, reduce(lambda left, right: insert(choice, "And", [left, right]), matches), words)
        self._pinned |= needed
        _take(model, choice, bool(known))

    def _test(self, choice: ir.Node, passing: ir.Value) -> bytes:
        """A model of the same inputs, whose output is `passing`."""
        if passing.producer() is None:
            passing = insert(choice, "Identity", [passing])
        test = computing(self._model, passing)
        test.graph.outputs[0].dtype = ir.DataType.BOOL
        return to_bytes(test)

    def _guard(self, choice: ir.Node, passing: ir.Value, words: str) -> None:
        self._fallback = self._fallback or nodes.copy(self._model)
        self._tests.append(self._test(choice, passing))
        self._words.append(words)
        self._choices.append(choice.name)

    def finish(self) -> None:
        fallback = self._fallback
        if fallback is None:
            return
        first = nodes.by_name(fallback)[self._choices[0]]
        _name_axes(first)
        if len(self._tests) == 1 and self._other_branch is not None:  # It will never need the branch that was taken.
            _take(fallback, first, self._other_branch)
        nodes.remove_unused(fallback.graph)
        words = " and ".join(self._words)
        set_guard(self._model, Guard(tuple(self._tests), to_bytes(fallback), words, tuple(self._choices)))
