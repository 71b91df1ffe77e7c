"""A lever that fails is dropped with a reason; a machine or a target that fails ends the run."""

import numpy as np
import pytest
import torch
from planning import STEPS, analysed, prepared
from scripted import Scripted

from compressnas.compression.plan_latency import PlanLatency, PlanLayers
from compressnas.compression.planner import Planner
from compressnas.compression.plans import Plans
from compressnas.compression.profiling import cover
from compressnas.core.goals import Goal
from compressnas.devices.opening import open_device
from compressnas.errors import TargetError
from compressnas.graph import nodes
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import Table, TableFile
from compressnas.levers.base import Hardware
from compressnas.levers.rank import Rank


@pytest.fixture(scope="module")
def pattern():
    return prepared("hardcoded_flatten", [], count=24)[:2]


@pytest.fixture(autouse=True)
def stages(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPRESSNAS_CACHE", str(tmp_path))
    return tmp_path / "stages"


def width_and_rank(loaded):
    return Plans(loaded, ["width", "rank"], Hardware(STEPS))


def raising(error):
    def method(*_):
        raise error

    return method


def break_the_graph(lever, student, amounts, findings):
    layer = lever.layers[0].node.name
    nodes.set_operand(nodes.by_name(student.model)[layer], 1, np.ones((2, 2), np.float32))


@pytest.mark.parametrize(
    ("method", "replacement", "stage"),
    [
        ("__init__", raising(KeyError("odd")), "reading the graph"),
        ("effects", raising(KeyError("odd")), "reading the graph"),
        ("watched", lambda lever: [("no such node", 0), 5], "pricing"),
        ("observe", raising(KeyError("odd")), "pricing"),
        ("conclude", raising(KeyError("odd")), "pricing"),
        ("price", raising(KeyError("odd")), "pricing"),
    ],
)
def test_the_other_levers_are_priced_without_the_one_that_fails(pattern, monkeypatch, method, replacement, stage):
    loaded, teacher = pattern
    monkeypatch.setattr(Rank, method, replacement)
    plans = width_and_rank(loaded)
    damage = analysed(plans, teacher)["damage"]
    assert list(plans.dropped) == ["rank"]
    assert stage in plans.dropped["rank"]
    assert plans.used(plans.everything.last) == ["width"]
    assert (damage[plans.span("width"), 1] > 0).all()


def test_a_lever_whose_model_does_not_run_is_dropped_and_the_analysis_is_not_stored(pattern, monkeypatch, stages):
    loaded, teacher = pattern
    plans = width_and_rank(loaded)
    monkeypatch.setattr(Rank, "apply", break_the_graph)
    analysed(plans, teacher)
    assert list(plans.still_dropped) == ["rank"]
    assert "building" in plans.dropped["rank"]
    assert not list(stages.glob("*"))


def test_a_table_is_filled_without_the_lever_that_the_runtime_refuses(pattern, monkeypatch):
    plans = width_and_rank(pattern[0])
    layers = PlanLayers(plans)
    monkeypatch.setattr(Rank, "apply", break_the_graph)
    with open_device("local") as device:
        file = TableFile.for_device(device)
        cover(layers, device, file, seconds=60, most=2)
    assert list(plans.dropped) == ["rank"]
    assert "profiling" in plans.dropped["rank"]
    assert list(file.table.variants.values()) == [2]


def test_a_plan_that_cannot_be_built_is_selected_again_without_its_lever(pattern, monkeypatch):
    loaded = pattern[0]
    plans = width_and_rank(loaded)
    layers = PlanLayers(plans)
    device = Scripted(lambda jobs: np.array([[len(model) / len(loaded.content) for model, _ in jobs]] * 5))
    table = Table(identity=device.identity)
    for plan in (plans.original, plans.everything.last // 2, plans.everything.last):
        table.add((layer, 1e-4 * layer.inputs * layer.outputs) for _, layer in layers.listing(plan))
    damage = np.indices(plans.amounts.shape)[1] ** 2.0
    damage[plans.span("rank")] /= 1000
    planner = Planner(PlanLatency(layers, Predictor(table)), damage, device, 1.0)
    goal = Goal(speedup=1.5)
    proposal = planner.proposals(goal, 1)[0]
    assert "rank" in plans.used(proposal.plan)
    monkeypatch.setattr(Rank, "apply", raising(KeyError("odd")))
    found = planner.corrected(proposal, goal, attempts=2)
    assert found.fits(goal)
    assert not found.plan[plans.span("rank")].any()
    assert plans.dropped == {"rank": "It failed in building (KeyError: 'odd')."}


@pytest.mark.parametrize("error", [TargetError("gone"), KeyboardInterrupt(), MemoryError(), torch.OutOfMemoryError()])
def test_other_failures_end_the_run_and_store_nothing(pattern, monkeypatch, stages, error):
    loaded, teacher = pattern
    monkeypatch.setattr(teacher, "batch_size", 4)
    monkeypatch.setattr(Rank, "observe", raising(error))
    plans = width_and_rank(loaded)
    with pytest.raises(type(error)):
        analysed(plans, teacher)
    assert not plans.dropped
    assert not list(stages.glob("*"))


def test_an_analysis_that_runs_out_of_memory_goes_on_in_smaller_batches(monkeypatch):
    _, teacher, plans = prepared("grouped", ["resolution"], count=24)
    by_scale = teacher.by_scale

    def cramped(student, original):
        if len(original[teacher.heads[0].value]) > 4:
            raise torch.OutOfMemoryError
        return by_scale(student, original)

    monkeypatch.setattr(teacher, "by_scale", cramped)
    assert analysed(plans, teacher)["damage"].max() < 1e3
    assert teacher.batch_size == 4
    assert not plans.dropped
