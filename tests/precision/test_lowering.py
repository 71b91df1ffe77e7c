"""Float graphs in int8 and fp16."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from graphs import PATTERNS, Builder
from onnxruntime.quantization import QDQQuantizer
from planning import prepared

from compressnas.core.model import load_model
from compressnas.devices.opening import open_device
from compressnas.execution.network import Network
from compressnas.graph.linear import linear
from compressnas.graph.runtime import open_session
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


def test_the_runtime_keeps_an_excepted_layer_in_float():
    loaded, _, _ = prepared("resnet", [])
    job = lowered(loaded.model, "int8", set(loaded.layers[1].members)), loaded.feed
    operators = [kernel.operator for kernel in open_device("local").profile(job, job)[0]]
    assert operators.count("QLinearConv") == 6
    assert operators.count("Conv") + operators.count("FusedConv") == 1


def test_fp16_keeps_the_float32_interface():
    loaded, _, _ = prepared("resnet", [])
    content = lowered(loaded.model, "fp16", set())
    assert len(content) < 0.6 * len(loaded.content)
    exact, half = (open_session(file).run(None, loaded.feed)[0] for file in (loaded.content, content))
    assert half.dtype == np.float32
    np.testing.assert_allclose(half, exact, atol=0.02 * np.abs(exact).max())
