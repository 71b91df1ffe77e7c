"""Slicing equals masking: removing units gives what zeroing them at their readers gives."""

import numpy as np
import onnx_ir as ir
import pytest
from graphs import PATTERNS, random_network

from compressnas.channels.coupling import couple
from compressnas.channels.slicing import cut
from compressnas.graph import nodes
from compressnas.graph.canonical import canonicalise, tidy
from compressnas.graph.interface import interface
from compressnas.graph.runtime import open_session, trace
from compressnas.graph.storage import to_bytes


def analysed(proto, feed):
    original = ir.from_proto(proto)
    model = canonicalise(original, feed)
    return model, couple(model, trace(model, feed), interface(original).states)


def run(model, feed):
    return open_session(to_bytes(model), optimise=False).run(None, feed)


def masked(model, coupling, removed):
    model = nodes.copy(model)
    by_name = nodes.by_name(model)
    for reader in {reader for group in coupling.groups for reader in group.readers}:
        node = by_name[reader.node]
        index = 2 if reader.index is None else reader.index
        stays = ~np.isin(coupling.units[reader.value, reader.axis], removed)
        trailing = len(coupling.seen.shapes[reader.value]) - 1 - reader.axis
        mask = stays.reshape(-1, *[1] * trailing).astype(model.graph.outputs[0].dtype.numpy())
        node.replace_input_with(index, nodes.insert(node, "Mul", [node.inputs[index], mask]))
    return model


def check_slicing_equals_masking(proto, builder, random):
    feed = builder.feed()
    model, coupling = analysed(proto, feed)
    tolerance = 2e-2 if builder.dtype == np.float16 else 2e-4
    for ours, theirs in zip(run(model, feed), open_session(proto.SerializeToString()).run(None, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())
    removed = np.concatenate([random.permutation(g.units)[: random.integers(1, len(g.units))] for g in coupling.groups])
    sliced = nodes.copy(model)
    cut(sliced, coupling, removed)
    tidy(sliced)
    assert len(to_bytes(sliced)) < len(to_bytes(model))
    names = [value.name for value in model.graph.outputs]
    for name, ours, theirs in zip(names, run(sliced, feed), run(masked(model, coupling, removed), feed), strict=True):
        if name in coupling.states.values():
            theirs = theirs * ~np.isin(coupling.units[name, 2], removed)
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(name, random):
    check_slicing_equals_masking(*PATTERNS[name](), random)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed, random):
    check_slicing_equals_masking(*random_network(seed), random)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("resnet", [32, 32, 48, 48, 64]),  # The padded half of the last trunk is a group of its own.
        ("fused_attention", [4, 256]),
        ("crnn", [32, 48, 48]),  # One zero tensor starts both layers, and must not tie them.
        ("tied_language_model", [48, 128]),
        ("lowered_group_norm", [8, 64]),
        ("stateful_lstm", [160]),
        ("shared_weights", [48, 48]),
    ],
)
def test_group_sizes(name, sizes):
    proto, builder = PATTERNS[name]()
    assert sorted(len(group.units) for group in analysed(proto, builder.feed())[1].groups) == sizes


def test_an_operator_without_a_rule_freezes_its_channels_and_says_so():
    proto, builder = PATTERNS["operator_without_a_rule"]()
    _, coupling = analysed(proto, builder.feed())
    assert len(coupling.groups) == 3
    assert sum("LRN" in reason and "no channel rule" in reason for reason in coupling.frozen.values()) == 1


def test_dynamic_axes_stay_dynamic(random):
    proto, builder = PATTERNS["dynamic_axes"]()
    model, coupling = analysed(proto, builder.feed())
    cut(model, coupling, np.concatenate([group.units[:7] for group in coupling.groups]))
    feed = {
        name: random.normal(size=(3, channels, 9, 31)).astype(np.float32)
        for name, channels in (("image", 3), ("hint", 1))
    }
    assert run(model, feed)[0].shape == (3, 2, 9, 31)
