import numpy as np
import onnx_ir as ir
import pytest
from graphs import PATTERNS, Builder
from sklearn.metrics import cohen_kappa_score, r2_score

from compressnas.errors import InputError
from compressnas.graph.interface import interface
from compressnas.graph.runtime import open_session
from compressnas.quality.judge import Judge
from compressnas.samples.dataset import Samples
from compressnas.samples.sources import Arrays

EVERY = np.arange(200)


def judged(outputs, data, dtype=np.float32, metric=None):
    """A judge of the model whose outputs are the named functions of its input."""
    b = Builder(dtype=dtype)
    x = b.input("x", ["batch", 5], dtype=np.float32)
    proto = b.model(**{name: make(b, x) for name, make in outputs.items()})
    session, model = open_session(proto.SerializeToString()), ir.from_proto(proto)

    def original(feed):
        return session.run(None, feed)

    return Judge(model, original, Samples(Arrays(data), interface(model)), metric), original


@pytest.fixture
def x(random):
    return random.normal(size=(200, 5)).astype(np.float32) + np.float32([1, 0, 0, 0, 0])


CLASSES, VALUES = {"p": lambda b, x: b.Softmax(x)}, {"y": lambda b, x: b.Identity(x)}


def test_class_scores_are_judged_by_kappa(x):
    judge, original = judged(CLASSES, {"x": x})
    bent = np.float32([0, 0.7, 0, 0, -0.5])
    quality = judge.assess(lambda feed: original({"x": feed["x"] + bent}), EVERY)
    assert quality.fidelity == pytest.approx(cohen_kappa_score(x.argmax(1), (x + bent).argmax(1)))
    assert quality.interval[0] < quality.fidelity < quality.interval[1]


def test_other_outputs_are_judged_by_variance_with_each_element_centred(x):
    x = x + np.float32([0, 100, 0, 0, 0])
    judge, _ = judged(VALUES, {"x": x})
    quality = judge.assess(lambda feed: [np.round(feed["x"])], EVERY)
    assert quality.fidelity == pytest.approx(r2_score(x, np.round(x), multioutput="variance_weighted"), abs=1e-6)


@pytest.mark.parametrize("outputs", [CLASSES, VALUES])
@pytest.mark.parametrize("fill", ["mean", np.nan])
def test_a_constant_or_broken_model_scores_zero_and_the_original_one(outputs, fill, x):
    judge, original = judged(outputs, {"x": x})
    constant = original({"x": x.mean(0, keepdims=True) * (1 if fill == "mean" else fill)})
    assert judge.assess(lambda feed: constant, EVERY).fidelity == pytest.approx(0, abs=1e-6)
    assert judge.assess(original, EVERY).fidelity == 1


def test_integer_outputs_are_classes_not_quantities(x):
    judge, original = judged({"y": lambda b, x: b.ArgMax(x, axis=1)}, {"x": x}, np.int64)
    quality = judge.assess(lambda feed: [np.minimum(original(feed)[0], 3)], EVERY)
    assert quality.fidelity == pytest.approx(cohen_kappa_score(x.argmax(1), np.minimum(x.argmax(1), 3)))


def test_the_worst_output_counts(x):
    judge, original = judged(CLASSES | VALUES, {"x": x})
    assert judge.assess(lambda feed: [original(feed)[0], 0 * feed["x"]], EVERY).fidelity == 0


def test_labels_give_accuracy_and_the_drop_is_in_its_points(x):
    judge, original = judged(CLASSES, {"x": x, "labels": x.argmax(1)})
    quality = judge.assess(lambda feed: original({"x": feed["x"] * np.float32([1, 1, 1, 1, 0])}), EVERY)
    right = 100 * np.mean((x * [1, 1, 1, 1, 0]).argmax(1) == x.argmax(1))
    assert (quality.original_score, quality.score, quality.drop) == pytest.approx((100, right, 100 - right))


def test_a_metric_of_the_users_own(x):
    judge, _ = judged(VALUES, {"x": x, "labels": x}, metric=lambda outputs, labels: -np.abs(outputs - labels).mean())
    assert judge.assess(lambda feed: [feed["x"] + 2], EVERY).drop == pytest.approx(2)


def test_labels_that_the_original_cannot_explain_stop_the_run(x):
    with pytest.raises(InputError, match="preprocessing or the class order"):
        judged(CLASSES, {"x": x, "labels": (x.argmax(1) + 1) % 5})[0].check_labels()


def test_a_model_with_state_is_judged_with_its_own_state_fed_back():
    proto, builder = PATTERNS["stateful_lstm"]()
    session, model = open_session(proto.SerializeToString()), ir.from_proto(proto)
    samples = Samples(Arrays({"frames": builder.samples(40)["frames"]}), interface(model))
    assert samples.interface.states == {"a": "p", "b": "q"}
    judge = Judge(model, lambda feed: session.run(None, feed), samples, None)

    def forgetful(feed):
        out, h, c = session.run(None, feed)
        return [out, 0 * h, 0 * c]

    assert 0 < judge.assess(forgetful, np.arange(40)).fidelity < 0.98
