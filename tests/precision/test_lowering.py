"""Float graphs in int8 and fp16."""

import numpy as np
import onnx
import pytest
import torch
from detectors import anchor_free, squares
from graphs import PATTERNS, REPORTED, Builder
from onnxruntime import InferenceSession
from planning import prepared

from compressnas.core.model import load_model
from compressnas.execution.network import Network
from compressnas.graph.nodes import operator
from compressnas.graph.runtime import open_session, session_options
from compressnas.graph.storage import from_bytes, to_bytes
from compressnas.precision.calibration import calibrate
from compressnas.precision.equalising import equalise
from compressnas.precision.lower import lowered
from compressnas.precision.rounding import round_plainly, round_with_feedback, weight_steps
from compressnas.quality.heads import ValuesHead


def int8_error(model, calibration, feed, saturating=True):
    contents = lowered(model, None, set()), lowered(model, "int8", set(), calibration, saturating)
    exact, rounded = (open_session(content).run(None, feed)[0] for content in contents)
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def kernels_of(content, folder):
    """The operators that ONNX Runtime runs."""
    options = session_options(threads=1)
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    InferenceSession(content, options)
    return [node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node]


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", [name for name in PATTERNS if name != "half_precision"])
def test_int8_is_valid_and_stays_near_the_float_model(name, symmetric):
    loaded = load_model(PATTERNS[name]()[0])
    calibration = calibrate(Network(loaded.model), [loaded.feed])
    content = lowered(loaded.model, "int8", set(), calibration, saturating=True, symmetric=symmetric)
    onnx.checker.check_model(content)
    found = open_session(content, optimise=not symmetric).run(None, loaded.feed)
    for ours, exact in zip(found, loaded.run(loaded.feed), strict=True):
        if exact.dtype.kind == "f" and not loaded.selections:
            assert np.linalg.norm(ours - exact) <= 0.1 * np.linalg.norm(exact)


def test_rounding_with_feedback_beats_plain_rounding(random):
    exact = random.normal(size=(16, 80, 3, 3)).astype(np.float32)
    mixed = np.einsum("nkhw,kc->nchw", random.normal(size=(20, 6, 9, 9)), random.normal(size=(6, 80)))
    x = torch.tensor(mixed + 0.1 * random.normal(size=mixed.shape) + 2, dtype=torch.float32)
    rows, steps = x.movedim(1, -1).flatten(0, 2).numpy(), weight_steps(exact, saturating=False)

    def error(rounded):
        change = torch.tensor(rounded.integers * steps[:, None, None, None] - exact)
        return torch.conv2d(x, change, torch.zeros(16).add(torch.tensor(rounded.drift)).float()).square().mean()

    assert error(round_with_feedback(exact, steps, rows.mean(0), np.cov(rows.T))) < 0.5 * error(
        round_plainly(exact, steps)
    )


def test_no_two_neighbouring_weights_overflow_sixteen_bits(random):
    kernel = random.normal(size=(32, 24, 3, 3)).astype(np.float32)
    rows = np.moveaxis(round_plainly(kernel, weight_steps(kernel, saturating=True)).integers, 1, -1).reshape(32, -1)
    assert 255 * np.abs(rows[:, 1:].astype(int) + rows[:, :-1]).max() < 2**15
    assert np.abs(rows).max(1).mean() > 80  # Seven bits would leave 64.


