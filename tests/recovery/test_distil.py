"""Distillation: its choice of views, and what it does when things go wrong."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from planning import at_share, divergence, prepared

from compressnas.graph.storage import to_bytes
from compressnas.recovery.distil import Distiller
from compressnas.training.augment import MILD, STRONG, Augmenter


def test_distillation_that_diverges_keeps_the_starting_weights(monkeypatch):
    _, teacher, plans = prepared("resnet", ["width"])
    student = plans.student(at_share(plans, 0.3, "width"), None)
    before = to_bytes(student.model)

    def poison(self, *_):
        for weight in self.weights:
            weight.fill_(np.nan)

    monkeypatch.setattr("compressnas.training.optimiser._Stack.update", poison)
    Distiller(student, teacher, Augmenter(teacher, 0), 0).run(1)
    assert to_bytes(student.model) == before


def test_distillation_goes_on_in_smaller_pieces_when_memory_runs_out(monkeypatch):
    _, teacher, plans = prepared("resnet", ["width"])
    student = plans.student(at_share(plans, 0.5, "width"), None)
    before, loss = divergence(teacher, student), Distiller._loss

    def cramped(self, example):
        if any(len(values) > 4 for values in example.inputs.values()):
            raise torch.OutOfMemoryError
        return loss(self, example)

    monkeypatch.setattr(Distiller, "_loss", cramped)
    Distiller(student, teacher, Augmenter(teacher, 0), 0).run(3)
    assert divergence(teacher, student) < before


@pytest.mark.parametrize(("epochs", "photos", "views"), [(10, True, MILD), (200, True, STRONG), (200, False, MILD)])
def test_views_stray_far_only_for_photos_that_are_seen_often(monkeypatch, epochs, photos, views):
    _, teacher, plans = prepared("resnet", ["width"])
    monkeypatch.setattr(Augmenter, "has_photos", photos)
    teacher.heads = [replace(head, kind="classes") for head in teacher.heads]
    distiller = Distiller(plans.student(at_share(plans, 0.5, "width"), None), teacher, Augmenter(teacher, 0), 0)
    monkeypatch.setattr(distiller.trainer, "fit", lambda *_: None)
    distiller.run(epochs * 3.5 * teacher.seconds_per_sample * len(teacher.samples.fit))
    assert distiller.views == views
