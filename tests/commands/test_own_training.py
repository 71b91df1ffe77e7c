"""`compress(..., train=function)`."""

import copy
import time

import numpy as np
import pytest
import torch
from planning import prepared

import compressnas
from compressnas.core.clock import Clock
from compressnas.errors import InputError
from compressnas.execution.module import GraphModule
from compressnas.recovery.handover import trained_by


def compress(digits, train, **options):
    options = {"speedup": 1.3, "levers": "width,precision", "time_limit": 8} | options
    return compressnas.compress(digits / "model.onnx", digits / "samples.npz", train=train, **options)


def test_what_comes_back_is_lowered_and_verified(digits):
    handed = []

    def nudge(module):
        with torch.no_grad():
            for weight in module.parameters():
                weight *= 1.001
        handed.append(copy.deepcopy(module))
        return module

    result = compress(digits, nudge, min_fidelity=0.5)
    assert result.status == "met" and result.speedup >= 1.3
    torch.testing.assert_close(result.module().state_dict(), handed[-1].state_dict())


def test_a_model_that_the_function_ruins_is_missed(digits):
    def ruin(module):
        for weight in module.parameters():
            torch.nn.init.normal_(weight, std=0.1)

    result = compress(digits, ruin)
    assert result.status == "missed" and result.fidelity < 0.5


def test_bad_uses_are_refused_before_any_work(digits):
    with pytest.raises(InputError, match="train is a str"):
        compress(digits, "train.py")
    with pytest.raises(InputError, match="needs a latency goal"):
        compress(digits, print, speedup=None, max_drop=1)


def spoil(module):
    next(module.parameters()).data.fill_(np.nan)


def reshape(module):
    weight = next(module.parameters())
    weight.data = weight.data[:1]


@pytest.mark.parametrize(
    ("train", "message"), [(lambda module: 0.93, "returned a float"), (spoil, "NaN"), (reshape, "size mismatch")]
)
def test_what_cannot_be_shipped_is_named(train, message):
    with pytest.raises(InputError, match=message):
        trained_by(train, prepared("resnet", [])[0].model, None)


def test_a_wrapped_copy_in_another_type_will_do():
    def train(module):
        twin = copy.deepcopy(module).double()
        next(twin.parameters()).data.fill_(0.25)
        return torch.nn.Sequential(twin)

    model = prepared("resnet", [])[0].model
    trained, original = (next(GraphModule(x).parameters()) for x in (trained_by(train, model, None), model))
    assert (trained == 0.25).all() and trained.dtype == torch.float32 and not (original == 0.25).any()


def test_a_pause_is_not_counted(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    clock = Clock(10, False)
    with clock.paused():
        now[0] += 3600
    now[0] += 4
    assert (clock.left, clock.total) == (6, 3604)
