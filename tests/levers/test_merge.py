"""Folding a block's layers into one."""

import numpy as np
import pytest
from graphs import Builder
from planning import analysed, divergence, planned, prepared

from compressnas.compression.plan_latency import PlanLayers
from compressnas.graph.runtime import open_session, trace
from compressnas.graph.storage import to_bytes
from compressnas.latency.layers import layers_of
from compressnas.levers.catalogue import LEVERS
from compressnas.recovery.refit import Refit
from compressnas.training.augment import Augmenter


@pytest.mark.parametrize(("groups", "stride"), [(48, 1), (48, 2), (4, 1)])
def test_a_block_whose_activations_never_bend_folds_exactly(groups, stride):
    b = Builder()
    x = b.Conv(b.input("image", ["batch", 8, 9, 9]), b.weights(48, 8, 1, 1), b.constant(np.full(48, 30, np.float32)))
    lifting = b.constant(np.full(48, 300, np.float32))
    x = b.Conv(b.Relu(x), b.weights(48, 48 // groups, 3, 3), lifting, group=groups, strides=[stride] * 2)
    proto = b.model(out=b.conv(b.Relu(x), 48, 6, k=1, relu=False))
    loaded, teacher, plans = planned(proto, b.samples(32), ["merge"])
    findings = analysed(plans, teacher)
    model = plans.finished(plans.student(plans.everything.last, findings))
    assert [node.op_type for node in model.graph if node.op_type != "Identity"] == ["Conv"]
    (ours,), (theirs,) = (open_session(content).run(None, loaded.feed) for content in (to_bytes(model), loaded.content))
    np.testing.assert_allclose(ours, theirs, atol=0.02 * theirs.std((0, 2, 3)).min())
    assert findings["damage"][0, 1] < 1e-3


def test_blocks_with_two_windows_or_a_gate_are_not_offered():
    assert not prepared("resnet", ["merge"])[2].choices
    assert len(prepared("inverted_bottlenecks", ["merge"])[2].choices) == 3


def test_with_every_other_lever_the_listed_layers_are_the_built_ones_and_can_be_refitted(random):
    loaded, teacher, plans = prepared("inverted_bottlenecks", [name for name in LEVERS if name != "depth"])
    findings, layers = analysed(plans, teacher), PlanLayers(plans)
    for _ in range(12):
        plan = random.integers(plans.everything.last + 1)
        plan[plans.span("precision")] = 0
        student = plans.student(plan, findings)
        model = plans.finished(student)
        built = [layer.signature() for layer in layers_of(model, trace(model, loaded.feed))]
        assert sorted(signature for _, signature in layers.listing(plan)) == sorted(built)
    before = divergence(teacher, student)
    Refit(student, teacher, Augmenter(teacher, 0), 0).run(64)
    assert divergence(teacher, student) < before
    assert not plans.dropped


def test_a_narrower_heir_inherits_slices_of_a_folded_layer():
    _, teacher, plans = prepared("inverted_bottlenecks", ["width", "merge"])
    findings, plan = analysed(plans, teacher), plans.original.copy()
    plan[plans.span("merge")] = 1
    narrower = np.minimum(plan + 1, plans.trimmings(plan).last)
    expected = plans.student(narrower, findings)
    heir = plans.student(narrower, findings).heir_of(plans.student(plan, findings))
    assert divergence(teacher, heir) == pytest.approx(divergence(teacher, expected), rel=0.05)
