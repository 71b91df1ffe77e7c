"""From a search's ranking to its result: time the leaders on the target, train the winner, verify it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from compressnas.core.clock import Clock
from compressnas.core.evidence import Evidence
from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer
from compressnas.core.messages import describe_shortfall
from compressnas.core.model import LoadedModel
from compressnas.core.report import new_report, result_of, target_facts
from compressnas.core.result import Result
from compressnas.core.verifier import Submission, Verdict, Verifier
from compressnas.errors import InputError
from compressnas.latency.timing import Comparison, exactly
from compressnas.nas import summary
from compressnas.nas.dataset import SearchDataset
from compressnas.nas.export import exported
from compressnas.nas.latency import SpaceLatency
from compressnas.nas.train import train_winner
from compressnas.quality.floor import Floor
from compressnas.quality.judge import LabelJudge
from compressnas.spaces.benchmark import Benchmark
from compressnas.spaces.family import Family
from compressnas.strategies.search import Search
from compressnas.strategies.space import Plan

MAX_FINALISTS = 12
HIGHEST_LOAD = 0.965  # Room for drift until the last measurement, which comes after a long training.


@dataclass(frozen=True)
class WinnerSelection:
    """Picks the best of a search's networks that really fits the budget, trains it and has it verified."""

    family: Family
    dataset: SearchDataset
    measurer: Measurer
    latency: SpaceLatency
    goal: Goal
    clock: Clock
    looked_up: str | None  # The benchmark's latency column, which speaks of a device that is not here.
    evidence: Evidence | None  # None without a teacher.

    def _ms(self, plan: Plan) -> float:
        loaded = self.latency.untrained(plan)
        if loaded is None:
            return np.inf
        return (
            self.measurer.measure(loaded.content, loaded.feed, 0.6).value
            if self.measurer.device
            else self.latency.by_table(loaded)
        )

    def winner(self, ranking: Sequence[Plan], fastest: Plan) -> tuple[Plan, float]:
        """The first that really fits, or else the fastest that was timed. Each miss corrects T for the next."""
        assert self.goal.budget_ms is not None
        timed: list[tuple[float, Plan]] = []
        with self.clock.stage("Timing the leaders"):
            for plan in ranking:
                # Later tries need more room, since those that T flatters are the ones that lead.
                room = 1 + 0.02 * len(timed)
                if len(timed) < MAX_FINALISTS and (
                    not timed or self.latency(plan[None])[0] * room <= self.goal.budget_ms
                ):
                    if (ms := self._ms(plan)) <= HIGHEST_LOAD * self.goal.budget_ms:
                        return plan, ms
                    timed.append((ms, plan))
                    if np.isfinite(ms):
                        self.latency.learn([plan.tolist()] * 2, [ms] * 2)
            quickest = sorted(ranking, key=lambda plan: self.latency(plan[None])[0])[:1]
            for plan in (*quickest, fastest):  # The space's fastest comes last, since it may never have been scored.
                timed.append((self._ms(plan), plan))
                if min(ms for ms, _ in timed) <= self.goal.budget_ms:
                    break
        ms, plan = min(timed, key=lambda pair: pair[0])
        return plan, ms

    def conclude(self, found: Search, by_mode: bool, epochs: int, floor: Floor) -> Result:
        feasible, goal = found.feasible, self.goal
        ranking = [trial.plan for trial in found.ranking(by_mode)]
        best = max(
            (trial for trial in found.trials.values() if trial.fits), key=lambda trial: trial.score, default=None
        )
        plan = ranking[0] if ranking else best.plan if best else feasible.fastest
        ms = float(feasible.times(plan[None])[0]) if feasible.latency else None
        if goal.budget_ms and not self.looked_up and (ranking or not best):
            reserve = feasible.fastest if found.options.min_score is None or not ranking else ranking[0]
            plan, ms = self.winner(ranking, reserve)
        if isinstance(found.space, Benchmark):
            plan = found.space.plans[found.space.rows(plan[None])[0]]
        name = self.family.describe(plan)
        interrupted = found.notes.pop("interrupted", False)
        overview = summary.summary_of(found, self.family, plan)
        least = found.options.min_score
        if ms is not None and ms > (goal.budget_ms or np.inf):
            message = f"The budget {goal.label} is out of reach: the least latency found is {ms:.4g} ms, by {name}."
            result = self._reports_only("missed", message, ms if np.isfinite(ms) else None)
        elif least is not None and (overview["winner_score"] is None or overview["winner_score"] < least):
            seen = f"the best score found is {best.score:.4g}" if best and not ranking else "none that reach it fit"
            result = self._reports_only("missed", f"--min-score {least} is out of reach: {seen}.", ms)
        elif not epochs or interrupted:
            timed = f", predicted to take {ms:.4g} ms" if ms else ""
            untried = "trained" if overview["winner_score"] is not None else "scored or trained: nothing else fits"
            result = self._reports_only("predicted", f"The search found {name}{timed}. It was not {untried}.", ms)
        else:
            result = self._trained(plan, ms, epochs, floor)
        result.report |= {"architecture": name, "drawing": self.family.edges(plan), "search": overview}
        result.report["interrupted"] = interrupted or result.report.get("interrupted", False)
        return result

    def _reports_only(self, status: str, message: str, ms: float | None) -> Result:
        goal = {"label": self.goal.label if self.goal.budget_ms else "best", "budget_ms": self.goal.budget_ms}
        facts = {} if self.looked_up else target_facts(self.measurer, None)
        return Result(new_report(status, message, predicted_ms=ms, goal=goal, **facts), b"", None)

    def _trained(self, plan: Plan, ms: float | None, epochs: int, floor: Floor) -> Result:
        dataset, interrupted = self.dataset, False
        if self.evidence:
            self.evidence.cover_classes()
        with torch.random.fork_rng([]), self.clock.stage("Training the winner") as advance:
            torch.manual_seed(dataset.seed)
            network = self.family.build(plan, dataset.task)
            try:
                train_winner(dataset, network, epochs, advance)
            except KeyboardInterrupt:
                interrupted = True
        with self.clock.stage("Verifying"):
            winner = exported(dataset, self.family, network)
            if any(not np.isfinite(output).all() for output in winner.run(winner.feed)):
                raise InputError("The winner diverged in training; search again with another --seed or more --steps.")
            ms = ms or self.latency.by_table(winner)
            verdict = replace(self._verdict(winner, ms, floor), details={"predicted_ms": ms})
        result = result_of(verdict, dataset.loaded or winner, self.measurer, {"interrupted": interrupted})
        if dataset.loaded is None or not verdict.measured or verdict.status == "missed":
            result.report |= self._as_a_search(result.report, verdict)
        return result

    def _verdict(self, winner: LoadedModel, ms: float, floor: Floor) -> Verdict:
        measurer = replace(self.measurer, device=None) if self.looked_up else self.measurer
        if measurer.device is not None:
            measurer.device.shape_ranges = winner.shape_ranges
        if self.evidence:
            verifier = self.evidence.verifier(measurer)
        else:
            judge = LabelJudge(self.dataset.require_targets(), winner.interface.outputs[0])
            verifier = Verifier(winner, measurer, floor, judge)
        predicted = Comparison(exactly(ms), exactly(ms), exactly(1))
        return verifier.verify(Submission(winner.content, winner.model, predicted), self.goal, seconds=2)

    def _as_a_search(self, report: dict[str, Any], verdict: Verdict) -> dict[str, Any]:
        """Without a teacher on the target there is no original to speak of."""
        taught = self.dataset.loaded is not None
        quality = verdict.quality
        metric = report["metric"]
        assert quality is not None
        blank = []
        if not (taught and verdict.measured):
            blank += ["original_ms", "original_interval_ms", "speedup", "speedup_interval"]
        if not taught:
            blank.append("model")
            metric = metric and metric | {"original": None}
        if self.looked_up:
            blank.append("target")
        how = "measured" if verdict.measured else f"predicted by {self.looked_up or 'the table'}, not measured"
        message = f"The network takes {verdict.timing.latency_ms.value:.3g} ms ({how})"
        message += f", with {metric['name']} {metric['result']:.4g}" if metric else ""
        message += f", at fidelity {quality.fidelity:.3f} to the {'teacher' if taught else 'labels'}."
        if not verdict.good_enough:
            cause, advice = describe_shortfall(quality, verdict.floor)
            message += f" {cause}.{advice} Give more --epochs or samples, or a larger budget, or lower the floor."
        elif verdict.fault:
            message += f" It is no drop-in replacement: {verdict.fault}."
        elif not verdict.in_time:
            message += f" It misses the budget of {self.goal.label}."
        return dict.fromkeys(blank) | {"message": message, "metric": metric}
