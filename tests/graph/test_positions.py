"""Layers whose output is read at one position run on that one."""

import numpy as np
import pytest
from graphs import Builder, ints

from compressnas.core.model import load_model
from compressnas.graph.runtime import open_session
from compressnas.graph.storage import to_bytes


def encoder(index, also_read=False):
    b = Builder()
    x = b.dense(b.input("x", ["batch", "tokens", 8], {"tokens": 8}), 8, 8)
    mixed = b.MatMul(b.Softmax(b.MatMul(x, b.Transpose(x, perm=[0, 2, 1]))), x)
    x = b.LayerNormalization(b.Add(x, b.dense(mixed, 8, 8)), b.weights(8))
    x = b.Add(x, b.dense(b.Relu(b.dense(x, 8, 16)), 16, 8))
    others = {"mean": b.ReduceMean(x, ints(1))} if also_read else {}
    return b.model(y=b.dense(b.Gather(x, np.array(index), axis=1), 8, 3), **others)


@pytest.mark.parametrize("index", [0, -1, [2]])
@pytest.mark.parametrize(("also_read", "positions"), [(False, [8, 1, 1, 1, 1]), (True, [8, 8, 8, 8, 1])])
def test_only_what_is_read_is_computed(index, also_read, positions, random):
    loaded = load_model(encoder(index, also_read), shapes={"x": (1, 8, 8)})
    assert [layer.positions for layer in loaded.layers if layer.operation == "MatMul"] == positions
    feed = {"x": random.normal(size=(3, 5, 8)).astype(np.float32)}
    for ours, theirs in zip(open_session(to_bytes(loaded.model)).run(None, feed), loaded.run(feed), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
