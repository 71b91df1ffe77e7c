"""The task's own metric from boxes, masks and transcripts, and labels of any type for a user's metric."""

from dataclasses import replace

import numpy as np
import pytest
from outputs import COUNT, Replay, corners, frames, joined, logits, objects, softmax, squares

from compressnas.core.model import load_model
from compressnas.errors import InputError
from compressnas.quality.floor import Floor
from compressnas.quality.judge import Judge
from compressnas.quality.kinds.boxes import Detections
from compressnas.quality.tasks.average_precision import PrecisionScore, matches, mean_average_precision
from compressnas.samples.annotations.boxes import LabelledBoxes
from compressnas.samples.annotations.masks import Mask
from compressnas.samples.annotations.placement import Placement

WHOLE = Placement((0, 0), (400, 400), (400, 400), (400, 400))


def scene(random, classes=4):
    count = random.integers(6)
    boxes = corners(np.c_[random.uniform(80, 140, (count, 2)), random.uniform(30, 90, (count, 2))])
    return LabelledBoxes(boxes, random.integers(classes, size=count), random.random(count) < 0.15, WHOLE, (), True)


def guesses(random, truth, noise=4):
    boxes, classes = np.repeat(truth.corners, 3, 0), np.repeat(truth.classes, 3)
    classes = np.where(random.random(len(classes)) < 0.2, random.integers(5, size=len(classes)), classes)
    order = random.permutation(len(classes))
    confidences = np.sort(random.random(len(classes)).round(2))[::-1]
    return Detections((boxes + random.normal(0, noise, boxes.shape))[order], confidences, classes[order], order)


def test_map_is_that_of_pycocotools(random):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    truths = [scene(random) for _ in range(40)]
    found = [guesses(random, truth) for truth in truths]

    def index(images, key, field):
        entries = [
            {"image_id": at, "bbox": [*box[:2], *box[2:] - box[:2]], "category_id": name, "area": 1, key: value}
            for at, image in enumerate(images)
            for box, name, value in zip(image.corners, image.classes, getattr(image, field), strict=True)
        ]
        made, ids = coco.COCO(), [{"id": at} for at in range(40)]
        entries = [{"iscrowd": 0, **entry, "id": number} for number, entry in enumerate(entries, 1)]
        made.dataset = {"images": ids, "categories": ids[:5], "annotations": entries}
        made.createIndex()
        return made

    evaluation = cocoeval.COCOeval(index(truths, "iscrowd", "crowd"), index(found, "score", "confidences"), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    images = list(map(matches, found, truths, strict=True))
    ours = mean_average_precision(images, np.array([np.ones(40), np.arange(40) % 2]))
    assert 10 < ours[0] == pytest.approx(100 * evaluation.stats[0], abs=1e-9)
    assert ours[1] == pytest.approx(mean_average_precision(images[1::2], np.ones((1, 20)))[0])


@pytest.fixture(scope="module")
def population():
    """An original, and a result that finds nothing in one image of twenty."""
    random = np.random.default_rng(0)
    truths = [scene(random, 12) for _ in range(1500)]
    theirs = [matches(guesses(random, truth), truth) for truth in truths]
    return [image if at % 20 else replace(image, hits=image.hits & False) for at, image in enumerate(theirs)], theirs


def test_the_bound_covers_the_true_drop(population):
    true = PrecisionScore(("y",), *population, np.arange(1500)).drop
    parts = np.random.default_rng(0).permutation(1500).reshape(20, 75)
    scores = [PrecisionScore(("y",), *([side[at] for at in part] for side in population), part) for part in parts]
    bounds = np.array([score.drop_bound(0.9) for score in scores])
    assert np.mean(bounds >= true) >= 0.85 and np.median(bounds) < 3 * true


def test_the_bound_counts_groups_and_narrows_with_repeats(population):
    ours, theirs = (side[:100] for side in population)
    once = PrecisionScore(("y",), ours, theirs, np.arange(100))
    copied = PrecisionScore(("y",), ours * 3, theirs * 3, np.arange(300) % 100)
    assert copied.drop_bound(0.9) == pytest.approx(once.drop_bound(0.9), rel=0.05)
    assert once.drop_bound(0.9, 4) < once.drop_bound(0.9) < once.drop_bound(0.99)
    assert PrecisionScore(("y",), theirs, theirs, np.arange(100)).drop_bound(0.9) > 0.5
    assert PrecisionScore(("y",), theirs, theirs, np.full(100, -1)).drop_bound(0.9) == 100


def detector(random, numbers=(0, 1, 2, 3, 4), scale=1, axes=(0, 1, 2, 3), shift=0):
    """A detector that finds just the labelled boxes, whose classes have these numbers in the labels."""
    boxes, scores = objects(random)
    boxes[..., :2] += 40
    scores[scores < 0.25] /= 20
    labels = []
    for places, table in zip(boxes, scores, strict=True):
        rows, classes = np.nonzero(table > 0.25)
        named = np.array(numbers)[classes]
        labels.append(
            LabelledBoxes(corners(places[rows]) + shift, named, rows < 0, WHOLE, tuple(sorted(numbers)), False)
        )
    table = np.concatenate([boxes[..., axes] * np.float32(scale), scores], 2).transpose(0, 2, 1)
    return Replay({"y": table}, {"y": joined}, labels)


@pytest.mark.parametrize(
    "convention",
    [{}, {"numbers": (1, 2, 3, 4, 5)}, {"numbers": (1, 2, 4, 7, 90)}, {"scale": 1 / 400, "axes": (1, 0, 3, 2)}],
)
def test_a_detectors_conventions_are_found_and_the_drop_is_in_points_of_map(random, convention):
    model = detector(random, **convention)
    same = model.assess()
    assert same.metric.name == "mAP50-95" and same.metric.original > 99 and Floor(0, 5).is_shown(same)
    assert bool(model.loaded.samples.notes) == ("numbers" in convention)
    without_a_class = model.assess(lambda _, y: y * np.float32([1] * 8 + [0])[:, None])
    assert without_a_class.metric.drop == pytest.approx(20, abs=0.5) and not Floor(0, 5).is_shown(without_a_class)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"numbers": (4, 3, 0, 1, 2)}, "another class order"),
        ({"numbers": (0, 1, 2, 4, 3)}, "its class [34], it finds as class [34]"),
        ({"shift": 17}, "mAP50-95 on the labels is only"),
    ],
)
def test_boxes_that_do_not_fit_stop_the_run(random, fault, cause):
    with pytest.raises(InputError, match=cause):
        detector(random, **fault)


