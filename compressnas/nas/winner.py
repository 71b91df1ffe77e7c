"""From a search's ranking to its result: time the leaders on the target, train the winner, verify it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from compressnas.core.clock import Clock
from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer, run_here
from compressnas.core.report import judged, new_report, result_of, target_facts
from compressnas.core.result import Result
from compressnas.errors import InputError
from compressnas.latency.timing import Comparison, Estimate
from compressnas.nas import summary
from compressnas.nas.dataset import SearchDataset
from compressnas.nas.export import exported
from compressnas.nas.latency import SpaceLatency
from compressnas.nas.train import train
from compressnas.quality.floor import Floor
from compressnas.quality.judge import Judge, LabelJudge
from compressnas.spaces.benchmark import Benchmark
from compressnas.spaces.family import Family
from compressnas.strategies.search import Search
from compressnas.strategies.space import Plan

MAX_FINALISTS = 12
HIGHEST_LOAD = 0.965  # Room for drift until the last measurement, which comes after a long training.


@dataclass(frozen=True)
class WinnerSelection:
    family: Family
    dataset: SearchDataset
    measurer: Measurer
    latency: SpaceLatency
    goal: Goal
    clock: Clock
    looked_up: str | None  # The benchmark's latency column, which speaks of a device that is not here.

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
            quickest = sorted(ranking, key=lambda own: self.latency(own[None])[0])[:1]
            for plan in (*quickest, fastest):  # The space's fastest comes last, since it may never have been scored.
                timed.append((self._ms(plan), plan))
                if min(own[0] for own in timed) <= self.goal.budget_ms:
                    break
        ms, plan = min(timed, key=lambda own: own[0])
        return plan, ms

    def conclude(self, found: Search, by_mode: bool, epochs: int, floor: Floor) -> Result:
        ranking, feasible, goal = [own.plan for own in found.ranking(by_mode)], found.feasible, self.goal
        best = max((own for own in found.trials.values() if own.fits), key=lambda own: own.score, default=None)
        plan = ranking[0] if ranking else best.plan if best else feasible.fastest
        ms = float(feasible.times(plan[None])[0]) if feasible.latency else None
        if goal.budget_ms and not self.looked_up and (ranking or not best):
            reserve = feasible.fastest if found.options.min_score is None or not ranking else ranking[0]
            plan, ms = self.winner(ranking, reserve)
        if isinstance(found.space, Benchmark):
            plan = found.space.plans[found.space.rows(plan[None])[0]]
        name, interrupted = self.family.describe(plan), found.notes.pop("interrupted", False)
        overview, least = summary.summary_of(found, self.family, plan), found.options.min_score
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
        dataset, measurer = self.dataset, replace(self.measurer, device=None) if self.looked_up else self.measurer
        with torch.random.fork_rng([]), self.clock.stage("Training the winner") as advance:
            torch.manual_seed(dataset.seed)
            network, interrupted = self.family.build(plan, dataset.task), False
            try:
                with closing(train(dataset, network, epochs)) as shares:
                    for share in shares:
                        advance(share)
            except KeyboardInterrupt:
                interrupted = True
        with self.clock.stage("Verifying"):
            own = exported(dataset, self.family, network)
            original = dataset.loaded or own
            if any(not np.isfinite(output).all() for output in run_here(own.content)(own.feed)):
                raise InputError("The winner diverged in training; search again with another --seed or more --steps.")
            ms = ms or self.latency.by_table(own)
            if measurer.device is None:
                times = Comparison(*(Estimate(x, x, x) for x in (ms, ms, 1)))
            else:
                measurer.device.shape_ranges = own.shape_ranges
                times = measurer.compare(original.content, own.content, original.feed, self.goal, 2)
            judge = (
                Judge(dataset.loaded.original, run_here(dataset.loaded.content), dataset.require_targets(), None)
                if dataset.loaded
                else LabelJudge(own.original, run_here(own.content), dataset.require_targets())
            )
            verdict = judged(self.goal, floor, own.content, own.model, times, original, measurer, judge)
        result = result_of(
            replace(verdict, details={"predicted_ms": ms}), original, self.measurer, {"interrupted": interrupted}
        )
        result.report |= self._as_a_search(result.report, compared=bool(dataset.loaded and measurer.device))
        return result

    def _as_a_search(self, report: dict[str, Any], compared: bool) -> dict[str, Any]:
        """Without a teacher on the target there is no original to speak of."""
        if compared and report["status"] != "missed":
            return {}
        blank = ["original_ms", "original_interval_ms", "speedup", "speedup_interval"] * (not compared)
        blank += ["model"] * (self.dataset.loaded is None)
        blank += ["target"] * bool(self.looked_up)
        ms, metric = report["latency_ms"] or report["predicted_ms"], report["metric"]
        how = "measured" if report["latency_ms"] else f"predicted by {self.looked_up or 'the table'}, not measured"
        message = f"The network takes {ms:.3g} ms ({how})"
        message += f", with {metric['name']} {metric['result']:.4g}" if metric else ""
        message += f", at fidelity {report['fidelity']:.3f} to the {'teacher' if self.dataset.loaded else 'labels'}"
        if report["fidelity"] < (least := report["goal"]["min_fidelity"]):
            message += f", which is below --min-fidelity {least:g}; give more --epochs or samples, or a larger budget"
        elif report["status"] == "missed":
            message += f", which misses the budget of {self.goal.label}"
        original = metric and self.dataset.loaded and metric["original"]
        return dict.fromkeys(blank) | {"message": f"{message}.", "metric": metric and metric | {"original": original}}
