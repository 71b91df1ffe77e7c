"""One search: ask, score or look up, journal, tell."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace

from compressnas.core.clock import Clock
from compressnas.errors import InputError
from compressnas.files import content_key
from compressnas.nas.dataset import SearchDataset
from compressnas.nas.scores import Scoring
from compressnas.scoring.journal import Journal
from compressnas.scoring.workers import DIED, TIMED_OUT, Evaluator, Outcome, Workers
from compressnas.spaces.family import Family
from compressnas.strategies.catalogue import STRATEGIES
from compressnas.strategies.feasible import Feasible
from compressnas.strategies.search import BATCH, FAILED, Options, Search
from compressnas.strategies.space import Plan

HOPELESS = 24  # Failures, with no success, after which the fault is not the candidates'.
SCORING, CONFIRMING = 0.85, 0.15  # Shares of the time that is left; the second comes out of the first.
TRIALS_PER_LEADER = 12


@dataclass(frozen=True)
class SearchLoop:
    """Runs a strategy with its candidates scored on workers, and scores the leaders again where that tells more."""

    family: Family
    dataset: SearchDataset
    scoring: Scoring
    start_workers: Callable[[Evaluator], AbstractContextManager[Workers]]
    device: str
    clock: Clock

    @contextmanager
    def _workers_and_journal(self, scoring: Scoring) -> Iterator[tuple[Workers, Journal]]:
        with self.start_workers(scoring.evaluator(self.family, self.dataset, self.device)) as workers:
            yield workers, scoring.journal(self.family, self.dataset)

    def run(self, strategy: str, feasible: Feasible, options: Options, setting: str) -> tuple[Search, list[Outcome]]:
        """`setting` is a key of whatever else steers the search."""
        clock = self.clock
        key = f"run {content_key(strategy, options, clock.limit, setting)}"
        with self._workers_and_journal(self.scoring) as (workers, journal):
            if journal.get(key) is None:  # So that a search resumes the same way on other workers and at another hour.
                share = SCORING - CONFIRMING if self.scoring.leaders else SCORING
                seconds = share * max(clock.left, 0.2 * clock.limit)
                journal[key] = {"seconds": seconds * len(workers), "batch": max(BATCH, 2 * len(workers))}
            first_run = journal.get(key)
            options = replace(options, seconds=first_run["seconds"], batch=first_run["batch"])
            found = Search(STRATEGIES[strategy], feasible, options)
            with clock.stage(f"Searching by {strategy}") as advance:
                outcomes = _explore(found, self.family, workers, journal, clock, advance)
        if options.min_score is None and not found.notes.get("interrupted"):
            self._confirm(found)
        return found, outcomes

    def _confirm(self, found: Search) -> None:
        count = min(self.scoring.leaders, len(found.trials) // TRIALS_PER_LEADER)
        leaders = [trial.plan for trial in found.ranking()[:count]]
        if len(leaders) < 2:
            return
        again = Search(STRATEGIES["random"], found.feasible, Options(len(leaders), batch=len(leaders)), leaders)
        try:
            with (
                self.clock.stage("Scoring the leaders at full depth") as advance,
                suppress(InputError),  # If they all fail there, the first scores stand.
                self._workers_and_journal(self.scoring.at_full_depth()) as (workers, journal),
            ):
                _explore(again, self.family, workers, journal, self.clock, advance)
        except KeyboardInterrupt:
            found.notes["interrupted"] = True
        found.confirmed = [trial.plan for trial in again.ranking()]
        found.notes["leaders_scored_again"] = len(found.confirmed)


def _explore(
    search: Search, family: Family, workers: Workers, journal: Journal, clock: Clock, advance: Callable[[float], None]
) -> list[Outcome]:
    """Returns each trial's outcome. What the journal has is told again, not scored again."""

    # How much memory is free says nothing about a network, so these count for this run only.
    starved: dict[str, Outcome] = {}

    def entry(plan: Plan, timed_out: bool = False) -> str:
        key = f"score {family.key(plan)}"
        return f"{key} within {workers.timeout}" if timed_out else key  # With more time, it may finish.

    def record(plan: Plan, outcome: Outcome) -> None:
        if outcome.get("error") == DIED:
            starved[entry(plan)] = outcome
        else:
            timed_out = outcome.get("error") == TIMED_OUT
            journal[entry(plan, timed_out)] = {"architecture": family.describe(plan), **outcome}

    def known(plan: Plan) -> Outcome:
        """Empty for a plan that has yet to be scored."""
        key = entry(plan)
        return journal.get(key) or journal.get(entry(plan, timed_out=True)) or starved.get(key, {})

    outcomes: list[Outcome] = []
    try:
        while plans := search.ask():
            unknown = list({entry(plan): plan for plan in plans if not known(plan)}.values())
            if unknown and outcomes and clock.left < 0:
                break
            workers.score(unknown, record)
            told = [known(plan) for plan in plans]
            search.tell(
                plans,
                [FAILED if outcome["score"] is None else outcome["score"] for outcome in told],
                [outcome["seconds"] for outcome in told],
            )
            outcomes += told
            advance(len(outcomes) / (len(outcomes) + search.left))
            if len(outcomes) >= HOPELESS and all(
                outcome["score"] is None and "diverged" not in outcome["error"] for outcome in outcomes
            ):
                break
    except KeyboardInterrupt:
        if not search.ranking():
            raise
        search.notes["interrupted"] = True
    if outcomes and all(outcome["score"] is None for outcome in outcomes):
        journal.forget_if_fruitless()
        raise InputError(
            f"Every candidate failed, the first because {outcomes[0]['error']}; check the space and the samples."
        )
    return outcomes
