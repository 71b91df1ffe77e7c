"""Which candidates are made for a goal, and how its time is shared among them."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

from compressnas.compression.candidates import Candidate
from compressnas.compression.plan_search import searched
from compressnas.compression.planner import Proposal
from compressnas.compression.resuming import SavedRecovery
from compressnas.compression.stages import Stages
from compressnas.core.goals import Goal

TRIALS, SEARCH, CONFIRMING = 0.2, 0.3, 0.03  # Shares of the time that one goal has.
MOST_CONFIRMING_SECONDS = 5
MAX_TRIALS = 4
LEVEL = 1.05
LOSS_POWER = 2  # The divergence grows at least with this power of the speed-up.
LEAST_CREDITED_LOAD = 0.85  # A plan that is further under its budget may have no levels in between.
GOOD_FIDELITY = 0.93  # At which a lower precision alone is the answer.
FLAWLESS = 0.995  # At which no other candidate could do better, even if the samples cannot show it.
BISECTIONS = 5
# A replacement may lose this many times as much as the model that was a little too slow, and this much more.
TOLERATED_LOSS, TOLERATED_NOISE = 1.5, 0.02


def best_candidate(candidates: Iterable[Candidate], goal: Goal) -> Candidate | None:
    """For a latency goal: in time, then within the floor, then nearest the original. Else the fastest within it."""

    def rank(candidate: Candidate) -> tuple[float, ...]:
        if goal.limits_latency:
            return not candidate.proposal.fits(goal), not candidate.promising, candidate.quality.divergence
        return not candidate.promising, candidate.planner.predicted_ms(candidate.proposal.plan)

    return min(candidates, key=rank, default=None)


def _is_about_as_good(replacement: Candidate, candidate: Candidate) -> bool:
    ours, theirs = replacement.quality, candidate.quality
    if ours.divergence <= TOLERATED_LOSS * theirs.divergence:
        return True
    return 1 - ours.fidelity <= TOLERATED_LOSS * (1 - theirs.fidelity) + TOLERATED_NOISE


def _divergence_at_goal(trial: Candidate, goal: Goal) -> float:
    """A trial that is faster than asked gets that time back before its recovery, and then loses less."""
    assert trial.proposal.timing is not None
    return trial.quality.divergence * max(goal.load(trial.proposal.timing), LEAST_CREDITED_LOAD) ** LOSS_POWER


def _are_level(trials: Sequence[Candidate], goal: Goal) -> bool:
    """Then the choice of plan matters less than the training that more trials would displace."""
    divergences = [_divergence_at_goal(trial, goal) for trial in trials]
    return max(divergences) < LEVEL * min(divergences)


def _trials_of(proposal: Proposal, trials: Sequence[Candidate]) -> list[Candidate]:
    return [trial for trial in trials if trial.proposal.plan.tobytes() == proposal.plan.tobytes()]


class LatencyGoalRun:
    """Builds candidates for one latency goal and returns the best that meets the floor."""

    def __init__(self, stages: Stages, goal: Goal, strategy: str, saved: SavedRecovery | None = None) -> None:
        self._stages = stages
        self._goal = goal
        self._strategy = strategy
        self._saved = saved

    def _by_precision_alone(self, margin: float) -> Candidate | None:
        stages, goal = self._stages, self._goal
        if not stages.precision_may_do(goal):
            return None
        planner = stages.precision_alone.planner
        proposal = (planner.proposals(goal, 1) or [planner.cheapest])[0]
        proposal = planner.corrected(proposal, goal, attempts=3, margin=margin)
        if proposal.timing is None or goal.load(proposal.timing) * margin > 1:
            return None
        return stages.refitted(stages.precision_alone, proposal, 0)

    def _trials(self, proposals: list[Proposal], each: float, end: float, margin: float) -> list[Candidate]:
        """Each trial corrects the prices, which select the next plan. If they find none, it is the next proposal."""
        stages, trials = self._stages, list[Candidate]()
        planner, waiting = stages.all_levers.planner, iter(proposals if len(proposals) > 1 else ())
        proposal = next(waiting, None)
        for _ in range(MAX_TRIALS):
            if proposal is None:
                break
            with stages.clock.stage("Timing on the target"):
                proposal = planner.corrected(proposal, self._goal, attempts=2, margin=margin)
            is_new = proposal.fits(self._goal) and not _trials_of(proposal, trials)
            if is_new:
                trials.append(stages.refitted(stages.all_levers, proposal, 0.6 * each))
            if len(trials) >= 2 and (stages.clock.elapsed >= end or _are_level(trials, self._goal)):
                break
            with stages.clock.stage("Selecting"):
                found = [(trial.proposal.plan, trial.quality.divergence) for trial in trials]
                proposal = (is_new and planner.repriced(self._goal, found)) or next(waiting, None)
        return trials

    def best(self, deadline: float, margin: float = 1.0) -> Candidate:
        """The best model found within the goal, or the fastest one if there is none."""
        stages, goal, clock, builder = self._stages, self._goal, self._stages.clock, self._stages.builder
        simple = self._by_precision_alone(margin)
        shortest = 5 + 2 * builder.finishing_seconds + 250 * builder.teacher.seconds_per_sample
        if simple is not None:
            settles = deadline - clock.elapsed < 4 * shortest or simple.quality.fidelity >= GOOD_FIDELITY
            if simple.quality.fidelity >= FLAWLESS or (
                settles and (simple.promising or stages.levers == ("precision",))
            ):
                return simple
        planner, start = stages.all_levers.planner, clock.elapsed
        finalists = [] if simple is None else [simple]
        saved = self._saved if margin == 1 else None  # A quick second try is no result to go on from.
        if saved and (earlier := saved.earlier(planner, goal)):
            clock.say("Going on from an earlier run")
            return self._best_of(stages.distilled(earlier[0], deadline, saved, earlier[1]), finalists)
        each = max(TRIALS * (deadline - start) / MAX_TRIALS, shortest)
        # Any change makes some boxes come and go, which on few images drowns the differences between plans.
        detects = planner.plans.loaded.detects
        trying = self._strategy == "greedy" and not stages.measurer.capabilities.slow_builds and not detects
        with clock.stage("Selecting"):
            count = max(int(TRIALS * (deadline - start) / each + 0.5), 1) if trying else 1
            proposals = planner.proposals(goal, count) or [planner.cheapest]
        trials = self._trials(proposals, each, start + TRIALS * (deadline - start), margin)
        chosen = min(trials, key=partial(_divergence_at_goal, goal=goal)).proposal if trials else proposals[0]
        with clock.stage("Timing on the target"):
            chosen = planner.corrected(chosen, goal, attempts=5, margin=margin)
        if not chosen.fits(goal):
            return simple or stages.refitted(stages.all_levers, chosen, each)
        if self._strategy != "greedy":
            with clock.stage(f"Searching by {self._strategy}") as advance:
                seconds, findings = SEARCH * (deadline - clock.elapsed), stages.all_levers.findings
                found = searched(self._strategy, planner, findings, chosen, builder, seconds, advance)
                found = planner.corrected(found, goal, attempts=5, margin=margin)
                chosen = found if found.fits(goal) else chosen
        with clock.stage("Timing on the target"):
            seconds = min(CONFIRMING * (deadline - start), MOST_CONFIRMING_SECONDS)
            chosen = planner.confirmed(chosen, goal, seconds, margin)
        finalists += _trials_of(chosen, trials)
        return self._best_of(stages.distilled(chosen, deadline, saved), finalists)

    def _best_of(self, distilled: Candidate, others: list[Candidate]) -> Candidate:
        return best_candidate([distilled, *others], self._goal) or distilled

    def faster(self, candidate: Candidate, seconds: float, margin: float) -> Candidate | None:
        """After a file proved slower than its plan by this margin. A recovered model never gives way to a worse one."""
        stages = self._stages
        if not candidate.is_recovered:
            return self.best(stages.clock.elapsed + max(seconds, stages.clock.left - seconds), margin)
        replacement = stages.trimmed(candidate, self._goal, margin, seconds)
        replacement = replacement or self.best(stages.clock.elapsed + seconds, margin)
        return replacement if _is_about_as_good(replacement, candidate) else None


def quality_goal_candidates(stages: Stages, deadline: float) -> list[Candidate]:
    """The models that promise to keep within the floor, the slowest and so the safest first."""
    planner = stages.all_levers.planner
    each = 0.4 * (deadline - stages.clock.elapsed) / BISECTIONS
    low, high = 1.0, stages.original_ms / planner.predicted_ms(planner.cheapest.plan)
    promising: list[Candidate] = []
    nearest_failure = None
    speedup = min(1 / stages.precision[1] if stages.precision[0] else 1.5, math.sqrt(high))
    for _ in range(BISECTIONS):
        proposal = (planner.proposals(Goal(speedup=speedup), 1) or [planner.cheapest])[-1]
        candidate = stages.refitted(stages.all_levers, proposal, 0.6 * each)
        if candidate.promising:
            low = speedup
            promising.append(candidate)
        else:
            high, nearest_failure = speedup, candidate
        speedup = min(math.sqrt(low * high), 1.5 * low)
        if not promising and candidate.quality.fidelity >= FLAWLESS:
            return []  # The samples are too few, and a slower model would not change that.
        if stages.clock.elapsed + stages.builder.finishing_seconds > deadline:
            return promising
    # Full recovery may bring the nearest failure within the floor.
    recovered = stages.distilled((nearest_failure or promising[-1]).proposal, deadline)
    if recovered.promising:
        promising.append(recovered)
    return promising
