"""The same command after a kill: the same plan, and its distillation from where it stopped."""

import pytest
from planning import at_share, prepared

from compressnas.compression.planner import Planner, Proposal
from compressnas.compression.resuming import SavedPlan
from compressnas.core.goals import Goal
from compressnas.latency.timing import Comparison, Estimate
from compressnas.recovery.distil import Distiller
from compressnas.training.augment import Augmenter
from compressnas.training.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def resnet():
    return prepared("resnet", ["width"])


def taking(plans, ms):
    """A planner by which every plan takes this long."""
    planner = Planner.__new__(Planner)
    planner.plans = plans
    planner.time = lambda plan: Comparison(*(Estimate(x, x, x) for x in (2, ms, 2 / ms)))
    return planner


def test_a_plan_is_kept_for_its_goal_until_it_has_been_distilled(resnet):
    plans, goal = resnet[2], Goal(budget_ms=1)
    proposal = Proposal(at_share(plans, 0.5, "width"), plans.everything)
    saved = SavedPlan(taking(plans, 0.9), goal, "seed 0")
    with pytest.raises(KeyboardInterrupt), saved.kept(proposal):
        raise KeyboardInterrupt
    assert SavedPlan(taking(plans, 0.9), goal, "seed 0").load().plan.tolist() == proposal.plan.tolist()
    assert SavedPlan(taking(plans, 1.1), goal, "seed 0").load() is None
    assert SavedPlan(taking(plans, 0.9), goal, "seed 1").load() is None
    assert SavedPlan(taking(plans, 0.9), Goal(budget_ms=1.5), "seed 0").load() is None
    with saved.kept(proposal):
        pass
    assert saved.load() is None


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
