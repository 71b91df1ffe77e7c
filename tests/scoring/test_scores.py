"""Scores are pinned: those in users' journals are ranked together with new ones."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from compressnas.scoring.rmi import RmiBatch, RmiScore, gram
from compressnas.scoring.training import TrainedScore
from compressnas.spaces.family import Recipe

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    """Only some CPUs compute in bfloat16."""
    for module in ("rmi", "training"):
        monkeypatch.setattr(f"compressnas.scoring.{module}.mixed_precision", lambda device: nullcontext())


@pytest.fixture
def images(random):
    return torch.from_numpy(random.standard_normal((12, 3, 8, 8), np.float32))


def rmi_score(images, width, recipe):
    torch.manual_seed(0)
    stages = [
        nn.Sequential(nn.Conv2d(inputs, width, 3, stride, 1), nn.BatchNorm2d(width), nn.Tanh())
        for inputs, stride in ((3, 1), (width, 2), (width, 2))
    ]
    network = nn.Sequential(*stages, nn.Sequential(nn.Flatten(), nn.Linear(4 * width, 4)))
    grams = [gram(F.avg_pool2d(images, size).tanh()) for size in (1, 2, 4)]
    return RmiScore(RmiBatch(images, torch.arange(12) % 4, grams), recipe)(network, CPU)


@pytest.mark.parametrize(
    ("width", "cosine", "expected"),
    [(4, False, -0.214724), (4, True, -0.260823), (12, False, -0.103481), (12, True, -0.150523)],
)
def test_rmi_scores_are_those_of_the_first_release(images, width, cosine, expected):
    assert rmi_score(images, width, Recipe(steps=12, cosine=cosine)) == pytest.approx(expected, rel=1e-3)


def test_an_rmi_score_for_each_weight(images):
    assert rmi_score(images, 4, Recipe(steps=12, per_weight=True)) == pytest.approx(-0.214724 / 500e-6, rel=1e-3)


def test_an_rmi_score_that_diverges_is_none_at_all(images):
    assert not np.isfinite(rmi_score(images, 4, Recipe(steps=12, rate=1e30)))


def test_a_trained_score_is_that_of_the_first_release(images, random):
    tokens = torch.from_numpy(random.integers(0, 5, (40, 6)))
    torch.manual_seed(0)
    network = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 5))
    score = TrainedScore((tokens[:32], tokens[:32]), (tokens[32:], tokens[32:]), 20)
    assert score(network, CPU) == pytest.approx(-1.737371, rel=1e-3)
