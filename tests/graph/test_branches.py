"""The branch of an If that the samples take is shrunk, and every other input still gets the original's outputs."""

import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from graphs import Builder, ints

from compressnas.compression.changes import interface_notes
from compressnas.compression.frozen import frozen_parts
from compressnas.compression.plans import Plans
from compressnas.core.model import load_model
from compressnas.errors import InputError
from compressnas.execution.module import GraphModule
from compressnas.graph import nodes
from compressnas.graph.flow.guard import guard_of
from compressnas.graph.lifted import lifted
from compressnas.graph.runtime import open_session
from compressnas.levers.base import Hardware
from compressnas.precision.lower import lowered

COUNT = 12


def choose(b, condition, then, otherwise):
    """Both branches use the same names, as they may."""
    branches = {}
    for name, write in (("then_branch", then), ("else_branch", otherwise)):
        inner = b.subgraph(f"{b.prefix}{len(b.nodes)}in")
        branches[name] = inner.graph(write(inner))
    return b.If(condition, **branches)


def tower(b, x):
    return b.head(b.conv(x, 16, 32, dims=1), 32)


def by_rate(opset=16):
    """The branches share a layer ahead of them, and a weight."""
    b = Builder(opset=opset)
    x = b.conv(b.input("wave", ["batch", 2, "time"]), 2, 16, dims=1)
    shared = b.constant(b.weights(16, 16, 1))

    def network(inner):
        return tower(inner, inner.Softmax(inner.Conv(x, shared), axis=2) if opset < 13 else inner.Conv(x, shared))

    condition = b.Equal(b.input("rate", [], dtype=np.int64), np.int64(16000))
    return b.model(out=choose(b, condition, network, network))


def waves(rate=16000, length=8):
    wave = np.random.default_rng(0).normal(size=(COUNT, 2, length)).astype(np.float32)
    return {"wave": wave, "rate": np.broadcast_to(rate, COUNT)}


def feed_of(rate=16000, length=8):
    return {"wave": waves(length=length)["wave"][:3], "rate": np.array(rate)}


def run(content, feed):
    return open_session(content, threads=1).run(None, feed)[0]


def narrowest(loaded, precision=None):
    plans = Plans(loaded, ["width", "precision"], Hardware({"convolution": 8, "matrix": 8}, precision))
    return plans.skeleton(plans.everything.last)


def reasons(loaded):
    return [part["reason"] for part in frozen_parts(loaded, [0] * len(loaded.layers))]


def has_if(model):
    return any(node.op_type == "If" for node in model.graph)


def assert_shrunk_only_on(loaded, shrunk, others, precision=None):
    content = narrowest(loaded, precision)
    onnx.checker.check_model(content, full_check=True)
    assert np.abs(run(content, shrunk) - run(loaded.content, shrunk)).max() > 0.01
    for feed in others:
        np.testing.assert_allclose(run(content, feed), run(loaded.content, feed), atol=1e-6)
    for feed in (shrunk, *others):
        np.testing.assert_allclose(run(lowered(loaded.model, None, set()), feed), run(loaded.content, feed), atol=1e-5)
    return content


@pytest.mark.parametrize(("opset", "precision"), [(16, None), (16, "int8"), (11, "int8"), (16, "fp16")])
@pytest.mark.parametrize(("rate", "other"), [(16000, 8000), (8000, 16000)])
def test_the_other_branch_stays_as_it_was(opset, precision, rate, other):
    loaded = load_model(by_rate(opset), waves(rate))
    assert [len(group.units) for group in loaded.coupling.groups][-1] == 32
    after = onnx.load_from_string(assert_shrunk_only_on(loaded, feed_of(rate), [feed_of(other)], precision))
    before = onnx.load_from_string(loaded.content)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    (fallback,) = (entry.g for entry in after.graph.node[-1].attribute if entry.name == "else_branch")
    assert [node.op_type for node in fallback.node].count("Conv") == 3


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_lowered_result_is_read_as_its_float_layers(precision):
    loaded = load_model(by_rate(), waves())
    result = load_model(onnx.load_from_string(lowered(loaded.model, precision, set())), waves())
    model, found, low = lifted(result.original)
    layers = replace(result, original=model).layers
    assert [layer.signature() for layer in layers] == [layer.signature() for layer in loaded.layers]
    assert found == precision and layers[0].node.name in low


def test_the_report_says_where_it_is_faster():
    loaded = load_model(by_rate(), waves(8000))
    assert "'rate' is not 16000" in reasons(loaded)[-1]
    assert "faster where 'rate' is not 16000" in interface_notes(loaded, narrowest(loaded))[0]


