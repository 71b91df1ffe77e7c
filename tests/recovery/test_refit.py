"""The layer-by-layer refit."""

import numpy as np
import pytest
from graphs import Builder
from planning import analysed, at_share, divergence, planned, prepared

from compressnas.graph.linear import linear
from compressnas.recovery.refit import Refit
from compressnas.recovery.rescaling import rescale_scores
from compressnas.recovery.student import Student
from compressnas.training.augment import Augmenter


@pytest.mark.parametrize(
    ("name", "lever"),
    [
        ("resnet", "width"),
        ("resnet", "rank"),
        ("grouped", "width"),
        ("unet", "width"),
        ("crnn", "width"),
        ("gru_with_lengths", "width"),
    ],
)
def test_the_refit_alone_removes_much_of_the_damage(name, lever):
    _, teacher, plans = prepared(name, [lever], count=300)
    student = plans.student(at_share(plans, 0.4, lever), analysed(plans, teacher, 0.5))
    cut = divergence(teacher, student)
    Refit(student, teacher, Augmenter(teacher, 0), 0).run(240)
    assert divergence(teacher, student) < 0.8 * cut


@pytest.mark.parametrize("shared", [False, True])
def test_class_scores_are_rescaled_only_through_a_layer_that_nothing_else_reads(shared):
    b = Builder()
    scores = b.Gemm(b.input("x", ["batch", 8]), 3 * b.weights(8, 5), b.weights(5))
    others = {"angle": b.MatMul(scores, b.weights(5, 1))} if shared else {}
    loaded, teacher, _ = planned(b.model(classes=b.Softmax(scores), **others), b.samples(64), [])
    student = Student.of(loaded.model)
    layer = linear(student.model.graph[0])
    kernel = layer.kernel
    layer.write(0.6 * kernel, 0.6 * layer.bias)
    rescale_scores(student, teacher)
    np.testing.assert_allclose(layer.kernel, 0.6 * kernel if shared else kernel, rtol=0.03)


def test_a_student_that_stays_blank_too_often_writes_as_much_as_its_teacher_again():
    b = Builder()
    scores = b.Add(b.MatMul(b.input("x", ["batch", 40, 8]), 3 * b.weights(8, 6)), np.float32([4, 0, 0, 0, 0, 0]))
    loaded, teacher, _ = planned(b.model(text=b.Softmax(scores)), b.samples(400), [], outputs="ctc")
    student = Student.of(loaded.model)
    layer = linear(student.model.graph[0])
    layer.write(layer.kernel, np.float32([5, 0, 0, 0, 0, 0]))
    rescale_scores(student, teacher)
    assert layer.bias == pytest.approx([4, 0, 0, 0, 0, 0], abs=0.4)
