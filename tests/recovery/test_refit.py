"""The layer-by-layer refit."""

import pytest
from planning import at_share, divergence, prepared

from compressnas.compression.damage import analyse
from compressnas.recovery.refit import Refit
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
    student = plans.student(at_share(plans, 0.4, lever), analyse(plans, teacher, 1, 0, lambda share: None))
    cut = divergence(teacher, student)
    Refit(student, teacher, Augmenter(teacher, 0), 0).run(240)
    assert divergence(teacher, student) < 0.8 * cut
