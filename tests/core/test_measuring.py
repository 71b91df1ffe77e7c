"""The final timing of a file."""

import numpy as np
from scripted import Scripted

from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer


def test_an_unsteady_pass_gets_a_longer_look():
    ratios = iter([1.6, 2.05, 2.5, *[1.9] * 5])
    device = Scripted(lambda jobs: np.array([[next(ratios), 1.0]] * 9))
    assert Measurer(device).compare(b"", b"", {}, Goal(speedup=2), 1).speedup.value == 1.9
