"""What every lever must do. A new one adds a pattern that it applies to."""

import numpy as np
import onnx
import pytest
from planning import analysed, prepared

from compressnas.compression.plan_latency import PlanLayers
from compressnas.errors import InputError
from compressnas.graph.runtime import open_session, trace
from compressnas.latency.layers import layers_of
from compressnas.levers.catalogue import LEVERS, parse_levers

CASES = {
    "width": "grouped",
    "rank": "grouped",
    "merge": "inverted_bottlenecks",
    "depth": "resnet",
    "resolution": "grouped",
    "activation": "squeeze_excite",
    "precision": "resnet",
}


@pytest.fixture(scope="module", params=LEVERS)
def case(request):
    _, teacher, plans = prepared(CASES[request.param], [request.param], count=32)
    findings = analysed(plans, teacher)
    assert plans.used(plans.everything.last) == [request.param]
    assert not plans.dropped
    return plans, findings


def test_the_listed_layers_are_those_of_the_built_graph(case, random):
    plans, findings = case
    for plan in (plans.original, plans.everything.last, random.integers(plans.everything.last + 1)):
        model = plans.finished(plans.student(plan, findings))
        built = [layer.signature() for layer in layers_of(model, trace(model, plans.loaded.feed))]
        listed = [signature._replace(precision="float") for _, signature in PlanLayers(plans).listing(plan)]
        if any(lever.coarse for lever in plans.levers):  # What followed a removed branch joins the layer before it.
            built, listed = ([s._replace(kind=s.kind.split(" +")[0]) for s in side] for side in (built, listed))
        assert sorted(listed) == sorted(built)


def test_the_interface_is_kept(case):
    plans, findings = case
    contents = plans.loaded.content, plans.skeleton(plans.everything.last, findings)
    before, after = (onnx.load_from_string(content).graph for content in contents)
    assert (after.input, after.output) == (before.input, before.output)
    expected, found = (open_session(content).run(None, plans.loaded.feed) for content in contents)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]


def test_the_original_is_free_and_the_cheapest_plan_is_not(case):
    plans, findings = case
    damage = findings["damage"]
    assert np.isfinite(damage).all()
    assert not damage[:, 0].any()
    assert damage[np.arange(len(damage)), plans.everything.last].sum() > 1e-7


def test_levers_are_read_in_the_order_that_they_apply():
    assert parse_levers("Precision, width") == ("width", "precision")
    assert parse_levers(None) == parse_levers(["all"]) == tuple(LEVERS)
    with pytest.raises(InputError, match="no lever 'height'"):
        parse_levers("height")
