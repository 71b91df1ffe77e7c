"""A Loop or Scan over a plain cell becomes the recurrent operator, a short one is unrolled, and the rest stay."""

import numpy as np
import pytest
from graphs import Builder, gru_cell, ints

from compressnas.channels.slicing import cut
from compressnas.compression.frozen import frozen_parts
from compressnas.core.model import load_model
from compressnas.graph.nodes import RECURRENT
from compressnas.graph.runtime import open_session
from compressnas.graph.storage import to_bytes

INPUTS = 6
HIDDEN = 10
ONE = np.float32(1)


def keras_gru(b, x, h):
    return [gru_cell(b, x, h, INPUTS, HIDDEN)]


def joined(b, x, h, gates):
    """One product of the frame and the state side by side."""
    weight = b.weights(gates * HIDDEN, INPUTS + HIDDEN)
    return b.Gemm(b.Concat(x, h, axis=1), weight, b.weights(gates * HIDDEN), transB=1)


def textbook_gru(b, x, h):
    """The reset comes before the product, and the update gate weighs the candidate."""
    reset, update = b.Split(b.Sigmoid(joined(b, x, h, 2)), axis=1, outputs=2)
    candidate = b.Tanh(joined(b, x, b.Mul(reset, h), 1))
    return [b.Add(h, b.Mul(update, b.Sub(candidate, h)))]


def torch_gru(b, x, h):
    """The reset gate scales a bias too."""
    from_input = b.Split(b.dense(x, INPUTS, 3 * HIDDEN), axis=1, outputs=3)
    from_state = b.Split(b.dense(h, HIDDEN, 3 * HIDDEN), axis=1, outputs=3)
    reset, update = (b.Sigmoid(b.Add(from_input[gate], from_state[gate])) for gate in (0, 1))
    candidate = b.Tanh(b.Add(from_input[2], b.Mul(reset, from_state[2])))
    return [b.Add(candidate, b.Mul(update, b.Sub(h, candidate)))]


def lstm(b, x, c, h, limit=None, peephole=False):
    entry, candidate, forget, leave = b.Split(joined(b, x, h, 4), axis=1, outputs=4)
    c = b.Add(b.Mul(c, b.Sigmoid(b.Add(forget, ONE))), b.Mul(b.Sigmoid(entry), b.Tanh(candidate)))
    if limit:
        c = b.Clip(c, np.float32(-limit), np.float32(limit))
    if peephole:
        leave = b.Add(leave, b.Mul(c, b.weights(HIDDEN)))
    return [c, b.Mul(b.Sigmoid(leave), b.Tanh(c))]


def clipped_lstm(b, x, c, h):
    """No short example reaches the limit."""
    return lstm(b, x, c, h, limit=50)


def peephole_lstm(b, x, c, h):
    return lstm(b, x, c, h, peephole=True)


def elman(b, x, h):
    return [b.Tanh(joined(b, x, h, 1))]


def leaky_gru(b, x, h):
    return [b.Mul(keras_gru(b, x, h)[0], np.float32(0.99))]


def state_count(cell):
    return 2 if "lstm" in cell.__name__ else 1


def body_of(body, cell, frame):
    """The next states, and a copy of h to stack."""
    states = cell(body, frame(), *(body.input(f"state{i}", ["batch", HIDDEN]) for i in range(state_count(cell))))
    return [*states, body.Identity(states[-1])]


def loop(b, cell, series, start, steps=None, stop=None):
    """It reads the batch-first series at the number of the step."""
    body = b.subgraph("body")
    step = body.input("step", [], dtype=np.int64)
    going = body.Identity(body.input("going", [], dtype=bool))
    results = body_of(body, cell, lambda: body.Gather(series, step, axis=1))
    graph = body.graph(going if stop is None else stop(body, results[-1]), *results)
    steps = b.Gather(b.Shape(series), np.int64(1)) if steps is None else steps
    return b.Loop(steps, np.bool_(True), *start, body=graph, outputs=len(results))


def short_loop(b, cell, series, start):
    return loop(b, cell, series, start, steps=np.int64(4))


def loop_that_stops_early(b, cell, series, start):
    return loop(b, cell, series, start, stop=lambda body, h: body.Less(body.ReduceMax(h, keepdims=0), np.float32(9)))


def while_loop(b, cell, series, start):
    """As TensorFlow's converter writes it: the loop carries its own counter, its bound and its sequence."""
    body = b.subgraph("body")
    body.input("step", [], dtype=np.int64)
    body.input("going", [], dtype=bool)
    time = body.input("time", [], dtype=np.int32)
    bound = body.input("bound", [], dtype=np.int32)
    frames = body.input("frames", ["steps", "batch", INPUTS])
    results = body_of(body, cell, lambda: body.Gather(frames, time))
    following = body.Add(time, np.int32(1))
    graph = body.graph(body.Less(following, bound), following, body.Identity(bound), body.Identity(frames), *results)
    carried = [np.int32(0), b.Cast(b.Gather(b.Shape(series), np.int64(1)), to=6), b.Transpose(series, perm=[1, 0, 2])]
    return b.Loop(np.int64(2**62), np.bool_(True), *carried, *start, body=graph, outputs=3 + len(results))[3:]


