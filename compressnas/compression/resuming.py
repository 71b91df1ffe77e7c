"""A goal's plan and student on disk, from which a later run goes on. New timings alone would select another plan."""

import numpy as np
import onnx_ir as ir

from compressnas.compression.planner import Planner, Proposal
from compressnas.core.goals import Goal
from compressnas.files import content_key
from compressnas.graph.storage import from_bytes, to_bytes
from compressnas.training.checkpoint import Checkpoint

MOST_GROWTH = 8  # Of the time limit. With more, a better plan is worth more than the earlier training.


class SavedRecovery:
    """The recovery of one goal, where `setting` is all that selects its plan but the time limit.

    A run takes up one that did not finish, or one that finished under a shorter limit.
    """

    def __init__(self, limit: float, *setting: object) -> None:
        self._limit = limit
        self._file = Checkpoint(content_key("recovery", *setting))
        state = self._file.load()
        goes_on = state and limit <= MOST_GROWTH * state["limit"] and (limit > state["limit"] or not state["finished"])
        self._earlier = state if goes_on else None
        # The saved weights suit only the analysis that the plan came from, which is stored under its own limit.
        self.analysis_limit: float = self._earlier["analysis_limit"] if self._earlier else limit

    def earlier(self, planner: Planner, goal: Goal) -> tuple[Proposal, ir.Model] | None:
        """The plan and its float model, if they are to be taken up and still fit the goal."""
        if self._earlier is None or self._earlier["prices"] != planner.key:
            return None
        plan = np.array(self._earlier["plan"])
        proposal = Proposal(plan, planner.plans.trimmings(plan), timing=planner.time(plan), settled=True)
        return (proposal, from_bytes(self._earlier["model"])) if proposal.fits(goal) else None

    def save(self, planner: Planner, proposal: Proposal, model: ir.Model, finished: bool) -> None:
        limits = {"limit": self._limit, "analysis_limit": self.analysis_limit, "finished": finished}
        self._file.save({"plan": proposal.plan.tolist(), "prices": planner.key, "model": to_bytes(model), **limits})
