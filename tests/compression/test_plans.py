"""Every lever on every pattern of graph."""

import numpy as np
import onnx
import pytest
from graphs import PATTERNS
from planning import at_share, divergence, prepared

from compressnas.compression.damage import analyse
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
from compressnas.strategies.summed import Summed
from compressnas.training.augment import Augmenter


@pytest.mark.parametrize("name", PATTERNS)
def test_trimming_a_student_gives_the_narrower_plans_student(name):
    loaded, teacher, plans = prepared(name, LEVERS, 32)
    findings = analyse(plans, teacher, 0.1, 0, lambda share: None)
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
        open_session(to_bytes(plans.finished(own))).run(None, loaded.feed)
        for own in (trimmed, plans.student(narrower, findings))
    )
    for own, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-2, atol=1e-3)
    Refit(trimmed, teacher, Augmenter(teacher, 0), 0).run(16)


@pytest.mark.parametrize("name", PATTERNS)
def test_moves_made_together_give_what_each_gives_alone(name, random):
    plans = prepared(name, LEVERS, 8)[2]
    layers, region = PlanLayers(plans), plans.everything

    def parts(own):
        _, present, precision, sizes = layers.of(own)
        return present * (1 + precision) * np.prod(sizes, axis=0, dtype=float)

    for measure in (Summed(parts, layers.reach()), Summed(lambda own: (1 + own) * plans.matters(own), plans.reach)):
        for plan in random.integers(region.last + 1, size=(4, len(region.last))):
            np.testing.assert_allclose(measure.after(plan, *region.moves()), measure(region.neighbours(plan)))


@pytest.mark.parametrize("name", PATTERNS)
def test_all_levers_at_once_keep_the_interface_and_recovery_gains(name):
    loaded, teacher, plans = prepared(name, LEVERS)
    findings = analyse(plans, teacher, 0.5, 0, lambda share: None)
    plan = at_share(plans, 0.3, "width", "rank", "precision")
    plan[plans.span("depth")[:1] + plans.span("resolution")] = 1
    student, augmenter = plans.student(plan, findings), Augmenter(teacher, 0)
    cut = divergence(teacher, student)
    Refit(student, teacher, augmenter, 0).run(60)
    Distiller(student, teacher, augmenter, 0).run(0.5)
    assert divergence(teacher, student) < cut

    model = plans.finished(student)
    ranges = calibrate(teacher.executor(model), [batch.feed for batch in teacher.batches(teacher.samples.fit)])
    content = lowered(model, plans.precision(plan), plans.float_nodes(plan), ranges, saturating=True)
    before, after = (onnx.load_from_string(own) for own in (loaded.content, content))
    onnx.checker.check_model(after)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    if name != "detector":
        exact, rounded = (open_session(own).run(None, loaded.feed)[0] for own in (to_bytes(model), content))
        assert np.linalg.norm(rounded - exact) <= 0.25 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_plans_layers_are_those_of_the_model_built_from_it(name, random):
    loaded, _, plans = prepared(name, ["width", "rank", "depth"], count=12)
    plan = random.integers(plans.everything.last + 1)
    built = load_model(onnx.load_from_string(plans.skeleton(plan)), shapes=loaded.shapes)

    def products(signatures):
        return sorted((s.kind.split(" +")[0], *s[2:]) for s in signatures if s.inputs > 4 and s.positions > 1)

    planned = [signature for _, signature in PlanLayers(plans).listing(plan)]
    assert products(planned) == products(layer.signature() for layer in built.layers)
