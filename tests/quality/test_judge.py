"""Fidelity by each output's kind, and the floor."""

import numpy as np
import pytest
from graphs import PATTERNS, Builder
from outputs import COUNT, EXAMPLES, Replay, linear, logits, softmax
from sklearn.metrics import cohen_kappa_score, r2_score

from compressnas.core.model import load_model
from compressnas.errors import InputError
from compressnas.quality.floor import Floor, verifying_count
from compressnas.quality.judge import Judge
from compressnas.quality.kinds.ctc import edit_distance

EVERY = np.arange(200)


def judged(outputs, data, dtype=np.float32, metric=None):
    """A judge of the model whose outputs are the named functions of its input."""
    b = Builder(dtype=dtype)
    x = b.input("x", ["batch", 5], dtype=np.float32)
    loaded = load_model(b.model(**{name: make(b, x) for name, make in outputs.items()}), data)
    return Judge(loaded.reference, loaded.kinds, metric), loaded.run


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


def test_other_outputs_are_judged_by_the_variance_of_their_worst_part(x):
    x = x * np.float32([1, 2, 1, 0.8, 1]) + np.float32([0, 100, 0, 0, 0])
    judge, _ = judged(VALUES, {"x": x})
    quality = judge.assess(lambda feed: [np.round(feed["x"])], EVERY)
    assert quality.fidelity == pytest.approx(r2_score(x, np.round(x), multioutput="raw_values").min(), abs=1e-6)


@pytest.mark.parametrize("outputs", [CLASSES, VALUES])
@pytest.mark.parametrize("fill", ["mean", np.nan])
def test_a_constant_or_broken_model_scores_zero_and_the_original_one(outputs, fill, x):
    judge, original = judged(outputs, {"x": x})
    constant = original({"x": x.mean(0, keepdims=True) * (1 if fill == "mean" else fill)})
    assert judge.assess(lambda feed: constant, EVERY).fidelity == pytest.approx(0, abs=1e-6)
    assert judge.assess(original, EVERY).fidelity == 1


def test_integer_outputs_are_classes_not_quantities(x):
    judge, original = judged({"y": lambda b, x: b.ArgMax(x, axis=1)}, {"x": x}, np.int64)
    quality = judge.assess(lambda feed: original({"x": feed["x"] + np.float32([0, 0, 0, 0.1, 0])}), EVERY)
    assert quality.worst.errors.kept == pytest.approx(cohen_kappa_score(x.argmax(1), (x + [0, 0, 0, 0.1, 0]).argmax(1)))
    merged = judge.assess(lambda feed: [np.minimum(original(feed)[0], 3)], EVERY)
    assert merged.worst.errors.kept == pytest.approx(cohen_kappa_score(x.argmax(1), np.minimum(x.argmax(1), 3)))
    assert merged.fidelity < 0.6  # A whole class is lost.


def test_the_worst_output_counts(x):
    judge, original = judged(CLASSES | VALUES, {"x": x})
    assert judge.assess(lambda feed: [original(feed)[0], 0 * feed["x"]], EVERY).fidelity == 0


def test_labels_give_accuracy_and_the_drop_is_in_its_points(x):
    judge, original = judged(CLASSES, {"x": x, "labels": x.argmax(1)})
    quality = judge.assess(lambda feed: original({"x": feed["x"] * np.float32([1, 1, 1, 1, 0])}), EVERY)
    right = 100 * np.mean((x * [1, 1, 1, 1, 0]).argmax(1) == x.argmax(1))
    assert (quality.metric.original, quality.metric.result, quality.metric.drop) == pytest.approx(
        (100, right, 100 - right)
    )


def test_a_metric_of_the_users_own(x):
    judge, _ = judged(VALUES, {"x": x, "labels": x}, metric=lambda outputs, labels: -np.abs(outputs - labels).mean())
    assert judge.assess(lambda feed: [feed["x"] + 2], EVERY).metric.drop == pytest.approx(2)


def test_labels_that_the_original_cannot_explain_stop_the_run(x):
    with pytest.raises(InputError, match="preprocessing or the class order"):
        judged(CLASSES, {"x": x, "labels": (x.argmax(1) + 1) % 5})


