"""Price whole models by running them on the samples, in the unit that probes price the other levers in."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch

from compressnas.errors import is_out_of_memory
from compressnas.execution.network import to_tensor
from compressnas.graph import nodes
from compressnas.graph.linear import linear
from compressnas.graph.runtime import fragment, open_session
from compressnas.precision.placement import learned_layers
from compressnas.quality.heads import SCALES
from compressnas.quality.kinds.boxes import Boxes
from compressnas.quality.outputs import Outputs
from compressnas.quality.reference import Rollout
from compressnas.samples.dataset import Batch
from compressnas.training.augment import View
from compressnas.training.teacher import Teacher

FEWEST_SAMPLES, MIN_SAMPLES, MAX_SAMPLES = 4, 16, 512
OVERRUN = 1.5
UNUSABLE = 1e9
FITTED_SIZES = 4
LEAST_POWER = 1.0  # Of the shrinkage. A smaller image never finds more.
NOISES = (0.02, 0.06, 0.15)  # Shares of each weight.


def has_seen_enough(samples: int, spent: float) -> bool:
    """`spent` is a share of the time allowed. A slow model may overrun it for the sake of a few more samples."""
    return (samples >= MIN_SAMPLES and spent > 1) or (samples >= FEWEST_SAMPLES and spent > OVERRUN)


def _until(seconds: float, batches: Iterator[Batch]) -> Iterator[Batch]:
    start = time.monotonic()
    count = 0
    for batch in batches:
        yield batch
        count += len(batch.indices)
        if has_seen_enough(count, (time.monotonic() - start) / seconds):
            return


@torch.no_grad()
def _by_heads(models: Sequence[ir.Model], teacher: Teacher, view: View, seconds: float) -> np.ndarray:
    """Class scores count at their best scale."""
    networks = [teacher.executor(model) for model in models]
    total = np.zeros((len(networks), len(teacher.heads), len(SCALES)))
    count = 0
    for batch in _until(seconds, teacher.batches(teacher.samples.fit[:MAX_SAMPLES])):
        inputs = view(teacher.network.start(batch.feed))
        original = teacher.network.advance(dict(inputs))
        for index, network in enumerate(networks):
            try:
                total[index] += teacher.by_scale(network.advance(dict(inputs)), original).numpy() * len(batch.indices)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                total[index] = UNUSABLE  # It does not run at the size of some sample.
        count += len(batch.indices)
    return total.min(axis=2).sum(axis=1) / count


def _with_noise(model: ir.Model, share: float) -> ir.Model:
    noisy = nodes.copy(model)
    random = np.random.default_rng(0)
    for layer in filter(None, map(linear, learned_layers(noisy))):
        layer.write(layer.kernel * random.normal(1, share, layer.kernel.shape), layer.bias)
    return noisy


def _rollout(model: ir.Model, teacher: Teacher) -> Rollout:
    """It gives the outputs, and the values that the heads match."""
    samples = teacher.samples
    names = list(dict.fromkeys([*samples.interface.outputs, *(head.value for head in teacher.heads)]))
    session = open_session(fragment(model, list(model.graph), next(samples.deployed(samples.fit)).feed, names))
    return Rollout(lambda feed: session.run(None, feed), samples.interface, names)


def _divergence(teacher: Teacher, ours: Outputs, theirs: Outputs) -> float:
    names = [head.value for head in teacher.heads]
    tensors = ({name: to_tensor(run[name], teacher.device) for name in names} for run in (ours, theirs))
    return float(teacher.divergence(*tensors))


def _by_detections(models: Sequence[ir.Model], boxes: Boxes, teacher: Teacher, seconds: float) -> np.ndarray:
    """At another resolution an object falls to another cell, so comparing cell by cell would overstate the harm.

    Boxes are matched in any order instead. Noise in the original's weights, which moves nothing to another cell, shows
    what divergence goes with a given loss of boxes.
    """
    noisy = [_with_noise(teacher.model, share) for share in NOISES]
    original, *rollouts = (_rollout(model, teacher) for model in (teacher.model, *noisy, *models))
    tallies = [boxes.tally() for _ in rollouts]
    totals = np.zeros(len(noisy))
    count = 0
    for batch in _until(seconds, teacher.samples.deployed(teacher.samples.fit[:MAX_SAMPLES])):
        expected = original(batch)
        for index, (rollout, tally) in enumerate(zip(rollouts, tallies, strict=True)):
            for pair in zip(rollout(batch), expected, strict=True):
                tally.add(*pair)
                if index < len(noisy):
                    totals[index] += _divergence(teacher, *pair)
        count += len(batch.indices)
    lost = np.array([tally.result(np.ones(count, bool)).divergence for tally in tallies])
    known = np.maximum.accumulate(lost[: len(noisy)] + 1e-3)
    return np.interp(lost[len(noisy) :], known, totals / count / known) * lost[len(noisy) :]


def _along_power_law(sizes: np.ndarray, price: Callable[[Sequence[int]], np.ndarray]) -> np.ndarray:
    """Few images tell neighbouring sizes apart badly. So a few sizes get the time, and a curve through them counts."""
    picks = np.unique(np.linspace(0, len(sizes) - 1, FITTED_SIZES).round().astype(int)).tolist()
    logarithms, places = np.log(price(picks) + 1e-9), -np.log(sizes)
    slope = max(np.polyfit(places[picks], logarithms, 1)[0], LEAST_POWER) if len(picks) > 1 else 0
    return np.exp(logarithms.mean() + slope * (places - places[picks].mean()))


def divergences(
    models: Sequence[ir.Model], sizes: Sequence[int], teacher: Teacher, view: View, seconds: float
) -> np.ndarray:
    """Those of models of falling sizes from the original, as means over the samples that there was time for."""
    boxes = next((kind for kind in teacher.kinds.values() if isinstance(kind, Boxes)), None)
    if boxes is None:
        return _by_heads(models, teacher, view, seconds)
    return _along_power_law(
        np.array(sizes), lambda picks: _by_detections([models[pick] for pick in picks], boxes, teacher, seconds)
    )
