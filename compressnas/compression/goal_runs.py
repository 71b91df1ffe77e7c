"""Which candidates are made for a goal, and how its time is shared among them."""

import math

from compressnas.compression.candidates import Candidate
from compressnas.compression.plan_search import searched
from compressnas.compression.planner import Proposal
from compressnas.compression.stages import Job
from compressnas.core.goals import Goal
from compressnas.quality.floor import Floor

TRIALS, SEARCH = 0.2, 0.3  # Shares of the time that one goal has.
MAX_TRIALS = 4
GOOD_FIDELITY = 0.93  # At which a lower precision alone is the answer.
BISECTIONS = 5


def _divergence(candidate: Candidate) -> float:
    return candidate.quality.divergence


class LatencyGoalRun:
    """Of a latency goal."""

    def __init__(self, job: Job, goal: Goal, floor: Floor, strategy: str) -> None:
        self._job, self._goal, self._floor, self._strategy = job, goal, floor, strategy

    def _by_precision_alone(self) -> Candidate | None:
        job, goal = self._job, self._goal
        if not job.precision_may_do(goal):
            return None
        planner, _ = job.precision_alone
        proposal = planner.corrected((planner.proposals(goal, 1) or [planner.cheapest])[0], goal, attempts=3)
        return job.quickly(job.precision_alone, proposal, 0) if proposal.fits(goal) else None

    def _trials(self, proposals: list[Proposal], each: float, end: float, margin: float) -> list[Candidate]:
        job, trials = self._job, list[Candidate]()
        for proposal in proposals if len(proposals) > 1 else ():
            if len(trials) < 2 or job.clock.elapsed < end:
                with job.clock.stage("Timing on the target"):
                    proposal = job.all_levers[0].corrected(proposal, self._goal, attempts=2, margin=margin)
                trials += [job.quickly(job.all_levers, proposal, 0.6 * each)] if proposal.fits(self._goal) else []
        return trials

    def best(self, deadline: float, margin: float = 1.0) -> Candidate:
        """The best model found within the goal, or the fastest one if there is none."""
        job, goal, clock = self._job, self._goal, self._job.clock
        simple = self._by_precision_alone() if margin == 1 else None
        shortest = 5 + 2 * job.builder.finishing_seconds + 250 * job.builder.teacher.seconds_per_sample
        if simple and self._floor.passes(simple.quality):
            hurried = deadline - clock.elapsed < 4 * shortest
            if hurried or job.levers == ("precision",) or simple.quality.fidelity >= GOOD_FIDELITY:
                return simple
        planner, findings = job.all_levers
        start = clock.elapsed
        each = max(TRIALS * (deadline - start) / MAX_TRIALS, shortest)
        trying = self._strategy == "greedy" and not job.measurer.identity.builds_engines
        with clock.stage("Selecting"):
            count = max(int(TRIALS * (deadline - start) / each + 0.5) * trying, 1)
            proposals = planner.proposals(goal, count) or [planner.cheapest]
        trials = self._trials(proposals, each, start + TRIALS * (deadline - start), margin)
        chosen = min(trials, key=_divergence).proposal if trials else proposals[0]
        with clock.stage("Timing on the target"):
            chosen = planner.corrected(chosen, goal, attempts=5, margin=margin)
        if not chosen.fits(goal):
            return simple or job.quickly(job.all_levers, chosen, each)
        if self._strategy != "greedy":
            with clock.stage(f"Searching by {self._strategy}") as advance:
                seconds = SEARCH * (deadline - clock.elapsed)
                found = searched(self._strategy, planner, findings, chosen, job.builder, seconds, advance)
                found = planner.corrected(found, goal, attempts=5, margin=margin)
                chosen = found if found.fits(goal) else chosen
        snug = [trial for trial in trials if trial.proposal.plan.tobytes() == chosen.plan.tobytes()]
        return min([job.thoroughly(chosen, deadline), *snug, *filter(None, [simple])], key=_divergence)

    def again(self, candidate: Candidate, seconds: float, margin: float) -> Candidate:
        """After a file proved slower than its plan by this margin. Trimming keeps what the recovery gained."""
        job, deadline = self._job, self._job.clock.elapsed + seconds
        recovered = candidate.planner.plans.reshapes(candidate.proposal.plan)
        trimmed = job.trimmed(candidate, self._goal, margin, 0.6 * seconds) if recovered else None
        return trimmed or self.best(deadline, margin)


def fastest(job: Job, floor: Floor, deadline: float) -> list[Candidate]:
    """The models that kept within the quality floor on the choosing split, the fastest first."""
    planner, _ = job.all_levers
    each = 0.4 * (deadline - job.clock.elapsed) / BISECTIONS
    low, high = 1.0, job.original_ms / planner.predicted_ms(planner.cheapest.plan)
    passing: list[Candidate] = []
    failing = None
    speedup = min(1 / job.precision[1] if job.precision[0] else 1.5, math.sqrt(high))
    for _ in range(BISECTIONS):
        proposal = (planner.proposals(Goal(speedup=speedup), 1) or [planner.cheapest])[-1]
        candidate = job.quickly(job.all_levers, proposal, 0.6 * each)
        if floor.passes(candidate.quality):
            low, passing = speedup, [candidate, *passing]
        else:
            high, failing = speedup, candidate
        speedup = min(math.sqrt(low * high), 1.5 * low)
    # Full recovery may bring the nearest failure within the floor.
    bold = job.thoroughly((failing or passing[0]).proposal, deadline)
    return [bold] * floor.passes(bold.quality) + passing