def test_a_model_with_state_is_judged_with_its_own_state_fed_back():
    proto, builder = PATTERNS["stateful_lstm"]()
    loaded = load_model(proto, {"frames": builder.samples(40)["frames"]})
    assert loaded.interface.states == {"a": "p", "b": "q"}
    assert [loaded.kinds[name].name for name in "pq"] == ["state", "state"]

    def forgetful(feed):
        out, h, c = loaded.run(feed)
        return [out, 0 * h, 0 * c]

    assert 0 < Judge(loaded.reference, loaded.kinds).assess(forgetful, np.arange(40)).fidelity < 0.98


def test_regressed_angles_are_not_taken_for_class_scores(random):
    angles = random.uniform(-85, 85, (COUNT, 3)).astype(np.float32)
    model = Replay({"angles": angles}, {"angles": linear})
    assert model.kinds == {"angles": "regression"}
    assert model.assess(lambda sample, y: 0.54 * y).fidelity == pytest.approx(1 - 0.46**2, abs=0.01)


def test_unnamed_logits_are_told_from_quantities_by_their_values(random):
    tables = {
        "a": logits(random, random.integers(10, size=COUNT), 10),
        "b": random.normal(0, 5, (COUNT, 10)).astype("f"),
    }
    assert Replay(tables, {"a": linear, "b": linear}).kinds == {"a": "classes", "b": "regression"}


def test_a_stated_kind_replaces_the_detected_one(random):
    tables = {"y": random.normal(size=(COUNT, 3)).astype(np.float32)}
    for kind in ("classes", "embedding", "regression"):
        assert Replay(tables, {}, outputs=f"y={kind}").kinds == {"y": kind}
    for stated, cause in (
        ("y=boxes", "cannot be read as"),
        ("z=ctc", "the outputs are y"),
        ("y=text", "no output kind"),
    ):
        with pytest.raises(InputError, match=cause):
            Replay(tables, {}, outputs=stated)


@pytest.mark.parametrize("width", [6, 200])
def test_small_values_beside_large_ones_count_on_their_own_scale(width, random):
    scales = np.where(np.arange(width) < width - 2, 1000, 0.01)
    model = Replay({"y": (random.normal(size=(COUNT, width)) * scales).astype(np.float32)}, {})
    assert model.assess(lambda sample, y: np.where(scales > 1, y, 0)).fidelity == 0


@pytest.mark.parametrize("classes", [2, 10])
def test_a_lost_rare_class_is_no_pass(classes, random):
    choices = np.where(np.arange(COUNT) < 2, 0, random.integers(1, classes, COUNT))
    model = Replay({"y": logits(random, choices, classes)}, {"y": softmax})
    assert model.assess(lambda sample, y: y * (np.arange(classes) > 0)).fidelity < 0.9


@pytest.mark.parametrize("alarms", [0, 2])
@pytest.mark.parametrize("form", ["softmax", "sigmoid", "logit"])
def test_a_few_alarms_cannot_show_that_alarms_are_kept(alarms, form, random):
    scores = logits(random, (np.arange(COUNT) < alarms).astype(int), 2, lead=9)
    margin = scores[:, 1:] - scores[:, :1]
    ending = {"softmax": softmax, "sigmoid": lambda b, x: b.Sigmoid(x), "logit": linear}[form]
    assert Replay({"logits": scores if form == "softmax" else margin}, {"logits": ending}).assess().bound(0.9) < 0.5


def test_a_small_object_counts_in_a_mask(random):
    model = EXAMPLES["dense"](random)
    assert model.assess(lambda sample, y: y * np.float32([1, 1, 0])[:, None, None]).fidelity < 0.6


def test_text_is_the_same_on_other_frames_and_a_wrong_letter_counts_once(random):
    model = EXAMPLES["ctc"](random)
    assert model.assess(lambda sample, y: np.roll(y, 1, axis=1)).fidelity == 1
    one_in_six = model.assess(lambda sample, y: y[:, [0, 0, *range(2, 24)]]).worst.errors
    assert (one_in_six.lost == 1).all() and 0.8 < one_in_six.kept < 5 / 6  # Chance matches earn nothing.


