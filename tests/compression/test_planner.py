"""Covering a model's plans with a table, and correcting T by measurements."""

from types import SimpleNamespace

import numpy as np
import pytest
from planning import prepared
from scripted import Scripted

from compressnas.compression.plan_latency import PlanLatency, PlanLayers
from compressnas.compression.planner import HIGHEST_LOAD, Planner, Proposal
from compressnas.compression.plans import Plans
from compressnas.compression.profiling import cover
from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer
from compressnas.core.model import load_model
from compressnas.devices.opening import open_device
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import TableFile
from compressnas.levers.base import Hardware


@pytest.fixture(scope="module")
def latency(digits):
    loaded, measurer = load_model(digits / "model.onnx"), Measurer(open_device("local"))
    layers = PlanLayers(Plans(loaded, ["width", "rank", "depth"], Hardware({"convolution": 8})))
    cover(layers, measurer.device, measurer.file, seconds=60)
    # Times in proportion to the work, so that the plans are the same on every machine.
    entries = [entry._replace(ms=1e-3 + 1e-7 * entry.signature.work) for entry in measurer.table.entries]
    table = measurer.table.model_copy(update={"entries": entries, "width_steps": {"convolution": 8}})
    return PlanLatency(layers, Predictor(table)), measurer


def test_a_covered_model_is_not_timed_again(latency, monkeypatch):
    function, measurer = latency
    monkeypatch.setattr(measurer.device, "profile", lambda *jobs: pytest.fail("It was timed again."))
    cover(function.layers, measurer.device, TableFile.for_device(measurer.device), seconds=60)
    plans = function.layers.plans
    assert 0 < function.one(plans.everything.last) < function.one(plans.original)


@pytest.mark.parametrize("overhead", [-0.15, 0.25])
def test_the_correction_loop_reaches_a_budget_that_the_table_misjudges(latency, overhead):
    """This target takes as long as its model's file is large, which the table knows nothing of."""
    function, _ = latency
    plans = function.layers.plans
    device = Scripted(
        lambda jobs: np.array([[len(model) / len(plans.loaded.content) + overhead for model, _ in jobs]] * 5)
    )
    planner, goal = Planner(function, np.indices(plans.amounts.shape)[1] ** 2.0, device, 1 + overhead), Goal(speedup=2)
    found = planner.corrected(planner.proposals(goal, 1)[0], goal, attempts=8)
    assert 0.85 <= goal.load(found.timing) <= HIGHEST_LOAD


def test_a_plan_that_fitted_by_luck_gives_way_before_its_recovery(latency):
    function, _ = latency
    plans, slowdown = function.layers.plans, [1.0]
    whole = len(plans.loaded.content)
    device = Scripted(lambda jobs: np.array([[1, slowdown[0] * len(jobs[1][0]) / whole]] * 5))
    planner, goal = Planner(function, np.indices(plans.amounts.shape)[1] ** 2.0, device, 1), Goal(speedup=2)
    lucky = planner.corrected(planner.proposals(goal, 1)[0], goal, attempts=8)
    assert planner.confirmed(lucky, goal, seconds=5).plan.tolist() == lucky.plan.tolist()
    slowdown[0] = 1.2
    confirmed = planner.confirmed(lucky, goal, seconds=5)
    assert 1.2 * len(plans.skeleton(confirmed.plan)) / whole <= 1 / 2 < 1.2 * len(plans.skeleton(lucky.plan)) / whole


def test_a_trial_that_loses_far_more_than_its_price_moves_the_next_plan_to_other_levers(latency):
    function, _ = latency
    plans = function.layers.plans
    damage = np.indices(plans.amounts.shape)[1] ** 2.0
    damage[plans.span("depth")] /= 100  # So that it is the best lever.
    planner, goal = Planner(function, damage, None, 1), Goal(speedup=1.3)
    first = min((proposal.plan for proposal in planner.proposals(goal, 2)), key=planner.estimate)
    assert "depth" in plans.used(first)
    assert planner.repriced(goal, [(first, planner.estimate(first))]) is None
    by_depth = np.where(np.isin(np.arange(len(first)), plans.span("depth")), first, 0)
    assert "depth" not in plans.used(planner.repriced(goal, [(by_depth, 1e40)]).plan)


@pytest.mark.parametrize(("scale", "samples", "lever"), [(0.01, 8, "width"), (1, 8, "resolution"), (1, 1000, "width")])
def test_with_few_samples_a_large_loss_goes_to_the_lever_that_was_priced_by_running(scale, samples, lever):
    _, _, plans = prepared("resnet", ["width", "resolution"], samples)
    function = SimpleNamespace(layers=SimpleNamespace(plans=plans), one=lambda plan: 1.0)
    choices = {name: plans.span(name)[0] for name in ("width", "resolution")}
    damage = np.zeros(plans.amounts.shape)
    damage[choices["width"], 1:], damage[choices["resolution"], 1:] = 0.6 * scale, 0.7 * scale
    planner = Planner(function, damage, None, 1)
    by_lever = [Proposal(np.eye(len(damage), dtype=int)[choice], plans.everything) for choice in choices.values()]
    assert plans.used(min(by_lever, key=planner._damage_of).plan) == [lever]
