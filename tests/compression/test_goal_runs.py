"""Which of a goal's candidates is kept."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from compressnas.compression import run
from compressnas.compression.goal_runs import LatencyGoalRun, _divergence_at_goal, best_candidate
from compressnas.compression.planner import Proposal
from compressnas.core.clock import Clock
from compressnas.core.goals import Goal
from compressnas.latency.timing import Comparison, exactly

GOAL = Goal(speedup=2)


def candidate(fidelity, divergence, fits=True, promising=True):
    return SimpleNamespace(
        quality=SimpleNamespace(fidelity=fidelity, divergence=divergence),
        proposal=SimpleNamespace(fits=lambda goal: fits),
        promising=promising,
        is_recovered=True,
        submission=fidelity,
    )


def proposal_at(speedup, level=0):
    timing = Comparison(exactly(speedup), exactly(1), exactly(speedup))
    return Proposal(np.array([level]), None, timing=timing)


def test_a_trial_that_overshot_the_goal_is_credited_with_the_time_that_it_gets_back():
    snug, overshot, far = (
        SimpleNamespace(proposal=proposal_at(speedup), quality=SimpleNamespace(divergence=divergence))
        for speedup, divergence in ((2.05, 0.37), (2.3, 0.38), (4, 0.6))
    )
    assert sorted([snug, overshot, far], key=partial(_divergence_at_goal, goal=GOAL)) == [overshot, snug, far]


def test_candidates_rank_by_time_then_floor_then_divergence():
    slow, broken = candidate(1, 0, fits=False), candidate(0.8, 0.1, promising=False)
    good, better = candidate(0.95, 0.3), candidate(0.94, 0.2)
    assert best_candidate([slow, broken, good, better], GOAL) is better
    assert best_candidate([slow, broken], GOAL) is broken


@pytest.mark.parametrize(("replacement", "taken"), [(candidate(0.694, 0.6), False), (candidate(0.96, 0.06), True)])
@pytest.mark.parametrize("trimmable", [True, False])
def test_a_narrow_miss_never_swaps_a_distilled_model_for_a_worse_one(monkeypatch, replacement, taken, trimmable):
    stages = SimpleNamespace(clock=Clock(60, False), trimmed=lambda *_: replacement if trimmable else None)
    monkeypatch.setattr(LatencyGoalRun, "best", lambda *_: replacement)
    faster = LatencyGoalRun(stages, GOAL, "greedy").faster(candidate(0.966, 0.05), 5, 1.02)
    assert faster is (replacement if taken else None)


def test_a_plan_that_comes_up_twice_gets_one_trial():
    first, again, other = (proposal_at(2.1, level) for level in (1, 1, 2))
    planner = SimpleNamespace(corrected=lambda proposal, *_, **__: proposal, repriced=lambda *_: again)
    stages = SimpleNamespace(
        clock=Clock(60, False),
        all_levers=SimpleNamespace(planner=planner),
        refitted=lambda _, proposal, __: SimpleNamespace(proposal=proposal, quality=SimpleNamespace(divergence=1)),
    )
    trials = LatencyGoalRun(stages, GOAL, "greedy")._trials([first, other], 1, 60, 1)
    assert [trial.proposal.plan.item() for trial in trials] == [1, 2]


def test_a_quality_goal_tests_the_safest_first_and_stops_at_the_first_failure(monkeypatch):
    candidates, tested = [candidate(fidelity, 0) for fidelity in (0.99, 0.98, 0.5, 0.97)], []
    monkeypatch.setattr(run, "quality_goal_candidates", lambda *_: candidates)
    passed = SimpleNamespace(status="met", timing=SimpleNamespace(speedup=SimpleNamespace(low=2)))
    verified = []
    state = SimpleNamespace(
        _stages=None,
        _clock=Clock(60, False),
        _verifier=SimpleNamespace(clears_floor=lambda fidelity: tested.append(fidelity) or fidelity > 0.9),
        _verify=lambda goal, chosen: verified.append(chosen) or passed,
    )
    run.CompressionRun._fastest(state, Goal(), 60)
    assert tested == [0.99, 0.98, 0.5] and verified == [candidates[1]]
