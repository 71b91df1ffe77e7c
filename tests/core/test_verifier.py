"""What the verifier needs before it grants a verdict."""

import numpy as np
import onnx
import pytest
from graphs import PATTERNS, REPORTED, Builder, ints
from outputs import COUNT, Replay, logits, softmax

from compressnas.core.evidence import Evidence
from compressnas.core.goals import Goal
from compressnas.core.measuring import Measurer
from compressnas.core.messages import describe
from compressnas.core.model import load_model
from compressnas.core.verifier import Submission
from compressnas.latency.timing import Comparison, exactly
from compressnas.quality.floor import Floor

DEFAULT = Floor(0.9, None)


def verdict_on(loaded, content=None, floor=DEFAULT):
    """Of a file whose time is taken on trust. By default it is a flawless copy of the original."""
    evidence = Evidence(loaded, floor, 600)
    evidence.cover_classes()
    submission = Submission(content or loaded.content, loaded.model, Comparison(exactly(2), exactly(1), exactly(2)))
    return evidence.verifier(Measurer(None)).verify(submission, Goal(speedup=2))


@pytest.fixture(scope="module")
def images(digits):
    return np.load(digits / "samples.npz")["image"]


def test_frames_of_a_few_scenes_do_not_vouch_for_each_other(digits, images, random):
    frames = np.repeat(images[:4], 100, 0) + random.normal(0, 0.01, (400, 1, 8, 8)).astype(np.float32)
    verdict = verdict_on(load_model(digits / "model.onnx", frames))
    assert verdict.status == "missed" and verdict.quality.independent == 0
    assert "It would take about" in describe(verdict, None)


def test_copies_of_one_sample_show_nothing_but_a_floor_of_zero_needs_nothing(digits, images):
    loaded = load_model(digits / "model.onnx", np.repeat(images[:1], 100, 0))
    assert [verdict_on(loaded, floor=floor).status for floor in (DEFAULT, Floor(0, None))] == ["missed", "predicted"]


@pytest.mark.parametrize(("count", "verifying", "status"), [(32, 22, "missed"), (64, 38, "predicted")])
def test_few_samples_mostly_verify(digits, images, count, verifying, status):
    verdict = verdict_on(load_model(digits / "model.onnx", images[:count]))
    assert (verdict.status, verdict.quality.samples) == (status, verifying)


def test_a_point_of_accuracy_cannot_be_shown_on_a_handful(digits):
    samples = {name: array[:40] for name, array in np.load(digits / "samples.npz").items()}
    verdict = verdict_on(load_model(digits / "model.onnx", samples), floor=Floor(0, 1))
    assert verdict.status == "missed" and "cannot show that the quality is within --max-drop 1" in describe(
        verdict, None
    )


@pytest.mark.parametrize("split", ["fit", "verify"])
def test_every_class_is_calibrated_on_and_a_rare_one_is_verified_too(random, split):
    def evidence_of(choices):
        loaded = Replay({"y": logits(random, choices, 5)}, {"y": softmax}).loaded
        return Evidence(loaded, DEFAULT, 600), loaded.samples

    choices = random.integers(1, 4, COUNT)
    choices[getattr(evidence_of(choices)[1], split)[-2:]] = 0
    evidence, samples = evidence_of(choices)
    assert np.sum(choices[getattr(samples, split)] == 0) == 2
    evidence.cover_classes()
    assert set(choices[evidence.covering]) == set(choices[samples.verify]) == {0, 1, 2, 3}
    assert not {*samples.fit, *evidence.covering} & set(samples.verify)


@pytest.mark.parametrize(
    ("fault", "words"), [("halving", "does not run on inputs like"), ("cropping", "has the shape")]
)
def test_a_result_must_work_at_every_size_that_the_original_takes(fault, words):
    def model(inner):
        b = Builder()
        x = b.conv(b.input("x", [1, 3, "height", "width"], {"height": 16, "width": 16}), 3, 4)
        return b.model(y=inner(b, x)), b

    def halving(b, x):
        pooled = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
        return b.Add(x, b.Mul(b.Resize(pooled, None, np.float32([1, 1, 2, 2])), np.float32(0)))

    def cropping(b, x):
        return b.Slice(x, ints(0), ints(16), ints(3))

    original, builder = model(lambda b, x: x)
    loaded = load_model(original, builder.samples(64))
    verdict = verdict_on(loaded, model(locals()[fault])[0].SerializeToString(), Floor(0, None))
    assert verdict.quality.fidelity == 1 and verdict.status == "missed" and words in describe(verdict, None)
    assert verdict_on(loaded).status == "predicted"


def test_axes_that_must_change_together_do():
    b = Builder()
    loaded = load_model(
        b.model(y=b.Concat(b.input("a", [1, "ids"], {"ids": 8}), b.input("b", [1, "m"], {"m": 8}), axis=0))
    )
    assert loaded.resized_feeds and all(feed["a"].shape == feed["b"].shape for feed in loaded.resized_feeds)


@pytest.mark.parametrize("name", [*REPORTED, *PATTERNS])
def test_any_graph_is_faithful_to_itself(name):
    proto, builder = (REPORTED | PATTERNS)[name]()
    onnx.helper.set_model_props(proto, {"outputs": "a list of things"})  # Someone else's metadata.
    samples = builder.samples(16)
    loaded = load_model(proto, {key: array[:, :1] for key, array in samples.items()} if name == "volume" else samples)
    verdict = verdict_on(loaded, floor=Floor(0, None))
    assert verdict.fault is None and (loaded.reference.is_random or verdict.quality.fidelity == 1)
