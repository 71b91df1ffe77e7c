"""Old opsets, labels, suppression, noise and loops pass through loading, slicing and execution."""

from functools import cache

import numpy as np
import onnx
import pytest
import torch
from graphs import REPORTED, Builder, ints

from compressnas.channels.slicing import cut
from compressnas.core.model import load_model
from compressnas.execution.network import Network, to_tensor
from compressnas.graph import nodes
from compressnas.graph.runtime import open_session
from compressnas.graph.storage import from_proto, to_bytes, to_proto
from compressnas.graph.structure import learned_outputs

NOISY = ["random_noise", "random_from_constants"]
STEADY = [name for name in REPORTED if name not in NOISY]


@cache
def loaded(name):
    return load_model(REPORTED[name]()[0])


def run(model, feed):
    return open_session(to_bytes(model)).run(None, feed)


def assert_same(ours, theirs):
    for result, expected in zip(ours, theirs, strict=True):
        if isinstance(expected, list):
            assert result == [pytest.approx(scores, abs=1e-5) for scores in expected]
        elif expected.dtype == object:
            assert result.tolist() == expected.tolist()
        else:
            assert expected.size
            np.testing.assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", STEADY)
def test_the_canonical_graph_and_the_network_compute_what_the_original_does(name):
    model, feed = loaded(name).model, loaded(name).feed
    assert len(feed) == 1
    expected = open_session(loaded(name).content).run(None, feed)
    assert_same(run(model, feed), expected)
    with torch.no_grad():
        outputs = Network(model)(*map(to_tensor, feed.values()))
    assert_same(outputs if isinstance(outputs, tuple) else [outputs], expected)


@pytest.mark.parametrize("name", REPORTED)
def test_a_sliced_graph_keeps_its_outputs_and_runs_at_opset_13(name):
    model, coupling = nodes.copy(loaded(name).model), loaded(name).coupling
    cut(model, coupling, np.concatenate([group.units[:3] for group in coupling.groups]))
    assert len(to_bytes(model)) < len(to_bytes(loaded(name).model))
    proto = to_proto(model)
    assert proto.graph.output == onnx.load_from_string(loaded(name).content).graph.output
    outputs = run(model, loaded(name).feed)
    if nodes.opset(model.graph) < 13:
        assert_same(run(from_proto(onnx.version_converter.convert_version(proto, 13)), loaded(name).feed), outputs)


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("zipmap_string_label", ["Softmax"]),
        ("zipmap_alone", ["Softmax"]),
        ("label_alone", ["Flatten"]),
        ("nms_in_graph", ["Sigmoid", "Transpose"]),
        ("anchors_from_shapes", ["Identity"]),
    ],
)
def test_the_scores_behind_a_decision_are_what_is_learned(name, operators):
    model = loaded(name).model
    makers = {value.name: node.op_type for node in model.graph for value in node.outputs}
    assert [makers[value] for value in learned_outputs(model, loaded(name).seen)] == operators


def test_a_thresholded_mask_is_learned_through_its_scores():
    b = Builder()
    scores = b.Sigmoid(b.conv(b.input("x", [1, 3, 4, 4]), 3, 1, relu=False))
    b.types["mask"] = onnx.TensorProto.UINT8
    model = load_model(b.model(mask=b.Cast(b.Greater(scores, np.float32(0.5)), to=onnx.TensorProto.UINT8)))
    assert learned_outputs(model.model, model.seen) == [scores]


@pytest.mark.parametrize("name", REPORTED)
def test_every_layer_gets_a_gradient_from_the_learned_outputs(name):
    model = loaded(name).model
    network = Network(model, learned_outputs(model, loaded(name).seen))
    values = network.run(loaded(name).feed)
    assert not network.opaque_inputs()
    sum(values[output].square().sum() for output in network.output_names).backward()
    assert all(weight.grad.abs().sum() > 0 for weight in network.parameters())


@pytest.mark.parametrize("name", NOISY)
def test_noise_stays_random(name):
    model, feed = loaded(name).model, loaded(name).feed
    drawing = [
        [node.op_type for node in graph if node.op_type in nodes.RANDOM]
        for graph in (model.graph, loaded(name).original.graph)
    ]
    assert drawing[0] == drawing[1]
    session, network = open_session(to_bytes(model)), Network(model)
    in_runtime = np.std([session.run(None, feed)[0] for _ in range(30)], axis=0).mean()
    in_torch = torch.stack([network.run(feed)["out"] for _ in range(30)]).std(0).mean().item()
    assert in_runtime > 0.01 and in_torch == pytest.approx(in_runtime, rel=0.2)


@pytest.mark.parametrize("name", NOISY)
def test_repeatable_noise_follows_the_sample_through_any_network(name, random):
    model = loaded(name).model
    first, second = ({"image": random.normal(size=(1, 3, 16, 16)).astype(np.float32)} for _ in range(2))
    whole, stepping = (Network(nodes.copy(model), repeatable_noise=True) for _ in range(2))
    values = stepping.start(first)
    for index in range(len(stepping.steps)):
        stepping.advance(values, index, index + 1)
    assert torch.equal(values["out"], whole.run(first)["out"])
    drawn = [step.outputs[0] for step in whole.steps if step.node.op_type in nodes.RANDOM]
    assert drawn and not any(torch.equal(*(whole.run(x, drawn)[value] for x in (first, second))) for value in drawn)


def test_repeatable_noise_is_the_same_in_any_batch(random):
    network = Network(loaded("random_noise").model, repeatable_noise=True)
    images = torch.from_numpy(random.normal(size=(3, 3, 16, 16)).astype(np.float32))
    together = network(images.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(together, torch.cat([network(image) for image in images.split(1)]))


def test_an_output_built_from_shapes_is_a_tensor_at_any_size():
    values = Network(loaded("anchors_from_shapes").model).run({"image": np.zeros((2, 3, 4, 6), np.float32)})
    assert torch.equal(values["anchors"], torch.tensor([[0.5, 1.5, 2.5]] * 2))


def test_sequences_and_shared_strings_pass_through():
    b = Builder()
    x = b.conv(b.input("x", [1, 3, 4, 4]), 3, 4, relu=False)
    piece = b.SequenceAt(b.SplitToSequence(x, ints(1, 3), axis=1), np.int64(1))
    names = b.constant(np.array(["a", "b", "\u00e7"], object))
    b.types = dict.fromkeys(["best", "worst"], onnx.TensorProto.STRING)
    best = b.Gather(b.Reshape(names, ints(-1)), b.ArgMax(piece, axis=1))
    model = load_model(b.model(best=best, worst=b.Gather(names, b.ArgMin(piece, axis=1))))
    assert_same(Network(model.model)(to_tensor(model.feed["x"])), run(model.original, model.feed))
