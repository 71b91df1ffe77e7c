"""Float graphs in int8 and fp16."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from detectors import anchor_free, squares
from graphs import PATTERNS, REPORTED, Builder
from onnxruntime import InferenceSession
from onnxruntime.quantization import QDQQuantizer
from planning import prepared

from compressnas.core.model import load_model
from compressnas.execution.network import Network
from compressnas.graph.linear import linear
from compressnas.graph.nodes import operator
from compressnas.graph.runtime import open_session, session_options
from compressnas.graph.storage import from_bytes
from compressnas.precision.calibration import calibrate
from compressnas.precision.lower import lowered
from compressnas.precision.rounding import round_weights


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", [name for name in PATTERNS if name != "half_precision"])
def test_the_indexed_quantiser_writes_what_the_stock_one_does(name, symmetric, monkeypatch):
    model = load_model(PATTERNS[name]()[0]).model
    ours = lowered(model, "int8", set(), symmetric=symmetric)
    monkeypatch.setattr("compressnas.precision.int8.IndexedQuantiser", QDQQuantizer)
    assert ours == lowered(model, "int8", set(), symmetric=symmetric)


def test_rounding_with_feedback_stays_on_the_grid_and_beats_plain_rounding(random):
    b = Builder()
    layer = linear(ir.from_proto(b.model(y=b.Conv(b.input("x", [1, 24, 9, 9]), b.weights(16, 24, 3, 3)))).graph[0])
    mixed = np.einsum("nkhw,kc->nchw", random.normal(size=(20, 6, 9, 9)), random.normal(size=(6, 24)))
    x = torch.tensor(mixed + 0.1 * random.normal(size=mixed.shape) + 2, dtype=torch.float32)
    rows, exact = x.movedim(1, -1).flatten(0, 2).numpy(), layer.kernel
    steps = np.abs(exact).max((1, 2, 3), keepdims=True) / 64
    round_weights(layer, rows.mean(0), np.cov(rows.T), levels=64)
    np.testing.assert_allclose(layer.kernel / steps, np.round(layer.kernel / steps), atol=1e-3)
    np.testing.assert_allclose(np.abs(layer.kernel / steps).max((1, 2, 3)), 64, rtol=1e-5)

    def error(kernel, bias):
        return torch.conv2d(x, torch.tensor(kernel - exact), torch.tensor(bias)).square().mean()

    assert error(layer.kernel, layer.bias) < 0.5 * error(np.round(exact / steps) * steps, np.zeros(16, np.float32))


@pytest.mark.parametrize("sign", [1, -1])
def test_calibration_keeps_the_peak_of_a_lone_sample(random, sign):
    b = Builder()
    model = load_model(b.model(y=b.conv(b.input("x", ["batch", 3, 96, 96]), 3, 4))).model
    images = random.uniform(-1, 1, (48, 3, 96, 96)).astype(np.float32)
    images[7, 1, 40, 40] = 5 * sign
    bounds = calibrate(Network(model), [{"x": images}]).ranges["x"]
    assert max(sign * bound for bound in bounds) > 4


def test_the_runtime_keeps_an_excepted_layer_in_float(tmp_path):
    loaded = load_model(PATTERNS["resnet"]()[0])
    options = session_options(threads=1)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    InferenceSession(lowered(loaded.model, "int8", set(loaded.layers[1].members)), options)
    operators = [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node]
    assert operators.count("QLinearConv") == 6
    assert operators.count("Conv") + operators.count("FusedConv") == 1


def test_fp16_keeps_the_float32_interface():
    loaded, _, _ = prepared("resnet", [])
    content = lowered(loaded.model, "fp16", set())
    assert len(content) < 0.6 * len(loaded.content)
    exact, half = (open_session(file).run(None, loaded.feed)[0] for file in (loaded.content, content))
    assert half.dtype == np.float32
    np.testing.assert_allclose(half, exact, atol=0.02 * np.abs(exact).max())


@pytest.mark.parametrize("name", REPORTED)
def test_awkward_graphs_load_in_every_precision(name):
    loaded = load_model(REPORTED[name]()[0])
    expected = open_session(loaded.content).run(None, loaded.feed)
    for precision, symmetric in (("int8", False), ("int8", True), ("fp16", False)):
        found = open_session(lowered(loaded.model, precision, set(), symmetric=symmetric)).run(None, loaded.feed)
        assert list(map(type, found)) == list(map(type, expected))


def test_a_time_major_model_opens_in_fp16():
    loaded = load_model(PATTERNS["crnn"]()[0])
    exact, half = (
        open_session(c).run(None, loaded.feed)[0] for c in (loaded.content, lowered(loaded.model, "fp16", set()))
    )
    np.testing.assert_allclose(half, exact, atol=0.01)


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_detectors_decoding_stays_in_float(symmetric):
    loaded = load_model(anchor_free(), squares(8)[0])
    model = from_bytes(lowered(loaded.model, "int8", set(), symmetric=symmetric))
    decoding = [node for node in model.graph if node.op_type in ("Softmax", "Split", "Sub", "Div")]
    decoding.append([node for node in model.graph if node.op_type == "Conv"][-1])
    assert "DequantizeLinear" in map(operator, model.graph)
    assert "DequantizeLinear" not in {operator(value.producer()) for node in decoding for value in node.inputs}


def int8_error(model, calibration, feed, saturating=False):
    contents = lowered(model, None, set()), lowered(model, "int8", set(), calibration, saturating)
    exact, rounded = (open_session(content).run(None, feed)[0] for content in contents)
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def test_no_int8_steps_are_spent_where_silu_is_flat(random):
    b = Builder()
    x = b.Conv(b.input("x", ["batch", 4, 8, 8]), b.weights(8, 4, 1, 1), np.float32([-200] + [0] * 7))
    model = load_model(b.model(y=b.conv(b.Mul(x, b.Sigmoid(x)), 8, 4, relu=False))).model
    feed = {"x": random.normal(size=(32, 4, 8, 8)).astype(np.float32)}
    assert int8_error(model, calibrate(Network(model), [feed]), feed, saturating=True) < 0.05


def test_small_channels_survive_around_a_depthwise_layer(random):
    b = Builder()
    sizes = np.logspace(0, 2.3, 16, dtype=np.float32).reshape(16, 1, 1, 1)
    x = b.Relu(b.Conv(b.input("x", ["batch", 4, 8, 8]), sizes * b.weights(16, 4, 1, 1)))
    x = b.Relu(b.Conv(x, b.weights(16, 1, 3, 3) / sizes, group=16))
    model = load_model(b.model(y=b.conv(x, 16, 4, k=1, relu=False))).model
    feed = {"x": random.normal(size=(32, 4, 8, 8)).astype(np.float32)}
    assert int8_error(model, calibrate(Network(model), [feed]), feed, saturating=True) < 0.05


def test_pixels_do_not_overflow_a_saturating_processor(random):
    b = Builder()
    x = b.Conv(b.input("x", ["batch", 3, 8, 8]), np.ones((8, 3, 3, 3), np.float32))
    model = load_model(b.model(y=x)).model
    feed = {"x": random.uniform(0.5, 1, (8, 3, 8, 8)).astype(np.float32)}
    calibration = calibrate(Network(model), [feed])
    content = from_bytes(lowered(model, "int8", set(), calibration, saturating=True))
    kernels = [value.const_value.numpy() for value in content.graph.initializers.values() if len(value.shape) == 4]
    assert [np.abs(kernel).max() for kernel in kernels] == [64]
    assert int8_error(model, calibration, feed, saturating=True) < 0.02
