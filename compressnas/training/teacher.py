"""The original model with its samples: what every kind of recovery learns from."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import prod
from typing import Protocol

import numpy as np
import onnx_ir as ir
import torch

from compressnas.errors import InputError
from compressnas.execution.network import Network, Values, to_tensor
from compressnas.graph.runtime import RUNTIME_ERRORS, Trace
from compressnas.graph.structure import learned_outputs
from compressnas.quality.heads import SCALES, Head
from compressnas.quality.kinds.base import OutputKind
from compressnas.quality.kinds.catalogue import decide_kinds
from compressnas.quality.outputs import Context, Output, final_softmax
from compressnas.quality.variance import plain_head
from compressnas.samples.dataset import Batch, Samples

BATCH_BYTES = 320e6  # Of all of a batch's activations; a backward pass needs about three times as much.
MAX_BATCH = 64
SHAPE_ERRORS: tuple[type[Exception], ...] = (*RUNTIME_ERRORS, IndexError)


class Original(Protocol):
    """What a teacher needs of a loaded model."""

    @property
    def model(self) -> ir.Model: ...

    @property
    def seen(self) -> Trace: ...

    @property
    def samples(self) -> Samples | None: ...

    @property
    def kinds(self) -> Mapping[str, OutputKind]: ...


class Teacher:
    """The original as a differentiable network, with its samples and the heads that students are matched at."""

    def __init__(self, original: Original, device: torch.device) -> None:
        model, seen, samples = original.model, original.seen, original.samples
        assert samples is not None
        self.model = model
        self.seen = seen
        self.samples = samples
        self.device = device
        self.kinds = original.kinds
        values = {value.name: value for node in model.graph for value in node.outputs}
        outputs = [values[name] for name in learned_outputs(model, seen)]
        if not outputs:
            raise InputError("The model computes no real-valued output from its inputs, so there is nothing to shrink.")
        self._matched = list(map(_before_softmax, outputs))
        self._baked = samples.interface.fixed_batch
        self.batches_freely = False
        self.network = self.executor(model)
        singles = list(islice(samples.deployed(samples.fit), 16))
        with torch.no_grad():
            self.network.run(singles[0].feed)
            entering = [name for name in self.network.opaque_inputs() if name in seen.floats]
            self._matched += [values[name] for name in dict.fromkeys(entering) if values[name] not in self._matched]
            self.network = self.executor(model)
            runs = [self._arrays(self.network.run(batch.feed)) for batch in singles]
            matched = [Output(value, [run[at] for run in runs]) for at, value in enumerate(self._matched)]
            self.heads = self._heads(outputs, matched, singles)
            activations = 4 * sum(prod(seen.shapes.get(name, ())) for name in self.network.position)
            self.batch_size = int(np.clip(BATCH_BYTES * (self._baked or 1) // activations, 1, MAX_BATCH))
            self._choose_batching(singles, runs)
            batch = next(self.batches(samples.fit))
            self.seconds_per_sample = min(self._seconds(batch) for _ in range(2)) / len(batch.indices)

    def _heads(self, learned: Sequence[ir.Value], matched: Sequence[Output], singles: Sequence[Batch]) -> list[Head]:
        """A value behind post-processing is no output, so its kind is detected here. `learned` leads `matched`."""
        pairs = list(zip(learned, matched, strict=False))
        inner = {seen.name: seen for value, seen in pairs if value.name not in self.kinds}
        labels = [batch.labels for batch in singles if batch.labels is not None]
        context = Context(inner, singles[0].feed, labels, frozenset(), len(self.samples.fit), len(learned) > 1)
        kinds = decide_kinds(context, {})
        heads = [(self.kinds.get(value.name) or kinds[seen.name]).head(seen) for value, seen in pairs]
        return heads + [plain_head(seen, "regression") for seen in matched[len(learned) :]]

    def _arrays(self, values: Values) -> list[np.ndarray]:
        return [to_tensor(values[value.name]).cpu().numpy() for value in self._matched]

    def _seconds(self, batch: Batch) -> float:
        start = time.perf_counter()
        self._arrays(self.network.run(batch.feed))
        return time.perf_counter() - start

    def _choose_batching(self, singles: Sequence[Batch], runs: Sequence[list[np.ndarray]]) -> None:
        """Use larger batches than the model was exported for only if they give what single runs give."""
        self.batches_freely = True
        network = self.executor(self.model)
        pair = next(self.samples.batches([*singles[0].indices, *singles[0].indices], 2 * len(singles[0].indices)))
        mixed = next(self.samples.batches([*singles[0].indices, *singles[-1].indices], len(pair.indices)))
        try:
            both = mixed if len(mixed.indices) == len(pair.indices) else pair
            together = self._arrays(network.run(both.feed))
            expected = zip(runs[0], runs[-1 if both is mixed else 0], strict=True)
            self.batches_freely = len(both.indices) > 1 and all(
                _stacks(whole, *parts) for whole, parts in zip(together, expected, strict=True)
            )
        except SHAPE_ERRORS:
            self.batches_freely = False
        if self.batches_freely:
            self.network = network
        else:
            self.batch_size = self._baked or 1

    def executor(self, model: ir.Model, extra: Sequence[str] = ()) -> Network:
        """The original or a variant of it, computing the matched values and any extra ones."""
        outputs = [*(value.name for value in self._matched), *extra]
        return Network(model, outputs, self.relaxed_batch, repeatable_noise=True).to(self.device)

    @property
    def relaxed_batch(self) -> int | None:
        """The model's fixed batch size, if it has one and larger batches work all the same."""
        return self._baked if self.batches_freely else None

    def batches(self, indices: Iterable[int], size: int | None = None) -> Iterator[Batch]:
        if self.batches_freely:
            return self.samples.batches(indices, size or self.batch_size)
        return self.samples.deployed(indices)

    @property
    def classifies(self) -> bool:
        return all(head.kind == "classes" for head in self.heads)

    def divergence(self, student: Values, teacher: Values) -> torch.Tensor:
        return torch.stack([head.divergence(student[head.value], teacher[head.value]) for head in self.heads]).sum()

    def by_scale(self, student: Values, teacher: Values, scales: np.ndarray = SCALES) -> torch.Tensor:
        """[head, scale]: the divergence at each multiple of the student's class scores, which changes no answer."""
        curves = [head.by_scale(student[head.value], teacher[head.value], scales) for head in self.heads]
        return torch.stack(curves).cpu()


def _before_softmax(value: ir.Value) -> ir.Value:
    """Probabilities are matched through the scores behind them."""
    softmax = final_softmax(value)
    return value if softmax is None else softmax.inputs[0]


def _stacks(whole: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether `whole` is the two results side by side along some axis."""
    stacked = (np.concatenate([first, second], axis) for axis in range(first.ndim))
    tolerance = 1e-3 * np.abs(first).max(initial=0)
    return any(x.shape == whole.shape and np.allclose(x, whole, rtol=0, atol=tolerance) for x in (first, *stacked))
