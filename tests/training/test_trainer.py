"""The training loop, on a line that is fitted to a few points."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from compressnas import InputError
from compressnas.training import trainer as trainers
from compressnas.training.batches import Batches, Piece
from compressnas.training.checkpoint import Checkpoint
from compressnas.training.optimiser import Soap
from compressnas.training.trainer import Budget, Trainer, TrainingRecipe, Validation

POINTS = torch.from_numpy(np.random.default_rng(0).standard_normal((64, 6), np.float32))
TARGETS = POINTS[:, :3] * 0.5


class Regression:
    """A linear layer with its loss and its batches."""

    def __init__(self):
        torch.manual_seed(0)
        self.network = nn.Linear(6, 3)
        self.random = np.random.default_rng(0)
        self.batches = Batches(self.draw, 8, 8, random=self.random)

    def draw(self, count):
        return Piece({"rows": torch.from_numpy(self.random.integers(64, size=count))}, count)

    def loss(self, batch):
        return (self.network(POINTS[batch["rows"]]) - TARGETS[batch["rows"]]).square().mean()

    @torch.no_grad()
    def held_out(self, steps=0):
        return float(self.loss({"rows": slice(None)}))

    def fit(self, budget, loss=None, held_out=None, rate=0.05, **options):
        recipe = TrainingRecipe(Soap, rate, lambda step, done: 1 - done)
        validation = Validation(held_out or self.held_out, 6, pretrained=True)
        return Trainer(self.network, loss or self.loss, self.batches, recipe).fit(budget, validation, **options)


@pytest.fixture
def ticking(monkeypatch):
    """Each look at the clock, and so each step, takes a second."""
    monkeypatch.setattr(trainers, "time", SimpleNamespace(monotonic=itertools.count().__next__))


def test_a_small_problem_ends_long_before_its_time(ticking):
    problem = Regression()
    history = problem.fit(Budget(30, seconds=1e6), rate=0.2)
    assert history.steps < 400 and problem.held_out() == history.best_loss < 1e-3


def test_the_rate_is_found_by_trying():
    history = Regression().fit(Budget(6), rate=None)
    assert history.rate in trainers.TRIED_RATES[1:] and history.best_loss < history.first_loss


def test_nothing_but_the_time_ends_a_training_that_still_gains(ticking):
    history = Regression().fit(Budget(5, seconds=400), held_out=lambda steps: 100 / (1 + steps))
    assert [part.length for part in history.rounds] == [5, 15, 45, 135] and 390 < history.seconds <= 400
    assert history.rounds[-1].done == pytest.approx(1)


def test_a_short_time_is_one_round(ticking):
    history = Regression().fit(Budget(30, seconds=100), held_out=lambda steps: 100 / (1 + steps))
    assert len(history.rounds) == 1 and history.steps > 90


def test_the_last_round_anneals_to_its_end_though_the_loss_is_level_at_first(ticking):
    history = Regression().fit(Budget(300, seconds=100), held_out=lambda steps: 1.0 if steps < 80 else 0.4)
    assert history.best_loss == 0.4 and history.rounds[-1].done == pytest.approx(1)


@pytest.mark.parametrize(("seconds", "rate"), [(120, 0.05 / 3), (1200, 0.05)])
def test_only_a_short_training_backs_off_when_its_loss_has_risen(ticking, seconds, rate):
    losses = itertools.chain([1.0, 1.2], itertools.repeat(0.9))
    history = Regression().fit(Budget(5000, seconds), held_out=lambda steps: next(losses))
    assert history.rate == pytest.approx(rate) and history.best_loss == 0.9


def test_a_round_that_ends_above_its_start_is_followed_by_a_gentler_one(ticking):
    losses = itertools.chain([1.0, 1.7, 1.5, 1.4, 1.3, 1.2, 1.1], itertools.repeat(0.7))
    history = Regression().fit(Budget(30, seconds=1e6), held_out=lambda steps: next(losses))
    assert history.rate == pytest.approx(0.05 / 3) and history.best_loss == 0.7 and history.steps < 400


def test_after_a_loss_that_is_not_finite_training_goes_on_more_gently():
    problem, calls = Regression(), itertools.count()
    history = problem.fit(Budget(90), loss=lambda batch: problem.loss(batch) * (np.nan if next(calls) == 20 else 1))
    assert history.rate == pytest.approx(0.05 / 3) and not history.diverged
    assert problem.held_out() < history.rounds[0].losses[0]


def test_running_out_of_memory_leaves_no_gradient_behind_and_is_not_divergence():
    """The failed pass has already added to the gradients."""
    problem, calm = Regression(), Regression()

    def cramped(batch):
        if len(batch["rows"]) > 2:
            (1e6 * problem.loss(batch)).backward()
            problem.random.bit_generator.state = Regression().random.bit_generator.state
            raise torch.OutOfMemoryError("CUDA out of memory")
        return problem.loss(batch)

    history = problem.fit(Budget(12), loss=cramped)
    calm.batches.piece_size = 2
    calm.fit(Budget(12))
    assert history.rate == 0.05 and torch.equal(problem.network.weight, calm.network.weight)


def test_too_little_memory_for_one_sample_is_an_error():
    def full(batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(InputError, match="too little memory"):
        Regression().fit(Budget(3), loss=full)


def interrupt(share):
    if share >= 0.5:
        raise KeyboardInterrupt


def test_a_training_goes_on_from_its_checkpoint_to_the_same_weights(monkeypatch):
    monkeypatch.setattr(Checkpoint, "due", True)
    whole, stopped, resumed, shares = Regression(), Regression(), Regression(), []
    whole.fit(Budget(30))
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(Budget(30), checkpoint=Checkpoint("line"), advance=interrupt)
    assert stopped.held_out() < Regression().held_out()
    history = resumed.fit(Budget(30), checkpoint=Checkpoint("line"), advance=shares.append)
    assert (history.steps, len(shares)) == (30, 15) and torch.equal(resumed.network.weight, whole.network.weight)
    assert not Checkpoint("line").path.exists()


@pytest.mark.parametrize("kept_bytes", [0, 10, 700])
def test_a_damaged_checkpoint_is_as_none(kept_bytes):
    checkpoint = Checkpoint("cut")
    checkpoint.save({"weights": POINTS})
    assert not checkpoint.due
    checkpoint.path.write_bytes(checkpoint.path.read_bytes()[:kept_bytes])
    assert checkpoint.load() is None
