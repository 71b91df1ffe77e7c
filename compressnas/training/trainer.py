"""The one training loop: for a candidate's score, for a search's winner and for distillation."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from compressnas.training.batches import Batches
from compressnas.training.checkpoint import Checkpoint
from compressnas.training.compute import snapshot
from compressnas.training.optimiser import Optimiser
from compressnas.training.steps import Loss, Stepper

TRIED_RATES = tuple(2e-4 * 1.6**step for step in range(11))  # Each a share of a tensor's RMS, for one step.
CLEAR_FALL, TOLERATED_RISE = 0.96, 1.25
DIVERGED, BACK_OFF = 2, 3  # By how much a loss has risen when it counts as diverged, and by how much the rate falls.
ANNEALING_STEPS = 600  # That it takes to win back what the full rate first undoes. A shorter run goes gently.
SET_BACK = 1.05  # Of the loss before a round. One that cannot undo such a rise gives way to a lower rate.
GPU_STEPS_UNCHECKED = 16  # Looking for a loss that is not finite makes the host wait.
ROUND_GROWTH = 3
LAST_ROUND_WITHIN = 5  # A round takes all the time that is left, if that is less than this many times its own.
ROUND_GAIN, LEAST_GAIN = 0.02, 3e-3  # Of the held-out loss, relative and absolute, that earn another round.
HALFWAY_FROM = 0.5  # Of the first loss. A training that gains more is far from its start.
PATIENCE, CHECK_GAIN = 3, 0.01  # A round ends once so many checks together have gained less.


def constant_rate(step: int, done: float) -> float:
    return 1.0


@dataclass(frozen=True)
class TrainingRecipe:
    """How the weights follow their gradients."""

    optimiser: Callable[[Sequence[Tensor]], Optimiser]
    rate: float | None  # None: found by trying.
    schedule: Callable[[int, float], float] = constant_rate  # The rate's factor, from a round's steps and share done.
    max_gradient_norm: float | None = None


@dataclass(frozen=True)
class Budget:
    """How long to train: `steps`, or with `seconds`, rounds that start at `steps` and grow while they still gain.

    Each round runs through the whole schedule, since only the losses of annealed weights show what more steps bring.
    """

    steps: int
    seconds: float = math.inf


@dataclass(frozen=True)
class Validation:
    """A held-out loss, by which the best weights are kept."""

    loss: Callable[[int], float]  # Given the steps so far.
    checks: int  # In a round.
    pretrained: bool = False  # The starting weights compete, and a run that diverges returns to the best, more gently.


@dataclass
class Round:
    """One pass through the schedule."""

    length: int
    began: float  # In seconds of training.
    best_before: float
    steps: int = 0
    done: float = 0.0
    is_last: bool = False
    losses: list[float] = field(default_factory=list)

    def count_step(self, now: float, end: float) -> None:
        self.steps += 1
        by_steps = self.steps / self.length
        by_time = (now - self.began) / max(end - self.began, 1e-3)
        if by_steps <= 0.5:  # The first steps are too slow to go by.
            self.is_last = by_time * LAST_ROUND_WITHIN > by_steps
        self.done = by_time if self.is_last else max(by_steps, by_time)

    @property
    def cannot_recover(self) -> bool:
        """Whether a rise of the loss will last, while there is still time to try a lower rate."""
        if self.is_last:
            return self.done < 1 and self.steps < ANNEALING_STEPS * self.done
        return self.done >= 1 or self.stalled

    @property
    def stalled(self) -> bool:
        """Never the last round: a loss that is level at a high rate still falls as the rate does."""
        earlier, recent = self.losses[:-PATIENCE], self.losses[-PATIENCE:]
        return not self.is_last and bool(earlier) and min(recent) > (1 - CHECK_GAIN) * min(earlier)


@dataclass
class History:
    """What a training has done."""

    rate: float
    steps: int = 0
    seconds: float = 0.0
    first_loss: float = math.inf  # Held out, as is the best.
    best_loss: float = math.inf
    diverged: bool = False
    rounds: list[Round] = field(default_factory=list)


class Trainer:
    """Trains a network that is on its compute device."""

    def __init__(self, network: nn.Module, loss: Loss, batches: Batches, recipe: TrainingRecipe) -> None:
        self._network = network
        self._loss = loss
        self._batches = batches
        self._recipe = recipe
        self._unchecked = 1 if all(weight.is_cpu for weight in network.parameters()) else GPU_STEPS_UNCHECKED
        self._best: dict[str, Tensor] = {}
        self.stepper = self._fresh_stepper()

    def _fresh_stepper(self) -> Stepper:
        optimiser = self._recipe.optimiser([weight for weight in self._network.parameters() if weight.requires_grad])
        return Stepper(self._network, self._loss, self._batches, optimiser, self._recipe.max_gradient_norm)

    def fit(
        self,
        budget: Budget,
        validation: Validation | None = None,
        checkpoint: Checkpoint | None = None,
        advance: Callable[[float], None] = lambda share: None,
    ) -> History:
        """With a validation, the network is left with its best weights, after Ctrl-C too."""
        began = time.monotonic()
        history = History(self._recipe.rate or 0.0)
        if validation is not None:
            self._best = snapshot(self._network)
        start = self._best
        try:
            if validation is not None and validation.pretrained:
                history.first_loss = history.best_loss = validation.loss(0)
            end = budget.seconds - 2 * (time.monotonic() - began)  # For the last check, and the caller's own.
            if checkpoint is not None and (state := checkpoint.load()) is not None:
                history = self._restore(state)
                began -= history.seconds
            else:
                history.rate = history.rate or self._find_rate(began + budget.seconds / 2)
                history.rounds.append(Round(budget.steps, time.monotonic() - began, history.best_loss))
            going = budget.steps > 0 and history.seconds < max(end, 1e-3)
            while going:
                current = history.rounds[-1]
                self.stepper.step(history.rate * self._recipe.schedule(current.steps, current.done))
                history.steps += 1
                history.seconds = time.monotonic() - began
                current.count_step(history.seconds, end)
                going = self._review(history, validation, end)
                if going and checkpoint is not None and checkpoint.due and self.stepper.finite:
                    checkpoint.save(self._state(history))
                advance(history.seconds / end if 0 < end < math.inf else current.done)
            if validation is not None and validation.pretrained and history.steps:
                self._try_halfway(start, history, validation)
            if checkpoint is not None:
                checkpoint.delete()
            return history
        finally:
            if validation is not None:
                self._network.load_state_dict(self._best)

    def _check(self, history: History, validation: Validation) -> float:
        loss = validation.loss(history.steps)
        if loss < history.best_loss:
            history.best_loss, self._best = loss, snapshot(self._network)
        return loss

    @torch.no_grad()
    def _try_halfway(self, start: dict[str, Tensor], history: History, validation: Validation) -> None:
        """Half of a short training's change has a quarter of its noise and most of its gain."""
        if history.best_loss > HALFWAY_FROM * history.first_loss:
            for name, weight in self._network.named_parameters():
                weight.lerp_(start[name], 0.5)
            self._check(history, validation)

    def _review(self, history: History, validation: Validation | None, end: float) -> bool:
        """Run the checks that are due after a step, and say whether to go on."""
        current = history.rounds[-1]
        checks = validation.checks if validation else 1
        due = current.done >= (len(current.losses) + 1) / checks or current.done >= 1
        finite = self.stepper.finite if due or history.steps % self._unchecked == 0 else True
        if finite and not due:
            return True
        loss = self._check(history, validation) if validation is not None and finite else math.inf
        current.losses.append(loss)
        if validation is None or not validation.pretrained:
            history.diverged = not finite
            return finite and current.done < 1
        diverging = not finite or loss > DIVERGED * min([history.first_loss, *current.losses])
        set_back = loss > max(SET_BACK * current.best_before, current.best_before + LEAST_GAIN)
        backs_off = diverging or (set_back and current.cannot_recover)
        if backs_off:
            self._network.load_state_dict(self._best)
            self.stepper = self._fresh_stepper() if diverging else self.stepper
            history.rate /= BACK_OFF
            history.diverged = history.rate < TRIED_RATES[0] / BACK_OFF
        if history.diverged or history.seconds >= end:
            return False
        if current.done < 1 and not current.stalled:
            return True
        gain = current.best_before - history.best_loss
        promises = gain >= max(ROUND_GAIN * history.best_loss, LEAST_GAIN) or (backs_off and set_back)
        if end == math.inf or current.is_last or not promises:
            return False
        history.rounds.append(Round(ROUND_GROWTH * current.length, history.seconds, history.best_loss))
        return True

    def _find_rate(self, deadline: float) -> float:
        """Raise the rate step by step, which is also the warm-up, until it clearly hurts a fixed batch."""
        before = snapshot(self._network)
        self.stepper.step(TRIED_RATES[0] / 2)
        batch = [self.stepper.prepared(piece) for piece in self._batches.pieces()]
        losses: dict[float, float] = {}
        for rate in TRIED_RATES:
            self.stepper.step(rate)
            with torch.no_grad():
                loss = sum(float(self._loss(piece)) for piece in batch)
            finite = math.isfinite(loss) and self.stepper.finite
            if not finite or loss > TOLERATED_RISE * min(losses.values(), default=math.inf):
                self._network.load_state_dict(before)
                if not finite:
                    self.stepper = self._fresh_stepper()
                break
            losses[rate] = loss
            before = snapshot(self._network)
            # Once the loss has clearly fallen, its turn marks the rate. Right after a good refit it only rises.
            if min(losses.values()) < min(loss, CLEAR_FALL * losses[TRIED_RATES[0]]):
                return min(losses, key=losses.__getitem__)
            if time.monotonic() > deadline:
                break
        return max(losses, default=TRIED_RATES[0])

    def _state(self, history: History) -> dict[str, Any]:
        random = self._batches.random
        return {
            "history": asdict(history),
            "weights": self._network.state_dict(),
            "best": self._best,
            "optimiser": self.stepper.optimiser.state_dict(),
            "random": None if random is None else random.bit_generator.state,
        }

    def _restore(self, state: dict[str, Any]) -> History:
        self._network.load_state_dict(state["weights"])
        self._best = state["best"]
        self.stepper.optimiser.load_state_dict(state["optimiser"])
        if self._batches.random is not None:
            self._batches.random.bit_generator.state = state["random"]
        rounds = [Round(**saved) for saved in state["history"]["rounds"]]
        return History(**state["history"] | {"rounds": rounds})
