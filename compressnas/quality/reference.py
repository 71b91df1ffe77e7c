"""Run models over samples as they are deployed, and remember what the original gave."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import onnx_ir as ir

from compressnas.errors import InputError
from compressnas.graph.interface import Interface
from compressnas.graph.nodes import RANDOM, attribute, constant, operand
from compressnas.graph.runtime import Feed, Runner, open_session
from compressnas.quality.kinds.base import OutputKind
from compressnas.quality.kinds.catalogue import decide_kinds
from compressnas.quality.outputs import Context, Output, Outputs, as_array, copied_name
from compressnas.quality.shortcut import shortcut_model
from compressnas.samples.dataset import Batch, Samples

CACHED_BYTES = 200e6
MAX_ROLLOUT = 4096
EXAMPLES = 32
FEWEST_EXAMPLES = 8
EXAMPLE_BYTES = 100e6


class Rollout:
    """Runs one model on batches in turn, feeding its own states back, and divides its outputs among the samples."""

    def __init__(self, runner: Runner, interface: Interface, names: Sequence[str] | None = None) -> None:
        self._runner = runner
        self._interface = interface
        self._names = names or interface.outputs
        self.carried: Feed = {}

    def __call__(self, batch: Batch) -> list[Outputs]:
        outputs = dict(zip(self._names, map(as_array, self._runner(batch.feed | self.carried)), strict=True))
        self.carried = {state: outputs[name] for state, name in self._interface.states.items()}
        size = self._interface.fixed_batch or 1
        # An output that cannot be divided stands for each sample of its batch.
        return [
            {name: array[at : at + 1] if len(array) == size > 1 else array for name, array in outputs.items()}
            for at in range(len(batch.indices))
        ]


def _is_random(node: ir.Node) -> bool:
    training = node.op_type == "Dropout" and np.any(constant(operand(node, 2))) and attribute(node, "seed") is None
    return node.op_type in RANDOM or bool(training)


class Reference:
    """The original model, run on this machine, as what others are compared with."""

    def __init__(self, model: ir.Model, runner: Runner, interface: Interface, samples: Samples | None) -> None:
        """`model` is its canonical graph."""
        self.samples = samples
        self.interface = samples.interface if samples else interface
        self.is_random = any(map(_is_random, model.graph.all_nodes()))
        self._model = model
        self._runner = runner
        shortcut = shortcut_model(model, self.interface.states)
        self._shortcut = shortcut and open_session(shortcut[0])
        self._copied = shortcut[1] if shortcut else []
        self._cache: dict[tuple[int, ...], list[Outputs]] = {}
        self._cached_bytes = 0

    def rollout(self) -> Rollout:
        def run(feed: Feed) -> list[np.ndarray]:
            return [*self._runner(feed), *(self._shortcut.run(self._copied, feed) if self._shortcut else ())]

        return Rollout(run, self.interface, [*self.interface.outputs, *map(copied_name, self._copied)])

    def over(self, indices: Iterable[int]) -> Iterator[tuple[Batch, list[Outputs]]]:
        assert self.samples is not None
        rollout = self.rollout()
        for batch in self.samples.deployed(indices):
            key = tuple(batch.indices)
            if (outputs := self._cache.get(key)) is None:
                outputs = rollout(batch)
                self._cached_bytes += sum(array.nbytes for array in outputs[0].values()) * len(outputs)
                if self._cached_bytes < CACHED_BYTES and not self.interface.states:  # A state has a history.
                    self._cache[key] = outputs
            yield batch, outputs

    def supply_states(self) -> None:
        """Give samples that came without states the ones that the original reaches on them, taken in order."""
        samples = self.samples
        if samples is None or not samples.lacks_states or samples.states:
            return
        axes = {spec.name: spec.batch_axis for spec in self.interface.inputs if spec.name in self.interface.states}
        samples.fit = samples.fit[:MAX_ROLLOUT]
        rollout, found = Rollout(self._runner, self.interface), {}
        for batch in samples.deployed([*samples.fit, *samples.choose]):
            feed = batch.feed | rollout.carried
            for at, index in enumerate(batch.indices):
                found[index] = {
                    name: feed[name] if axis is None else feed[name].take([at], axis) for name, axis in axes.items()
                }
            rollout(batch)
        samples.states = found

    def _examples(self, feed: Feed) -> tuple[list[Outputs], list[np.ndarray]]:
        """Some samples' outputs and labels. Without samples, the one feed has to do."""
        if self.samples is None:
            return self.rollout()(Batch(feed, None, [0])), []
        examples: list[Outputs] = []
        labels: list[np.ndarray] = []
        for batch, outputs in islice(self.over(self.samples.fit), EXAMPLES):
            examples += outputs
            if batch.labels is not None:
                labels += list(batch.labels[: len(outputs), None])
            size = len(examples) * sum(array.nbytes for array in outputs[0].values())
            if len(examples) >= FEWEST_EXAMPLES and size > EXAMPLE_BYTES:
                break
        return examples, labels

    def kinds(self, feed: Feed, stated: Mapping[str, str]) -> dict[str, OutputKind]:
        """What each output means."""
        examples, labels = self._examples(feed)
        outputs = {}
        for value in self._model.graph.outputs:
            copied = [run[copied_name(value.name)] for run in examples] if value.name in self._copied else None
            output = outputs[value.name] = Output(value, [run[value.name] for run in examples], copied)
            if self.samples and output.is_real and any(np.isnan(example).any() for example in output.examples):
                raise InputError(
                    f"The original gives NaN in '{value.name}' on these samples; check their preprocessing."
                )
        states = frozenset(self.interface.states.values())
        fitted = len(self.samples.fit) if self.samples else 0
        return decide_kinds(Context(outputs, feed, labels, states, fitted, len(outputs) > len(states) + 1), stated)
