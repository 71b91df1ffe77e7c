"""One search's course: ask, score or look up, journal, tell."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compressnas.errors import InputError
from compressnas.pipeline.progress import Clock
from compressnas.scoring.journal import Journal
from compressnas.scoring.workers import TIMED_OUT, Outcome, Workers
from compressnas.spaces.family import Family
from compressnas.strategies.search import BATCH, FAILED, Options, Search
from compressnas.strategies.space import Plan

HOPELESS = 24  # Failures, with no success, after which the fault is not the candidates'.
SCORING = 0.85  # The share of the time that is left.


def paced(options: Options, run: str, workers: Workers, journal: Journal, clock: Clock) -> Options:
    """The pace is journalled, so that a search resumes the same way on other workers and at another hour."""
    if journal.get(key := f"run {run}") is None:
        seconds = SCORING * max(clock.left, 0.2 * clock.limit) * len(workers)
        journal[key] = {"seconds": seconds, "batch": max(BATCH, 2 * len(workers))}
    return replace(options, **journal.get(key))


def explore(
    search: Search, family: Family, workers: Workers, journal: Journal, clock: Clock, advance: Callable[[float], None]
) -> list[Outcome]:
    """Returns each trial's outcome. What the journal has is told again, not scored again."""

    def entry(plan: Plan, timed_out: bool = False) -> str:
        return f"score {family.key(plan)}" + f" within {workers.timeout}" * timed_out  # With more time, it may finish.

    def record(plan: Plan, outcome: Outcome) -> None:
        journal[entry(plan, outcome.get("error") == TIMED_OUT)] = {"architecture": family.describe(plan), **outcome}

    def known(plan: Plan) -> Any:
        return journal.get(entry(plan)) or journal.get(entry(plan, timed_out=True))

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
                [FAILED if own["score"] is None else own["score"] for own in told],
                [own["seconds"] for own in told],
            )
            outcomes += told
            advance(len(outcomes) / (len(outcomes) + search.left))
            if len(outcomes) >= HOPELESS and all(
                own["score"] is None and "diverged" not in own["error"] for own in outcomes
            ):
                break
    except KeyboardInterrupt:
        if not search.ranking():
            raise
        search.notes["interrupted"] = True
    if outcomes and all(own["score"] is None for own in outcomes):
        journal.forget_if_fruitless()
        raise InputError(
            f"Every candidate failed, the first because {outcomes[0]['error']}; check the space and the samples."
        )
    return outcomes
