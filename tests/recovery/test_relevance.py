"""Pricing and recovery follow the positions that the outputs depend on."""

import numpy as np
import pytest
import torch
from graphs import Builder, ints
from planning import analysed, divergence, planned

from compressnas.recovery.refit import Refit
from compressnas.recovery.relevance import weighted_by_use, weighted_draw
from compressnas.training.augment import Augmenter


def test_places_are_drawn_by_weight_and_never_without_one():
    random, weights = torch.Generator().manual_seed(0), torch.tensor([1.0, 0, 3])
    firsts = torch.cat([weighted_draw(weights, 1, random) for _ in range(1000)])
    assert firsts.bincount().tolist() == pytest.approx([250, 0, 750], abs=40)
    assert sorted(weighted_draw(weights, 3, random).tolist()) == [0, 2]


def test_a_feature_loss_leaves_unread_positions_alone():
    source = torch.ones(1, 4, 3, requires_grad=True)
    value = 1 * source
    (value[:, :2].sum() + 10 * weighted_by_use(value, -1).sum()).backward()
    assert source.grad[0, :, 0].tolist() == pytest.approx([21, 21, 0, 0])


def test_padding_neither_keeps_units_nor_bends_the_refit(random):
    """Real tokens vary in two directions, so a few units can serve them exactly. The padding is loud in all."""
    b = Builder()
    hidden = b.Add(b.dense(b.input("x", ["batch", 20, 24]), 24, 32), np.float32(50))
    tokens = b.Mul(b.dense(b.Relu(hidden), 32, 3), b.input("mask", ["batch", 20, 1]))
    proto = b.model(y=b.ReduceSum(tokens, ints(1), keepdims=0))
    mask = (np.arange(20)[:, None] < random.integers(2, 6, (200, 1, 1))).astype(np.float32)
    real = random.normal(size=(200, 20, 2)) @ random.normal(size=(2, 24))
    data = {"x": np.where(mask, real, 5 * random.normal(size=real.shape)).astype(np.float32), "mask": mask}
    _, teacher, plans = planned(proto, data, ["width"])
    findings = analysed(plans, teacher)
    student = plans.student(plans.everything.last, findings)
    Refit(student, teacher, Augmenter(teacher, 0), 0).run(160)
    assert findings["damage"].max() < 0.02 and divergence(teacher, student) < 1e-3