def test_edit_distances_are_the_published_ones():
    words = [np.frombuffer(word, np.uint8) for word in (b"kitten", b"sitting", b"", b"intention", b"execution")]
    assert [edit_distance(words[a], words[b]) for a, b in ((0, 1), (1, 0), (2, 1), (1, 2), (3, 4))] == [3, 3, 7, 7, 5]


def test_an_embedding_must_still_find_the_originals_neighbours(random):
    model, rotation = EXAMPLES["embedding"](random), np.linalg.qr(random.normal(size=(24, 24)))[0].astype("f")
    assert model.assess(lambda sample, y: y @ rotation).fidelity < 0.1


@pytest.mark.parametrize("join", ["Sub", "Mul"])
def test_an_input_that_is_copied_through_earns_nothing(join):
    b = Builder()
    noisy = b.input("noisy", ["batch", 1, 8, 8])
    correction = b.Mul(b.conv(b.conv(noisy, 1, 8), 8, 1, relu=False), np.float32(0.05))
    clean = b.Sub(noisy, correction) if join == "Sub" else b.Mul(noisy, b.Sigmoid(correction))
    loaded = load_model(b.model(clean=clean), b.samples(40))
    judge, gain = Judge(loaded.reference, loaded.kinds), 1 if join == "Sub" else 0.5
    assert judge.assess(lambda feed: [gain * feed["noisy"]], np.arange(40)).fidelity == 0
    assert judge.assess(loaded.run, np.arange(40)).fidelity == 1


def test_a_models_own_noise_is_no_damage_but_losing_it_is(random):
    b = Builder()
    x = b.input("x", [1, 400])
    loaded = load_model(b.model(y=b.Add(x, b.RandomNormalLike(x))), b.samples(60))
    judge = Judge(loaded.reference, loaded.kinds)

    def fidelity(signal, noise):
        return judge.assess(
            lambda feed: [signal * feed["x"] + random.normal(0, noise, (1, 400))], np.arange(60)
        ).fidelity

    assert fidelity(1, 1) > 0.95 and fidelity(1, 0) < 0.1 and fidelity(0, 1) < 0.1
    assert fidelity(0.5, 1) == pytest.approx(0.75, abs=0.06)


def test_damage_in_another_split_counts(x):
    judge, original = judged(VALUES, {"x": x})
    spoiled = x[:40, 0]
    quality = judge.assess(lambda feed: [feed["x"] * (feed["x"][0, 0] not in spoiled)], EVERY[40:], [EVERY[:40]])
    assert quality.worst.errors.kept == 1 and not Floor(0.9, None).is_shown(quality)


def test_max_drop_guards_the_outputs_that_have_no_labels(x):
    judge, original = judged(CLASSES | {"y": lambda b, x: b.Neg(x)}, {"x": x, "labels": x.argmax(1)})
    quality = judge.assess(lambda feed: [original(feed)[0], -0.5 * feed["x"]], EVERY)
    assert quality.metric.drop == 0 and not Floor(0, 5).is_shown(quality)
    assert Floor(0, 5).is_shown(judge.assess(original, EVERY))


def test_too_few_samples_say_how_many_it_would_take(x):
    judge, original = judged(VALUES, {"x": x})
    samples, floor = EVERY[:10], Floor(0.9, None)
    quality = judge.assess(original, samples)
    assert floor.looks_met(quality) and not floor.is_shown(quality) and Floor(0, None).is_shown(quality)
    assert floor.is_shown(judge.assess(original, EVERY[: verifying_count(floor.samples_needed(quality))]))
    assert Floor(0.9, None, confidence=0.6).is_shown(quality)


def test_rare_large_values_in_another_split_show_that_the_held_out_samples_lack_them(random):
    values = random.normal(size=(COUNT, 2)).astype(np.float32)
    values[:2] += 40
    model = Replay({"y": values}, {})
    quality = model.judge.assess(model.runner(lambda sample, y: y), np.arange(40, COUNT), [np.arange(40)])
    assert quality.fidelity == 1 and quality.bound(0.9) < 0.7
