"""One search's course: ask, score or look up, journal, tell."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import getmodule, getsource
from pickle import PicklingError
from typing import Any

import cloudpickle

from compressnas.errors import InputError, first_line
from compressnas.files import content_key
from compressnas.pipeline.course import Course
from compressnas.pipeline.progress import Clock
from compressnas.scoring.journal import Journal
from compressnas.scoring.training import OwnScore
from compressnas.scoring.workers import TIMED_OUT, Evaluator, Outcome, Workers
from compressnas.spaces.family import Family, Recipe
from compressnas.strategies.search import FAILED, Search
from compressnas.strategies.space import Plan

TRAINING_STEPS = 300
HOPELESS = 24  # Failures, with no success, after which the fault is not the candidates'.


def _fingerprint(thing: Any) -> tuple[bytes, str]:
    """Changes with the thing's state and, for a user's, with the code of its module, which a pickle only names."""
    module, source = getmodule(getattr(thing, "function", thing)), ""
    if module and not module.__name__.startswith("compressnas."):
        with suppress(OSError, TypeError):
            source = getsource(module)
    try:
        return cloudpickle.dumps(thing), source
    except (TypeError, PicklingError) as error:
        raise InputError(f"The space or the score cannot go to a worker ({first_line(error)}); change it.") from error


@dataclass(frozen=True)
class Scoring:
    kind: Any  # "rmi", "train", or the user's function of a network.
    recipe: Recipe

    @classmethod
    def of(cls, score: Any, family: Family, taught: bool, published: bool, steps: int | None) -> "Scoring":
        kind = score.strip().lower() if isinstance(score, str) else score or ("rmi" if taught else "train")
        if kind not in ("rmi", "train") and not callable(kind):
            raise InputError(f"There is no score '{score}'; use rmi or train.")
        recipe = family.published if published else family.quick
        steps = steps or (recipe.steps if kind == "rmi" else TRAINING_STEPS)
        return cls(kind, replace(recipe, steps=steps))

    @property
    def name(self) -> str:
        return self.kind if isinstance(self.kind, str) else "own"

    def journal(self, family: Family, course: Course) -> Journal:
        own = self.kind if isinstance(self.kind, str) else content_key(*_fingerprint(self.kind))
        return Journal(content_key(*_fingerprint(family), course.key, own, self.recipe))

    def evaluator(self, family: Family, course: Course, seed: int, device: str) -> Evaluator:
        if self.kind == "rmi":
            score, task = course.rmi_score(self.recipe)
            return Evaluator(family, task, self.recipe.shallow, score, seed, device)
        own = course.trained_score(self.recipe.steps) if self.kind == "train" else OwnScore(self.kind)
        return Evaluator(family, course.task, False, own, seed, device)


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
