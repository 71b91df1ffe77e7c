"""Every lever on every pattern of graph."""

import numpy as np
import onnx
import pytest
from graphs import PATTERNS
from planning import analysed, at_share, divergence, prepared

from compressnas.compression.plan_latency import PlanLayers
from compressnas.core.model import load_model
from compressnas.graph.linear import linear
from compressnas.graph.nodes import constant, set_constant
from compressnas.graph.runtime import open_session
from compressnas.graph.storage import to_bytes
from compressnas.levers.catalogue import LEVERS
from compressnas.precision.calibration import calibrate
from compressnas.precision.lower import lowered
from compressnas.recovery.distil import Distiller
from compressnas.recovery.refit import Refit
from compressnas.recovery.student import Student
from compressnas.strategies.summed import Summed
from compressnas.training.augment import Augmenter


@pytest.fixture(scope="module", params=PATTERNS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def case(name):
    loaded, teacher, plans = prepared(name, LEVERS)
    findings = analysed(plans, teacher, 0.3)
    assert not plans.dropped
    return loaded, teacher, plans, findings


def test_trimming_a_student_gives_the_narrower_plans_student(case):
    loaded, teacher, plans, findings = case
    plan = at_share(plans, 0.2, "width", "rank")
    plan[plans.span("depth")[:1] + plans.span("resolution")] = 1
    narrower = (plan + plans.trimmings(plan).last + 1) // 2
    trimmed = plans.student(narrower, findings)
    for layer in filter(None, map(linear, trimmed.model.graph)):
        set_constant(layer.node.inputs[1], 0 * constant(layer.node.inputs[1]))
    elder = plans.student(plan, findings)
    Refit(elder, teacher, Augmenter(teacher, 0), 0)  # It adds the biases that are absent.
    trimmed = trimmed.heir_of(elder)
    ours, theirs = (
        open_session(to_bytes(plans.finished(student))).run(None, loaded.feed)
        for student in (trimmed, plans.student(narrower, findings))
    )
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-2, atol=1e-3)
    Refit(trimmed, teacher, Augmenter(teacher, 0), 0).run(16)


def test_moves_made_together_give_what_each_gives_alone(case, random):
    plans = case[2]
    layers, region = PlanLayers(plans), plans.everything

    def parts(many):
        _, present, precision, sizes = layers.of(many)
        return present * (1 + precision) * np.prod(sizes, axis=0, dtype=float)

    for measure in (Summed(parts, layers.reach()), Summed(lambda many: (1 + many) * plans.matters(many), plans.reach)):
        for plan in random.integers(region.last + 1, size=(4, len(region.last))):
            np.testing.assert_allclose(measure.after(plan, *region.moves()), measure(region.neighbours(plan)))


def test_all_levers_at_once_keep_the_interface_and_recovery_gains(name, case):
    loaded, teacher, plans, findings = case
    plan = at_share(plans, 0.3, "width", "rank", "activation", "precision")
    plan[plans.span("depth")[:1]] = 1
    # The samples are noise, whose details no recovery can bring back to a dense output.
    plan[plans.span("resolution")] = all(x.ndim < 3 for x in loaded.run(loaded.feed))
    student, augmenter = plans.student(plan, findings), Augmenter(teacher, 0)
    cut = divergence(teacher, student)
    Refit(student, teacher, augmenter, 0).run(60)
    Distiller(student, teacher, augmenter, 0).run(0.5)
    # The refit follows the original on the smaller image, and on noise that can be further off than the cut is.
    assert divergence(teacher, student) < max(cut, 1.1 * divergence(teacher, Student.of(student.guide)))

    model = plans.finished(student)
    ranges = calibrate(teacher.executor(model), [batch.feed for batch in teacher.batches(teacher.samples.fit)])
    content = lowered(model, plans.precision(plan), plans.float_nodes(plan), ranges, saturating=True)
    before, after = (onnx.load_from_string(file) for file in (loaded.content, content))
    onnx.checker.check_model(after)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    if name != "detector":
        exact, rounded = (open_session(file).run(None, loaded.feed)[0] for file in (to_bytes(model), content))
        assert np.linalg.norm(rounded - exact) <= 0.25 * np.linalg.norm(exact)


def test_a_plans_layers_are_those_of_the_model_built_from_it(case, random):
    loaded, _, plans, _ = case
    plan = random.integers(plans.everything.last + 1)
    plan[plans.span("resolution") + plans.span("precision")] = 0
    built = load_model(onnx.load_from_string(plans.skeleton(plan)), shapes=loaded.shapes)

    def products(signatures):
        return sorted((s.kind.split(" +")[0], *s[2:]) for s in signatures if s.inputs > 4 and s.positions > 1)

    listed = [signature for _, signature in PlanLayers(plans).listing(plan)]
    assert products(listed) == products(layer.signature() for layer in built.layers)
