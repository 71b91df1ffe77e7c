"""The canonical graph of a streaming model has fewer nodes, and computes the same."""

import numpy as np
import pytest
from graphs import Builder, ints

from compressnas.channels.slicing import cut
from compressnas.core.model import load_model
from compressnas.graph.nodes import rewrites
from compressnas.graph.runtime import open_session
from compressnas.graph.storage import to_bytes

WIDTH = 10


def cell(b, x, h, c):
    """As PyTorch exports `LSTMCell`. Returns the states and one gate."""
    products = (b.Gemm(v, b.weights(4 * WIDTH, WIDTH), b.weights(4 * WIDTH), transB=1) for v in (h, x))
    entry, forget, candidate, leave = b.Split(b.Add(*products), axis=1, outputs=4)
    leave = b.Sigmoid(leave)
    c = b.Add(b.Mul(b.Sigmoid(forget), c), b.Mul(b.Sigmoid(entry), b.Tanh(candidate)))
    return b.Mul(leave, b.Tanh(c)), c, leave


def stack(layers, reads_gate=False):
    b = Builder(opset=16)
    x = b.Tanh(b.dense(b.input("frame", ["batch", 4]), 4, WIDTH))
    state = b.input("state", [2 * layers, "batch", WIDTH])
    returned = []
    for layer in range(layers):
        x, c, gate = cell(b, x, *(b.Gather(state, np.int64(2 * layer + part)) for part in (0, 1)))
        returned += [b.Unsqueeze(x, ints(0)), b.Unsqueeze(c, ints(0))]
    out = b.dense(b.Add(x, gate) if reads_gate else x, WIDTH, 3)
    return load_model(b.model(out=out, next_state=b.Concat(*returned, axis=0)))


def operators(loaded):
    return [node.op_type for node in loaded.model.graph if node.op_type != "Identity"]


def assert_same(loaded, random):
    feed = {
        spec.name: random.normal(size=[size or 3 for size in spec.dims]).astype(np.float32)
        for spec in loaded.interface.inputs
    }
    for ours, theirs in zip(open_session(to_bytes(loaded.model)).run(None, feed), loaded.run(feed), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
    return feed


@pytest.mark.parametrize("layers", [1, 2])
def test_a_written_out_lstm_cell_becomes_the_operator(layers, random):
    loaded = stack(layers)
    assert operators(loaded).count("LSTM") == layers and "Sigmoid" not in operators(loaded)
    assert [change[1:] for change in rewrites(loaded.model.graph)] == [("cell", "LSTM")] * layers
    feed = assert_same(loaded, random)
    (hidden,) = (group for group in loaded.coupling.groups if group.producers[0].endswith("LSTM"))
    cut(loaded.model, loaded.coupling, hidden.units[:4])
    state = open_session(to_bytes(loaded.model)).run(["next_state"], feed)[0]
    assert state.shape == feed["state"].shape and state.any((0, 1)).sum() == WIDTH - 4


def test_a_cell_whose_gate_is_read_elsewhere_stays(random):
    loaded = stack(1, reads_gate=True)
    assert "LSTM" not in operators(loaded)
    assert_same(loaded, random)


@pytest.mark.parametrize("outputs", [1, 5])
def test_a_convolution_of_one_position_becomes_a_product(outputs, random):
    b = Builder(opset=16)
    x = b.Relu(b.Unsqueeze(b.input("rows", ["batch", WIDTH]), ints(-1)))
    x = b.Sigmoid(b.conv(x, WIDTH, outputs, k=1, dims=1, relu=False))
    if outputs == 1:
        x = b.Unsqueeze(b.ReduceMean(b.Squeeze(x, ints(1)), axes=[1], keepdims=0), ints(1))
    else:
        x = b.ReduceMean(x, axes=[-1], keepdims=0)
    loaded = load_model(b.model(out=x))
    assert operators(loaded) == ["Relu", "Gemm", "Sigmoid"]
    assert_same(loaded, random)


def test_a_mean_over_a_dynamic_axis_stays_though_the_timed_input_has_one_position(random):
    b = Builder(opset=16)
    x = b.conv(b.input("wave", ["batch", 2, "time"]), 2, WIDTH, dims=1)
    loaded = load_model(b.model(out=b.ReduceMean(x, axes=[2], keepdims=0)), shapes={"wave": [1, 2, 1]})
    assert "ReduceMean" in operators(loaded)
    assert_same(loaded, random)


@pytest.mark.parametrize(("second", "powers"), [(2, 1), (4, 2)])
def test_the_halves_of_a_spectrum_are_squared_at_once(second, powers, random):
    b = Builder(opset=16)
    x = b.conv(b.input("wave", ["batch", 1, "time"]), 1, 2 * WIDTH, dims=1, relu=False)
    halves = (b.Cast(b.Slice(x, ints(start), ints(start + WIDTH), ints(1)), to=1) for start in (0, WIDTH))
    x = b.Add(*(b.Pow(half, np.float32(power)) for half, power in zip(halves, (2, second), strict=True)))
    loaded = load_model(b.model(out=b.conv(b.Sqrt(x), WIDTH, 3, dims=1)))
    assert operators(loaded).count("Pow") == powers
    assert [len(group.units) for group in loaded.coupling.groups] == [WIDTH]
    assert_same(loaded, random)
