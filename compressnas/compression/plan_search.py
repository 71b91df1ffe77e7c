"""The strategies of `search` on the plans of the user's own model, around the greedy plan."""

import time
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from compressnas.compression.candidates import CandidateBuilder
from compressnas.compression.planner import Planner, Proposal
from compressnas.levers.base import Findings
from compressnas.scoring.rmi import gram, rmi_loss
from compressnas.scoring.stages import StageReader, surest
from compressnas.strategies.catalogue import FOR_WIDTHS, STRATEGIES
from compressnas.strategies.feasible import Feasible
from compressnas.strategies.search import FAILED, Options, Search
from compressnas.strategies.space import Plan, Space
from compressnas.training.batches import Batches
from compressnas.training.optimiser import Soap
from compressnas.training.teacher import Teacher
from compressnas.training.trainer import Budget, Trainer, TrainingRecipe

SAMPLES = 16
STEPS = 6
RATE = 0.01
EDITS = 6  # In a drawn plan, on average.
MAX_ESTIMATES = 30_000


class _Around(Space):
    """The free choices of a proposal's region. A uniform draw would be a wreck, so draws are a few edits away."""

    ordered = True

    def __init__(self, planner: Planner, proposal: Proposal) -> None:
        self._plans = planner.plans
        self._centre = proposal.plan
        region = proposal.region
        self._free = np.flatnonzero(region.last > region.first)
        super().__init__((region.last[self._free] + 1).tolist())
        self.start = proposal.plan[self._free]

    def whole(self, plans: np.ndarray) -> np.ndarray:
        found = np.tile(self._centre, (len(plans), 1))
        found[:, self._free] = plans
        return found

    def key(self, plan: Plan) -> Hashable:
        whole = self.whole(plan[None])
        return (whole * self._plans.matters(whole)).astype(np.int16).tobytes()

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        shape = count, len(self.start)
        moves = random.integers(-2, 3, shape)
        moves[random.random(shape) >= EDITS / len(self.start)] = 0
        return np.clip(self.start + moves, 0, self.everything.last)


class _InheritedRmi:
    """Scores a plan by RMI. It keeps the original's weights, so a few steps show how well it would recover."""

    def __init__(self, planner: Planner, findings: Findings, teacher: Teacher, seed: int) -> None:
        self._plans = planner.plans
        self._findings = findings
        self._teacher = teacher
        self._reader = StageReader(teacher, surest(teacher, SAMPLES, seed))
        with torch.no_grad():
            self._theirs = [teacher.network.run(batch.feed, keep=self._reader.names) for batch in self._reader.batches]
        self._grams = dict(zip(self._reader.names, map(gram, self._reader.features(self._theirs)), strict=True))

    def __call__(self, plan: Plan) -> float:
        teacher, reader = self._teacher, self._reader
        network = teacher.executor(self._plans.student(plan, self._findings).model)
        grams = [teacher_gram for name, teacher_gram in self._grams.items() if name in network.position]

        def loss(_: object = None) -> Tensor:
            runs = [network.run(batch.feed, keep=reader.names) for batch in reader.batches]
            outputs = torch.stack([teacher.divergence(*pair) for pair in zip(runs, self._theirs, strict=True)])
            return rmi_loss(reader.features(runs), grams, outputs.mean() / 2)

        if Trainer(network, loss, Batches.constant(), TrainingRecipe(Soap, RATE)).fit(Budget(STEPS)).diverged:
            return FAILED
        with torch.no_grad():
            return -float(loss())


def searched(
    strategy: str,
    planner: Planner,
    findings: Findings,
    greedy: Proposal,
    builder: CandidateBuilder,
    seconds: float,
    advance: Callable[[float], None],
) -> Proposal:
    """The width strategies score by estimated damage, and the others by RMI. The budget is the greedy plan's T."""
    start = time.monotonic()
    space = _Around(planner, greedy)
    estimating = strategy in FOR_WIDTHS
    if not len(space.start):
        return greedy
    feasible = Feasible(
        space, lambda plans: planner.latency(space.whole(plans)), planner.latency.one(greedy.plan) * 1.002
    )
    score = (
        (lambda plan: -planner.estimate(plan))
        if estimating
        else _InheritedRmi(planner, findings, builder.teacher, builder.seed)
    )
    options = Options(MAX_ESTIMATES, 0.9 * seconds, batch=8 if estimating else 2, seed=builder.seed)
    search = Search(STRATEGIES[strategy], feasible, options, [] if estimating else [space.start])
    while time.monotonic() - start < seconds and (plans := search.ask()):
        began = time.monotonic()
        scores = [score(plan) for plan in space.whole(np.array(plans))]
        search.tell(plans, scores, [(time.monotonic() - began) / len(plans)] * len(plans))
        advance((time.monotonic() - start) / seconds)
    best = search.ranking()
    return replace(greedy, plan=space.whole(best[0].plan[None])[0], timing=None, settled=True) if best else greedy
