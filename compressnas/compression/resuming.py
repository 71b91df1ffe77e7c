"""The plan that is being distilled, on disk. New timings would select another, which its checkpoint does not fit."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from compressnas.compression.planner import Planner, Proposal
from compressnas.core.goals import Goal
from compressnas.files import content_key
from compressnas.training.checkpoint import Checkpoint


class SavedPlan:
    """Keeps one goal's plan until its distillation has finished. `setting` is whatever else selected the plan."""

    def __init__(self, planner: Planner, goal: Goal, *setting: object) -> None:
        self._planner = planner
        self._goal = goal
        plans = planner.plans
        levers = [lever.name for lever in plans.levers]
        self._file = Checkpoint(content_key(plans.loaded.content, levers, plans.amounts.tobytes(), goal, *setting))

    def load(self) -> Proposal | None:
        """The plan of a run that did not finish, if it still fits the goal."""
        if (state := self._file.load()) is None:
            return None
        plan = np.array(state["plan"])
        proposal = Proposal(plan, self._planner.plans.trimmings(plan), timing=self._planner.time(plan), settled=True)
        return proposal if proposal.fits(self._goal) else None

    @contextmanager
    def kept(self, proposal: Proposal) -> Iterator[None]:
        """The file stays if the block does not run to its end."""
        self._file.save({"plan": proposal.plan.tolist()})
        yield
        self._file.delete()
