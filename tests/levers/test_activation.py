"""Smooth activations are recognised however they are spelled, and become ReLU."""

import numpy as np
import pytest
from graphs import Builder
from planning import analysed, divergence, planned

from compressnas.compression.plans import Plans
from compressnas.core.model import load_model
from compressnas.levers.base import Hardware
from compressnas.recovery.refit import Refit
from compressnas.training.augment import Augmenter

F = np.float32
SMOOTH = {
    "silu": lambda b, x: b.Mul(x, b.Sigmoid(x)),
    "gelu": lambda b, x: b.Gelu(x),
    "gelu by erf": lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, F(2**0.5))), F(1))), F(0.5)),
    "hardswish": lambda b, x: b.HardSwish(x),
    "hardswish by clip": lambda b, x: b.Div(b.Mul(x, b.Clip(b.Add(x, F(3)), F(0), F(6))), F(6)),
    "mish": lambda b, x: b.Mul(x, b.Tanh(b.Softplus(x))),
}
OTHERS = {
    "relu": lambda b, x: b.Relu(x),
    "tanh": lambda b, x: b.Tanh(x),
    "a gate that is read twice": lambda b, x: b.Concat(b.Mul(x, gate := b.Sigmoid(x)), gate, axis=2),
}


def network(*activations, scales=(1, 1)):
    b = Builder(opset=20)
    x = b.input("x", ["batch", 16, 6, 6])
    for activation, scale in zip(activations, scales, strict=False):
        x = activation(b, b.Conv(x, F(scale) * b.weights(16, 16, 1, 1)))
    return b.model(out=b.conv(x, 16, 4, k=1, relu=False)), b


@pytest.mark.parametrize("name", SMOOTH | OTHERS)
def test_only_a_smooth_kin_of_relu_is_swapped(name):
    plans = Plans(load_model(network((SMOOTH | OTHERS)[name])[0]), ["activation"], Hardware())
    assert not plans.dropped
    assert len(plans.choices) == (name in SMOOTH)
    if name in SMOOTH:
        model = plans.finished(plans.student(plans.everything.last, None))
        assert [node.op_type for node in model.graph] == ["Conv", "Relu", "Conv", "Identity"]


def test_a_swap_is_priced_near_what_it_costs_after_the_refit():
    proto, builder = network(SMOOTH["silu"], SMOOTH["silu"], scales=(1, 8))
    _, teacher, plans = planned(proto, builder.samples(200), ["activation"])
    findings = analysed(plans, teacher, 5)
    for choice, plan in enumerate(np.eye(2, dtype=int)):
        student = plans.student(plan, findings)
        Refit(student, teacher, Augmenter(teacher, 0), 0).run(120)
        assert 0.5 < findings["damage"][choice, 1] / divergence(teacher, student) < 2
