"""Work on a graph grows with its size, not with the square. Calls are counted, since times are not steady."""

import cProfile
import pstats

import pytest
from graphs import Builder

from compressnas.core.model import load_model
from compressnas.graph import nodes, structure


def calls_to_analyse(blocks):
    """The nodes have no names, and each sum holds all the earlier ones."""
    b = Builder()
    total = x = b.input("x", [1, 4])
    for _ in range(blocks):
        total = b.Add(b.Tanh(total), b.dense(x, 4, 4))
    proto = b.model(y=total)
    with cProfile.Profile() as profile:
        loaded = load_model(proto)
        structure.residual_branches(loaded.model, loaded.seen)
    assert len({node.name for node in loaded.model.graph}) == len(loaded.model.graph)
    return pstats.Stats(profile).total_calls


def test_four_times_the_nodes_take_four_times_the_calls(monkeypatch):
    monkeypatch.setattr(structure, "MAX_BRANCH_NODES", 20)
    calls_to_analyse(1)  # It pays for the imports.
    assert calls_to_analyse(160) / calls_to_analyse(40) == pytest.approx(4, rel=0.1)


def test_naming_goes_on_from_the_last_number():
    b = Builder()
    graph = load_model(b.model(y=b.Relu(b.input("x", [1])))).model.graph
    names = [nodes.fresh_name(graph, hint) for hint in ("a", "a_2", "a", "a", "a_1")]
    assert names == ["a", "a_2", "a_1", "a_3", "a_1_1"]