def test_without_samples_a_scalar_is_what_the_model_asks_about():
    assert guard_of(load_model(by_rate()).model).words == "'rate' is 16000"


def test_a_result_can_be_shrunk_again_for_the_other_branch():
    first = narrowest(load_model(by_rate(), waves()))
    loaded = load_model(onnx.load_from_string(first), waves(8000))
    assert_shrunk_only_on(loaded, feed_of(8000), [feed_of()])


def test_one_sample_on_the_other_branch_keeps_the_if():
    loaded = load_model(by_rate(), waves([16000] * (COUNT - 1) + [8000]))
    assert has_if(loaded.model) and guard_of(loaded.model) is None
    assert any("do not all take one branch" in reason for reason in reasons(loaded))


def test_a_nested_condition_is_only_tested_where_the_outer_one_holds():
    b = Builder(opset=16)
    wave = b.input("wave", ["batch", 2, "time"])
    x = b.conv(wave, 2, 16, dims=1)
    rate = b.input("rate", [], dtype=np.int64)

    def by_table(inner):
        condition = inner.Gather(np.array([[True], [False]]), rate)  # It fails for any larger rate.
        return choose(inner, condition, lambda c: tower(c, x), lambda c: tower(c, x))

    model = b.model(out=choose(b, b.Less(rate, np.int64(2)), by_table, lambda c: tower(c, x)))
    assert_shrunk_only_on(load_model(model, waves(0)), feed_of(0), [feed_of(1), feed_of(8000)])


def by_inner_size(axis, size):
    """As PyTorch exports `squeeze`: the condition reads the shape of a layer's output."""
    b = Builder(opset=16)
    b.input("rate", [], dtype=np.int64)
    no_padding = b.ConstantOfShape(ints(6), value=onnx.numpy_helper.from_array(ints(0)))
    x = b.conv(b.Pad(b.input("wave", ["batch", 2, "time"]), no_padding), 2, 16, stride=2, dims=1)
    condition = b.Equal(b.Gather(b.Shape(x), ints(axis)), ints(size))
    return b.model(out=tower(b, choose(b, condition, lambda c: c.Identity(x), lambda c: c.Neg(x))))


def test_a_condition_on_a_fixed_size_needs_no_guard():
    loaded = load_model(by_inner_size(1, 16), waves())
    assert not has_if(loaded.model) and guard_of(loaded.model) is None
    assert_shrunk_only_on(loaded, feed_of(length=30), [])


def test_a_condition_on_a_dynamic_size_is_guarded_by_that_size_alone():
    loaded = load_model(by_inner_size(2, 4), waves())
    assert guard_of(loaded.model).words == "axis 2 of 'wave' has size 8"
    assert_shrunk_only_on(loaded, feed_of(), [feed_of(length=7), feed_of(length=30)])
    assert {feed["wave"].shape[2] for feed in loaded.resized_feeds} == {8}


def test_a_condition_on_a_size_that_varies_keeps_the_if():
    samples = [{name: array[0] for name, array in waves(length=length).items()} for length in range(8, 20)]
    loaded = load_model(by_inner_size(2, 4), samples)
    assert has_if(loaded.model) and any("sizes that vary" in reason for reason in reasons(loaded))


@pytest.mark.parametrize(("source", "reason"), [("state", "a state"), ("layer", "what the layers compute")])
def test_a_condition_that_the_samples_cannot_show_keeps_the_if(source, reason):
    b = Builder(opset=16)
    x = b.conv(b.input("wave", [1, 2, 8]), 2, 16, dims=1)
    state = b.input("state", [1, 10])
    condition = b.Less(b.ReduceMax(state if source == "state" else x, keepdims=0), np.float32(99))
    y = choose(b, condition, lambda c: tower(c, x), lambda c: tower(c, x))
    loaded = load_model(b.model(out=b.Relu(y), next_state=b.Add(y, state)), {"wave": waves()["wave"]})
    assert has_if(loaded.model) and any(reason in found for found in reasons(loaded))


def test_a_module_refuses_the_other_branch_and_exports_both():
    loaded = load_model(by_rate(), waves())
    module = pickle.loads(pickle.dumps(GraphModule(nodes.copy(loaded.model))))
    wave = torch.as_tensor(feed_of()["wave"])
    np.testing.assert_allclose(module(wave, torch.tensor(16000)).detach(), run(loaded.content, feed_of()), atol=1e-5)
    with pytest.raises(InputError, match="'rate' is 16000"):
        module(wave, rate=8000)
    np.testing.assert_array_equal(run(module.to_onnx(), feed_of(8000)), run(loaded.content, feed_of(8000)))
