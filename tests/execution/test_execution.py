import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from graphs import PATTERNS, Builder, random_network
from onnx.backend.test.case.node import collect_testcases

from compressnas.execution.network import Network, to_tensor
from compressnas.execution.registry import OPERATORS
from compressnas.graph.nodes import RANDOM
from compressnas.graph.runtime import RUNTIME_ERRORS, open_session

TYPES = ("float32", "float64", "int64", "int32", "bool")

with warnings.catch_warnings(action="ignore"):
    ALL_NODE_CASES = collect_testcases(None)
for case in ALL_NODE_CASES:
    case.data_sets = [
        [[onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in side] for side in data]
        for data in case.data_sets
    ]


def is_claimed(case):
    nodes = case.model.graph.node
    arrays = [array for data in case.data_sets for side in data for array in side]
    usual = all(isinstance(x, np.ndarray | np.generic) and x.dtype.name in TYPES for x in arrays)
    return (
        len(nodes) == 1
        and nodes[0].op_type in OPERATORS
        and not nodes[0].domain
        and usual
        and "training" not in case.name
    )


NODE_CASES = {op_type: [] for op_type in OPERATORS}
for case in filter(is_claimed, ALL_NODE_CASES):
    NODE_CASES[case.model.graph.node[0].op_type].append(case)


@pytest.mark.parametrize("op_type", [op_type for op_type in OPERATORS if op_type not in RANDOM])
def test_onnx_node_tests(op_type):
    """A form that the executor declines goes to ONNX Runtime, which is not under test here."""
    in_torch = 0
    for case in NODE_CASES[op_type]:
        network = Network(ir.from_proto(case.model))
        for inputs, expected in case.data_sets:
            try:
                values = network.run(dict(zip(network.input_names, inputs, strict=True)))
            except RUNTIME_ERRORS:
                assert network.steps[0].function is None, case.name
            if network.steps[0].function is not None:
                in_torch += 1
                for name, wanted in zip(network.output_names, expected, strict=True):
                    assert values[name].shape == wanted.shape, case.name
                    np.testing.assert_allclose(values[name].numpy(), wanted, rtol=1e-3, atol=1e-5, err_msg=case.name)
    assert in_torch


@pytest.mark.parametrize(
    ("op_type", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 2.0, "scale": 3.0}, 2, 3),
        ("RandomUniformLike", {"low": 1.0, "high": 4.0}, 2.5, 0.75**0.5),
        ("RandomNormal", {"shape": [20_000], "scale": 2.0, "mean": 3.0}, 3, 2),
        ("RandomUniform", {"shape": [20_000]}, 0.5, 12**-0.5),
        ("Bernoulli", {}, 0.2, 0.4),
    ],
)
def test_random_operators_draw_from_their_distribution(op_type, attributes, mean, deviation):
    b = Builder()
    x = b.input("x", [20_000])
    draw = getattr(b, op_type)
    network = Network(ir.from_proto(b.model(y=draw(**attributes) if "shape" in attributes else draw(x, **attributes))))
    torch.manual_seed(0)
    drawn = network(torch.full([20_000], 0.2))
    assert network.steps[0].function is not None
    assert (drawn.mean().item(), drawn.std().item()) == pytest.approx((mean, deviation), rel=0.04)


@pytest.mark.parametrize("name", [*PATTERNS, *range(10)])
def test_agrees_with_onnx_runtime(name):
    proto, builder = PATTERNS[name]() if name in PATTERNS else random_network(name)
    feed = builder.feed()
    network = Network(ir.from_proto(proto))
    values = network.run(feed)
    for output, wanted in zip(
        network.output_names, open_session(proto.SerializeToString()).run(None, feed), strict=True
    ):
        tolerance = 5e-3 if builder.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(values[output].detach().numpy(), wanted, atol=tolerance * np.abs(wanted).max())


@pytest.mark.parametrize("name", ["resnet", "crnn", "gru_with_lengths", "fused_attention", "tied_language_model"])
def test_every_weight_gets_a_gradient(name):
    proto, builder = PATTERNS[name]()
    network = Network(ir.from_proto(proto))
    network(*map(to_tensor, builder.feed().values())).square().sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in network.parameters())


def test_no_gradient_crosses_an_operator_that_torch_lacks():
    proto, builder = PATTERNS["operator_without_a_rule"]()
    network = Network(ir.from_proto(proto))
    network(to_tensor(builder.feed()["image"])).sum().backward()
    assert [weight.grad is None for weight in network.parameters()] == [True] * 4 + [False] * 6
    assert network.opaque_inputs() == [next(node.input[0] for node in proto.graph.node if node.op_type == "LRN")]


def test_trained_weights_are_stored_in_the_model():
    proto, builder = PATTERNS["resnet"]()
    feed = builder.feed()
    network = Network(ir.from_proto(proto))
    with torch.no_grad():
        for weight in network.parameters():
            weight.mul_(0.9)
        expected = network(to_tensor(feed["image"])).numpy()
    network.store()
    stored = ir.to_proto(network.model)
    onnx.checker.check_model(stored)
    np.testing.assert_allclose(open_session(stored.SerializeToString()).run(None, feed)[0], expected, atol=1e-4)
