"""Training through int8's rounding."""

import numpy as np
import pytest
import torch
from planning import prepared

from compressnas.graph import nodes
from compressnas.graph.runtime import open_session
from compressnas.precision.calibration import calibrate
from compressnas.precision.learned_ranges import RoundingNetwork, _Round
from compressnas.precision.lower import lowered
from compressnas.recovery.distil import Distiller
from compressnas.recovery.student import Student
from compressnas.training.augment import Augmenter


def narrowed(teacher, model, factor):
    """A calibration whose ranges are wrong by a factor, so that they, and not the weights' rounding, make the error."""
    calibration = calibrate(teacher.executor(model), (batch.feed for batch in teacher.batches(teacher.samples.fit)))
    for name, (low, high) in calibration.ranges.items():
        if name not in teacher.network.input_names:
            calibration.ranges[name] = factor * low, factor * high
    return calibration


def outputs(content, teacher):
    session = open_session(content)
    return np.concatenate([session.run(None, batch.feed)[0] for batch in teacher.batches(teacher.samples.verify)])


def test_the_gradients_are_those_of_pytorchs_learned_step(random):
    x = torch.tensor(random.normal(0, 9, 500), dtype=torch.float32, requires_grad=True)
    step, weights = torch.tensor([0.1], requires_grad=True), torch.tensor(random.normal(size=500))
    ours = _Round.apply(x, step, -128, 127)
    theirs = torch._fake_quantize_learnable_per_tensor_affine(x, step, torch.zeros(1), -128, 127, 1.0)
    torch.testing.assert_close(ours, theirs)
    away = ((x.abs() - 12.75).abs() > 0.15).float()  # The two differ on the last half step.
    gradients = [torch.autograd.grad((y * weights * away).sum(), [x, step]) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("pattern", ["resnet", "inverted_bottlenecks", "squeeze_excite"])
def test_it_errs_as_the_int8_file_does(pattern, symmetric):
    loaded, teacher, _ = prepared(pattern, [])
    model = nodes.copy(loaded.model)
    calibration = narrowed(teacher, model, 0.3)
    network = RoundingNetwork(model, teacher, set(), calibration, symmetric)
    with torch.no_grad():
        simulated = torch.cat([network.run(b.feed)["out"] for b in teacher.batches(teacher.samples.verify)]).numpy()
    real = outputs(lowered(model, "int8", set(), calibration, saturating=True, symmetric=symmetric), teacher)
    assert np.square(simulated - real).mean() < 0.1 * np.square(outputs(loaded.content, teacher) - real).mean()


def test_training_widens_ranges_that_clip_and_the_file_gains():
    loaded, teacher, _ = prepared("resnet", [])
    student = Student.of(loaded.model)
    start = narrowed(teacher, student.model, 0.4)
    expected = outputs(loaded.content, teacher)
    before = outputs(lowered(student.model, "int8", set(), start, saturating=True), teacher)
    network = RoundingNetwork(student.model, teacher, set(), start, symmetric=False)
    stepper = Distiller(student, teacher, Augmenter(teacher, 0), 0, network).trainer.stepper
    for _ in range(25):
        stepper.step(0.01)
    network.store()
    learned = network.calibration()
    after = outputs(lowered(student.model, "int8", set(), learned, saturating=True), teacher)
    (head,) = teacher.heads
    was, now = (float(head.divergence(torch.tensor(x), torch.tensor(expected))) for x in (before, after))
    assert now < 0.5 * was
    assert sum(high for _, high in learned.ranges.values()) > sum(high for _, high in start.ranges.values())
