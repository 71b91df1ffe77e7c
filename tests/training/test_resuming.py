"""A later run of the same command: the same plan, and its distillation from where it stopped."""

import numpy as np
import pytest
from planning import at_share, prepared

import compressnas
from compressnas.compression.planner import Planner, Proposal
from compressnas.compression.resuming import SavedRecovery
from compressnas.core.goals import Goal
from compressnas.graph.storage import to_bytes
from compressnas.latency.timing import Comparison, Estimate
from compressnas.recovery.distil import Distiller
from compressnas.training.augment import Augmenter
from compressnas.training.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def resnet():
    return prepared("resnet", ["width"])


def taking(plans, ms, damage=0.0):
    """A planner by which every plan takes this long."""
    planner = Planner.__new__(Planner)
    planner.plans, planner._damage = plans, np.array(damage)
    planner.time = lambda plan: Comparison(*(Estimate(x, x, x) for x in (2, ms, 2 / ms)))
    return planner


@pytest.mark.parametrize(("finished", "limits"), [(False, [30, 60, 400]), (True, [400])])
def test_a_recovery_goes_on_if_it_was_cut_short_or_has_more_time(resnet, finished, limits):
    plans, goal = resnet[2], Goal(budget_ms=1)
    proposal = Proposal(at_share(plans, 0.5, "width"), plans.everything)
    model = plans.student(proposal.plan, None).model
    SavedRecovery(60, "seed 0").save(taking(plans, 0.9), proposal, model, finished)
    later = {limit: SavedRecovery(limit, "seed 0") for limit in (30, 60, 400, 3600)}
    assert [limit for limit, saved in later.items() if saved.earlier(taking(plans, 0.9), goal)] == limits
    assert (later[400].analysis_limit, later[3600].analysis_limit) == (60, 3600)
    found, start = later[400].earlier(taking(plans, 0.9), goal)
    assert found.plan.tolist() == proposal.plan.tolist() and to_bytes(start) == to_bytes(model)
    assert later[400].earlier(taking(plans, 1.1), goal) is None
    assert later[400].earlier(taking(plans, 0.9, damage=1.0), goal) is None
    assert SavedRecovery(400, "seed 1").earlier(taking(plans, 0.9), goal) is None


def test_a_longer_limit_starts_from_the_last_result(digits, monkeypatch, tmp_path):
    monkeypatch.setenv("COMPRESSNAS_CACHE", str(tmp_path))
    monkeypatch.setattr(Goal, "load", lambda goal, timing: 0.96)  # Whatever the machine's noise.
    options = {"speedup": 2, "levers": "width", "min_fidelity": 0}
    first, second = (
        compressnas.compress(digits / "model.onnx", digits / "samples.npz", time_limit=limit, **options).report
        for limit in (8, 10)
    )
    assert "Refitting" in first["seconds"] and "Refitting" not in second["seconds"]
    assert second["changes"] == first["changes"]
    assert second["candidates"][-1]["divergence"] <= 1.1 * first["candidates"][-1]["divergence"]


def test_a_distillation_goes_on_only_for_its_plan_and_its_split(resnet, monkeypatch, tmp_path):
    _, teacher, plans = resnet
    monkeypatch.setenv("COMPRESSNAS_CACHE", str(tmp_path))
    monkeypatch.setattr(Checkpoint, "due", True)

    def interrupt(share):
        raise KeyboardInterrupt

    def steps_after_one_more(share):
        distiller = Distiller(plans.student(at_share(plans, share, "width"), None), teacher, Augmenter(teacher, 0), 0)
        with pytest.raises(KeyboardInterrupt):
            distiller.run(1000, interrupt)
        return distiller._checkpoint().load()["history"]["steps"]

    assert [steps_after_one_more(share) for share in (0.5, 0.5, 0.9)] == [1, 2, 1]
    monkeypatch.setattr(teacher.samples, "fit", teacher.samples.fit[1:])
    assert steps_after_one_more(0.5) == 1