def scan(b, cell, series, start, backwards=0):
    body = b.subgraph("body")
    results = body_of(body, cell, lambda: "frame")
    body.input("frame", ["batch", INPUTS])
    layout = {"scan_input_axes": [1], "scan_output_axes": [1], "num_scan_inputs": 1}
    layout |= {"scan_input_directions": [backwards], "scan_output_directions": [backwards]}
    return b.Scan(*start, series, body=body.graph(*results), outputs=len(results), **layout)


def backward_scan(b, cell, series, start):
    return scan(b, cell, series, start, backwards=1)


def load(form, cell, opset=17, projected=False, steps="steps"):
    b = Builder(opset=opset)
    series = b.input("series", ["batch", steps, 4 if projected else INPUTS])
    if projected:
        series = b.dense(series, 4, INPUTS)
    rows = b.Concat(b.Slice(b.Shape(series), ints(0), ints(1)), ints(1), axis=0)
    start = [b.Expand(b.weights(1, HIDDEN), rows) for _ in range(state_count(cell))]
    *finals, stack = form(b, cell, series, start)
    model = b.model(every=b.dense(stack, HIDDEN, 3), last=b.dense(finals[0], HIDDEN, 3))
    return load_model(model, shapes={"series": [1, 5 if steps == "steps" else steps, 4 if projected else INPUTS]})


def operators(model):
    return [node.op_type for node in model.graph if node.op_type in (*RECURRENT, "Loop", "Scan")]


def assert_same_at_other_sizes(loaded, random):
    _, steps, width = loaded.interface.inputs[0].dims
    feed = {"series": random.normal(size=(3, steps or 9, width)).astype(np.float32)}
    expected = open_session(loaded.content).run(None, feed)
    for result, wanted in zip(open_session(to_bytes(loaded.model)).run(None, feed), expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-4)
    return feed


@pytest.mark.parametrize("form", [loop, short_loop, while_loop, scan, backward_scan])
@pytest.mark.parametrize(
    ("cell", "kind"), [(keras_gru, "GRU"), (textbook_gru, "GRU"), (torch_gru, "GRU"), (lstm, "LSTM"), (elman, "RNN")]
)
def test_a_plain_cell_becomes_its_operator_and_can_be_narrowed(form, cell, kind, random):
    loaded = load(form, cell)
    assert operators(loaded.model) == [kind]
    feed = assert_same_at_other_sizes(loaded, random)
    (group,) = loaded.coupling.groups
    assert len(group.units) == HIDDEN
    cut(loaded.model, loaded.coupling, group.units[:4])
    assert open_session(to_bytes(loaded.model)).run(["last"], feed)[0].shape == (3, 3)


@pytest.mark.parametrize("opset", [11, 17])
def test_input_weights_that_were_applied_ahead_join_the_operator(opset, random):
    loaded = load(while_loop, keras_gru, opset, projected=True)
    (layer,) = (node for node in loaded.model.graph if node.op_type == "GRU")
    assert layer.inputs[1].shape == (1, 3 * HIDDEN, 4)
    assert_same_at_other_sizes(loaded, random)


@pytest.mark.parametrize(
    ("form", "cell"), [(loop, clipped_lstm), (scan, peephole_lstm), (loop, leaky_gru), (loop_that_stops_early, elman)]
)
def test_any_other_loop_stays(form, cell, random):
    loaded = load(form, cell)
    assert operators(loaded.model) == operators(loaded.original)
    assert_same_at_other_sizes(loaded, random)


@pytest.mark.parametrize("form", [loop, short_loop, scan, backward_scan])
def test_a_short_loop_of_fixed_length_is_unrolled_and_can_be_narrowed(form, random):
    loaded = load(form, clipped_lstm, steps=6)
    assert operators(loaded.model) == []
    feed = assert_same_at_other_sizes(loaded, random)
    (group,) = loaded.coupling.groups
    cut(loaded.model, loaded.coupling, group.units[:4])
    matrices = [value.shape for value in loaded.model.graph.initializers.values() if value.shape[1:] == (INPUTS + 6,)]
    assert matrices == [(4 * 6, INPUTS + 6)]
    assert open_session(to_bytes(loaded.model)).run(["last"], feed)[0].shape == (3, 3)


def test_a_loop_that_counts_for_itself_is_unrolled(random):
    loaded = load(while_loop, leaky_gru, steps=6)
    assert operators(loaded.model) == []
    assert_same_at_other_sizes(loaded, random)


@pytest.mark.parametrize(
    ("form", "steps", "reason"),
    [(loop, "steps", "not fixed"), (loop_that_stops_early, 6, "not fixed"), (scan, 99, "over 600 nodes")],
)
def test_a_loop_that_stays_says_why(form, steps, reason, random):
    loaded = load(form, leaky_gru, steps=steps)
    assert any(reason in part["reason"] for part in frozen_parts(loaded, [0] * len(loaded.layers)))
    assert_same_at_other_sizes(loaded, random)


def test_a_loop_that_makes_the_models_outputs_keeps_their_names(random):
    b = Builder(opset=17)
    series = b.input("series", ["batch", "steps", INPUTS])
    loop(b, keras_gru, series, [b.ConstantOfShape(b.Concat(b.Shape(series, end=1), ints(HIDDEN), axis=0))])
    model = b.model()
    model.graph.output.extend(value for value in model.graph.value_info if value.name in model.graph.node[-1].output)
    loaded = load_model(model)
    assert operators(loaded.model) == ["GRU"]
    assert [value.name for value in loaded.model.graph.outputs] == list(model.graph.node[-1].output)
    assert_same_at_other_sizes(loaded, random)
