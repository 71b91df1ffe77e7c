"""What every kind of output must do."""

import numpy as np
import pytest
import torch
from outputs import EXAMPLES

from compressnas.quality.kinds.catalogue import KINDS
from compressnas.training.teacher import Teacher


@pytest.fixture(scope="module", params=EXAMPLES)
def case(request):
    return request.param, EXAMPLES[request.param](np.random.default_rng(0))


def test_every_kind_has_a_case():
    assert set(KINDS) == {*EXAMPLES, "state"}  # A state is judged through the other outputs, in test_judge.


def test_it_is_detected(case):
    name, model = case
    assert model.kinds == {"y": name}


def test_the_original_scores_one_and_is_shown_to(case):
    quality = case[1].assess()
    assert quality.fidelity == 1 and 0.9 < quality.bound(0.9) < 1


@pytest.mark.parametrize("fill", ["mean", "nan"])
def test_a_constant_or_broken_model_scores_zero(case, fill):
    model = case[1]
    constant = np.mean([run[0] for run in model.runs], axis=0) * (1 if fill == "mean" else np.nan)
    assert model.assess(lambda sample, y: constant).fidelity == pytest.approx(0, abs=1e-5)


def test_another_samples_output_scores_next_to_nothing(case):
    model = case[1]
    assert model.assess(lambda sample, y: model.runs[sample - 1]).fidelity < 0.15


def test_probes_estimate_the_divergence_and_the_loss_is_least_at_the_teacher(case):
    teacher = Teacher(case[1].loaded, torch.device("cpu"))
    (head,), random = teacher.heads, torch.Generator().manual_seed(0)
    feeds = [batch.feed for batch in teacher.samples.deployed(range(4))]
    theirs = torch.cat([teacher.network.run(feed)[head.value] for feed in feeds]).detach()
    change = 0.02 * theirs.abs().minimum((1 - theirs).abs()) * torch.randn(theirs.shape, generator=random)
    squares = [float((head.probe(theirs, 4, random) * change).sum() ** 2) / 4 for _ in range(600)]
    assert head.kind == case[0]
    assert np.mean(squares) == pytest.approx(float(head.divergence(theirs + change, theirs)), rel=0.25)
    assert float(head.loss(theirs, theirs)) == pytest.approx(0, abs=1e-6) and head.loss(theirs + 5 * change, theirs) > 0