def segmenter(random, masks, labels):
    scores = logits(random, masks, 3).transpose(0, 3, 1, 2)
    return Replay({"y": scores}, {"y": lambda b, x: b.Softmax(x, axis=1)}, list(map(Mask, labels)))


def test_masks_may_be_larger_than_the_map_and_have_pixels_that_do_not_count(random):
    masks = squares(random)
    labels = masks.repeat(2, 1).repeat(2, 2)
    labels[:, 32:] = -1
    model = segmenter(random, masks, labels)
    found = np.array([run[0][0].argmax(0) for run in model.runs])[:, :16]
    truth = masks[:, :16]
    expected = 100 * np.sum((found == truth) & (truth > 0)) / np.sum((found > 0) | (truth > 0))
    metric = model.assess(lambda _, y: y[:, ::-1]).metric
    assert metric.name == "foreground IoU" and metric.original == pytest.approx(expected) and metric.result < 5


@pytest.mark.parametrize(
    ("values", "cause"), [((0, 2, 1), "class order"), ((0, 100, 200), "value 200"), ((1, 0, 0), "IoU .* is only")]
)
def test_masks_that_do_not_fit_stop_the_run(random, values, cause):
    masks = squares(random)
    with pytest.raises(InputError, match=cause):
        segmenter(random, masks, np.array(values)[masks])


def reader(random, alphabet):
    choices = frames(random)
    model = Replay({"y": 20 * np.eye(12, dtype=np.float32)[choices]}, {"y": softmax})
    texts = ["".join(" ABCDEFGHIJ "[at] for at in row[row > 0]).strip() + "?" for row in choices]
    proto = model.proto
    if alphabet:
        proto.metadata_props.add(key="character", value="\n".join(alphabet))
    loaded = load_model(proto, model.images, labels=texts)
    return Judge(loaded.reference, loaded.kinds).assess(loaded.run, np.arange(COUNT)).metric, texts


@pytest.mark.parametrize("alphabet", ["abcdefghij", "ABCDEFGHIJ\u2581", ["<blank>", *"ABCDEFGHIJ "]])
def test_transcripts_give_character_accuracy(random, alphabet):
    metric, texts = reader(random, alphabet)
    # Each text ends in a character that the model lacks.
    assert metric.original == pytest.approx(100 * (1 - COUNT / sum(map(len, texts))))


@pytest.mark.parametrize(
    ("alphabet", "cause"), [(None, "'character' or in a file"), ("abc", "has 3 symbols"), ("qrstuvwxyz", "is only")]
)
def test_transcripts_need_the_right_alphabet(random, alphabet, cause):
    with pytest.raises(InputError, match=cause):
        reader(random, alphabet)


@pytest.fixture(scope="module")
def plain():
    return Replay({"y": np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)}, {})


DICTS = [{"boxes": np.ones((at % 3, 4)), "name": str(at)} for at in range(12)]


def received(model, data, labels=None):
    seen = []
    loaded = load_model(model.proto, data, labels=labels)
    Judge(loaded.reference, loaded.kinds, lambda _, labels: seen.append(labels) or 0).assess(loaded.run, np.arange(12))
    return seen[0]


@pytest.mark.parametrize(
    "labels", [DICTS, [[{"id": 1}] * (at % 3) for at in range(12)], [np.ones((at % 3, 5)) for at in range(12)]]
)
def test_a_metric_receives_labels_as_they_are(plain, labels):
    dataset = list(zip(plain.images, labels, strict=True))
    loader = iter([tuple(zip(*dataset[start : start + 4], strict=True)) for start in (0, 4, 8)])
    for got in (received(plain, plain.images, labels), received(plain, dataset), received(plain, loader)):
        assert type(got) is list and list(map(type, got)) == list(map(type, labels))
        np.testing.assert_equal(got, labels)


def test_a_loaders_dict_of_batches_becomes_a_dict_for_each_sample(plain):
    loader = iter([(plain.images, {"age": np.arange(12), "tags": {"name": list("abcdefghijkl")}})])
    assert received(plain, loader)[2] == {"age": 2, "tags": {"name": "c"}}


@pytest.mark.parametrize("labels", [DICTS, ["cat"] * 12, np.zeros((12, 7))])
def test_given_labels_that_fit_no_output_stop_the_run(plain, labels):
    loaded = load_model(plain.proto, plain.images, labels=labels)
    with pytest.raises(InputError, match=r"fit no output \('y' as regression\)"):
        Judge(loaded.reference, loaded.kinds)