SPELLINGS = {
    "gelu": lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, np.float32(2**0.5))), np.float32(1))), np.float32(0.5)),
    "hardswish": lambda b, x: b.HardSwish(x),
    "spelled hardswish": lambda b, x: b.Div(
        b.Mul(x, b.Clip(b.Add(x, np.float32(3)), np.float32(0), np.float32(6))), np.float32(6)
    ),
    "gate": lambda b, x: b.Mul(x, b.HardSigmoid(b.conv(b.GlobalAveragePool(x), 8, 8, k=1, relu=False))),
    "scaled": lambda b, x: b.Mul(b.Relu(x), np.float32(0.3)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_activations_run_in_integers(name, random, tmp_path):
    b = Builder()
    x = SPELLINGS[name](b, b.conv(b.input("x", ["batch", 4, 8, 8]), 4, 8, relu=False))
    model = load_model(b.model(y=b.conv(x, 8, 4, relu=False))).model
    feed = {"x": random.normal(size=(32, 4, 8, 8)).astype(np.float32)}
    calibration = calibrate(Network(model), [feed])
    kernels = kernels_of(lowered(model, "int8", set(), calibration), tmp_path)
    assert kernels.count("QuantizeLinear") == kernels.count("DequantizeLinear") == 1
    assert int8_error(model, calibration, feed) < 0.04


@pytest.mark.parametrize(("side", "blocks"), [(16, 1), (15, 0), ("side", 0)])
def test_a_stem_reads_blocks_where_every_size_is_even(side, blocks, random):
    b = Builder()
    y = b.Conv(b.input("x", ["batch", 3, side, side]), b.weights(8, 3, 6, 6), strides=[2, 2], pads=[2] * 4)
    feed = {"x": random.uniform(size=(8, 3, *[16 if blocks else 15] * 2)).astype(np.float32)}
    model = load_model(b.model(y=y), shapes={"x": feed["x"].shape}).model
    calibration = calibrate(Network(model), [feed])
    assert [node.op_type for node in from_bytes(lowered(model, "int8", set())).graph].count("SpaceToDepth") == blocks
    assert int8_error(model, calibration, feed) < 0.02


def test_a_large_table_is_stored_in_int8(random):
    b = Builder()
    table = (random.normal(size=(5000, 64)) * np.logspace(-2, 1, 5000)[:, None]).astype(np.float32)
    loaded = load_model(b.model(y=b.Gather(table, b.input("x", [1, 7], dtype=np.int64))))
    content = lowered(loaded.model, "int8", set())
    picks = np.array([[0, 1, 50, 700, 2500, 4999, -1]])
    errors = np.abs(open_session(content).run(None, {"x": picks})[0] - table[picks])
    assert len(content) < 0.3 * table.nbytes
    assert (errors.max(2) <= np.abs(table[picks]).max(2) / 253).all()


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
    operators = kernels_of(lowered(loaded.model, "int8", set(loaded.layers[1].members)), tmp_path)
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


def test_no_int8_steps_are_spent_where_silu_is_flat(random):
    b = Builder()
    x = b.Conv(b.input("x", ["batch", 4, 8, 8]), b.weights(8, 4, 1, 1), np.float32([-200] + [0] * 7))
    model = load_model(b.model(y=b.conv(b.Mul(x, b.Sigmoid(x)), 8, 4, relu=False))).model
    feed = {"x": random.normal(size=(32, 4, 8, 8)).astype(np.float32)}
    assert int8_error(model, calibrate(Network(model), [feed]), feed) < 0.05


def test_small_channels_survive_around_a_depthwise_layer(random):
    b = Builder()
    sizes = np.logspace(0, 2.3, 16, dtype=np.float32).reshape(16, 1, 1, 1)
    x = b.Relu(b.Conv(b.input("x", ["batch", 4, 8, 8]), sizes * b.weights(16, 4, 1, 1)))
    x = b.Relu(b.Conv(x, b.weights(16, 1, 3, 3) / sizes, group=16))
    model = load_model(b.model(y=b.conv(x, 16, 4, k=1, relu=False))).model
    feed = {"x": random.normal(size=(32, 4, 8, 8)).astype(np.float32)}
    assert int8_error(model, calibrate(Network(model), [feed]), feed) < 0.05


def test_pixels_do_not_overflow_a_saturating_processor(random):
    b = Builder()
    x = b.Conv(b.input("x", ["batch", 3, 8, 8]), np.ones((8, 3, 3, 3), np.float32))
    model = load_model(b.model(y=x)).model
    feed = {"x": random.uniform(0.5, 1, (8, 3, 8, 8)).astype(np.float32)}
    calibration = calibrate(Network(model), [feed])
    content = from_bytes(lowered(model, "int8", set(), calibration, saturating=True))
    kernels = [value.const_value.numpy() for value in content.graph.initializers.values() if len(value.shape) == 4]
    assert [np.abs(kernel).max() for kernel in kernels] == [64]
    assert int8_error(model, calibration, feed) < 0.02


def test_gains_pass_through_sums_and_gates_and_change_no_output(random):
    b = Builder()
    sizes = np.logspace(0, 2, 16, dtype=np.float32)
    stream = b.Conv(b.input("x", ["batch", 4, 8, 8]), sizes[:, None, None, None] * b.weights(16, 4, 1, 1))
    gate = b.Sigmoid(b.Conv(b.GlobalAveragePool(stream), b.weights(16, 16, 1, 1) / sizes[:, None, None]))
    y = b.Conv(b.Add(stream, b.Mul(stream, gate)), b.weights(4, 16, 1, 1) / sizes[:, None, None])
    loaded = load_model(b.model(y=y))
    feed = {"x": random.normal(size=(32, 4, 8, 8)).astype(np.float32)}
    calibration = calibrate(Network(loaded.model), [feed])
    assert int8_error(loaded.model, calibration, feed) < 0.04
    equalise(loaded.model, calibration.gains)
    np.testing.assert_allclose(open_session(to_bytes(loaded.model)).run(None, feed)[0], loaded.run(feed)[0], atol=1e-4)


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_activation_may_follow_a_sum(name, random):
    b = Builder()
    x = SPELLINGS[name](b, b.conv(b.input("x", ["batch", 4, 8, 8]), 4, 8, relu=False))
    x = SPELLINGS[name](b, b.Add(x, b.conv(x, 8, 8, relu=False)))
    model = load_model(b.model(y=b.conv(x, 8, 4, relu=False))).model
    feed = {"x": random.normal(size=(32, 4, 8, 8)).astype(np.float32)}
    assert int8_error(model, calibrate(Network(model), [feed]), feed) < 0.06


def test_layers_that_calibration_never_ran_stay_in_float(tmp_path):
    b = Builder()
    first = b.conv(b.input("x", [1, 4, 8, 8]), 4, 8, relu=False)
    loaded = load_model(b.model(y=b.conv(b.Relu(first), 8, 4)))
    content = lowered(loaded.model, "int8", set(), calibrate(Network(loaded.model, [first]), [loaded.feed]))
    assert kernels_of(content, tmp_path).count("QLinearConv") == 1


def test_a_range_leaves_out_peaks_that_no_output_depends_on(random):
    b = Builder()
    gains = np.float32([1, 1, 1, 1e-4]).reshape(1, 4, 1, 1)
    inner = b.Conv(b.input("x", ["batch", 4, 8, 8]), np.diag(np.float32([4, 4, 4, 40]))[:, :, None, None])
    model = load_model(b.model(y=b.Conv(b.Mul(inner, b.Sigmoid(inner)), gains * b.weights(3, 4, 1, 1)))).model
    feed = {"x": random.uniform(size=(32, 4, 8, 8)).astype(np.float32)}
    plain, probed = (calibrate(Network(model), [feed], heads) for heads in ((), [ValuesHead("y", "", np.ones(1))]))
    assert plain.ranges[inner][1] > 36 and probed.ranges[inner][1] < 18
    assert int8_error(model, probed, feed) < 0.7 * int8_error(model, plain, feed)
