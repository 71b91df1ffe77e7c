import re

import numpy as np
import pytest
from opening import everything, face, opened

from compressnas.graph.interface import Input, Interface
from compressnas.samples.labels import without_labels

X, Y = np.random.default_rng(0).normal(size=(20, 6)), np.arange(20) % 4
MASKS = np.random.default_rng(0).integers(3, size=(20, 5, 5))


@pytest.mark.parametrize("name", ["labels", "label", "Labels", "y", "Y", "target", "TARGETS"])
def test_labels_are_found_under_their_usual_names(name):
    samples = opened({"x": X, name: Y}, face(6))
    np.testing.assert_array_equal(everything(samples).labels, Y)
    assert not samples.notes and list(without_labels({"x": X[0], name: Y[0]}, 1)) == ["x"]


@pytest.mark.parametrize("states", [{}, {"h": "next_h"}])
def test_the_unnamed_array_after_the_inputs_holds_the_labels(tmp_path, states):
    np.savez(tmp_path / "a.npz", X, Y)
    inputs = tuple(Input(name, np.dtype(np.float32), (None, 6), 0) for name in ("x", *states))
    np.testing.assert_array_equal(everything(opened(tmp_path / "a.npz", Interface(inputs, (), states))).labels, Y)


def test_an_input_is_never_taken_for_labels():
    inputs = tuple(Input(name, np.dtype(np.float32), (None, 6), 0) for name in "xy")
    assert not opened({"x": X, "y": X}, Interface(inputs, (), {})).has_labels


@pytest.mark.parametrize(
    ("given", "classes"),
    [
        (np.eye(4)[Y], Y),
        (np.eye(4, dtype=bool)[Y], Y),
        (Y.astype(np.float16), Y),
        (np.moveaxis(np.eye(3)[MASKS], -1, 1), MASKS),
    ],
)
def test_one_hot_and_whole_floats_become_class_numbers(given, classes):
    samples = opened((X, given), face(6))
    batch = everything(samples)
    np.testing.assert_array_equal(batch.labels, classes, strict=True)
    np.testing.assert_array_equal(batch.given_labels, given, strict=True)
    assert samples.integer_ranges["labels"] == (0, classes.max())


@pytest.mark.parametrize("given", [np.append(Y[:-1], 0.5), np.vstack([np.eye(4, dtype=int)[Y[:-1]], [1, 1, 0, 0]])])
def test_one_sample_that_is_otherwise_decides_for_all(given):
    np.testing.assert_array_equal(everything(opened((X, given), face(6))).labels, given, strict=True)


@pytest.mark.parametrize(
    ("data", "labelled", "note"),
    [
        ({"x": X, "classes": Y}, False, "'classes'.*name it 'labels'"),
        ({"x": X, "y": Y, "labels": Y}, True, "'y'.*the labels are 'labels'"),
        ({"x": X, "target": np.array(["cat"] * 20)}, False, "'target' is not used as labels"),
        (list(zip(X, Y, Y, strict=True)), True, "3 parts"),
    ],
)
def test_what_may_be_labels_and_is_not_used_is_noted(data, labelled, note):
    samples = opened(data, face(6))
    assert samples.has_labels == labelled and len(samples.notes) == 1 and re.search(note, samples.notes[0])


def test_dropped_labels_leave_their_reason():
    samples = opened((X, Y), face(6))
    samples.drop_labels("They do not fit.")
    assert everything(samples).labels is None and samples.notes == ["They do not fit."]
