"""Detections in the usual layouts."""

import numpy as np
import pytest
from outputs import Replay, corners, joined, objects
from scipy.special import logit


def suppressed(boxes, scores, most=12):
    """The best rows, padded with zeros: corners, scores and classes."""
    order = np.argsort(-scores.max(2))[:, :most, None]
    boxes, scores = np.take_along_axis(corners(boxes), order, 1), np.take_along_axis(scores, order, 1)
    found = scores.max(2, keepdims=True) > 0.25
    return boxes * found, scores.max(2, keepdims=True) * found, scores.argmax(2)[..., None] * found


def objectness(scores):
    best = scores.max(2, keepdims=True)
    return np.concatenate([best, scores / best], 2)


def offsets(boxes):
    return np.concatenate([(boxes[..., :2] % 50 - 25) / 3, 5 * np.log(boxes[..., 2:] / 30)], 2)


def with_background(scores):
    return np.concatenate([np.maximum(1 - scores.sum(2, keepdims=True), 1e-3), scores], 2)


def finished(boxes, scores, order):
    parts = dict(zip("bsc", suppressed(boxes, scores), strict=True))
    return np.concatenate([parts.get(part, 0 * parts["s"]) for part in order], 2)


def separate(boxes, scores):
    boxes, scores, classes = suppressed(boxes, scores)
    return {"scores": scores[..., 0], "classes": classes[..., 0].astype(np.int64), "boxes": boxes}


LAYOUTS = {
    "yolov5": lambda boxes, scores: {"y": np.concatenate([boxes, objectness(scores)], 2)},
    "yolov8": lambda boxes, scores: {"y": np.concatenate([boxes, scores], 2).transpose(0, 2, 1)},
    "normalised": lambda boxes, scores: {"y": np.concatenate([boxes / 320, scores], 2).transpose(0, 2, 1)},
    "key points": lambda boxes, scores: {"y": np.concatenate([boxes, scores, boxes + 5], 2).transpose(0, 2, 1)},
    "undecoded": lambda boxes, scores: {"y": np.concatenate([offsets(boxes), objectness(scores)], 2)},
    "yolov10": lambda boxes, scores: {"y": finished(boxes, scores, "bsc")},
    "yolov7": lambda boxes, scores: {"y": finished(boxes, scores, "0bcs")},
    "ssd": lambda boxes, scores: {"scores": with_background(scores), "boxes": corners(boxes) / 320},
    "raw ssd": lambda boxes, scores: {"boxes": offsets(boxes), "scores": np.log(with_background(scores))},
    "logits": lambda boxes, scores: {"logits": logit(scores), "boxes": boxes / 320},
    "separate": separate,
}


def tables(layout, boxes, scores):
    found = LAYOUTS[layout](boxes, scores)
    return {name: table.astype(np.float32) if table.dtype.kind == "f" else table for name, table in found.items()}


@pytest.fixture(scope="module", params=LAYOUTS)
def detector(request):
    boxes, scores = objects(np.random.default_rng(0))
    model = Replay(tables(request.param, boxes, scores), {"y": joined})

    def fidelity(boxes=boxes, scores=scores, rows=slice(None)):
        other = tables(request.param, boxes[:, rows], scores[:, rows]).values()
        return model.assess(lambda sample, *_: [table[sample : sample + 1] for table in other]).fidelity

    return request.param, model, boxes, scores, fidelity


def test_it_is_detected_and_small_changes_cost_nothing(detector, random):
    _, model, boxes, scores, fidelity = detector
    assert set(model.kinds.values()) == {"boxes"}
    assert fidelity(boxes + random.normal(0, 0.1, boxes.shape), 0.97 * scores) > 0.97


def test_the_order_of_decoded_boxes_does_not_matter(detector):
    layout, *_, fidelity = detector
    order_free = layout not in ("undecoded", "raw ssd", "key points")
    assert (fidelity(rows=slice(None, None, -1)) == 1) == order_free


def test_half_the_detections_give_two_thirds(detector):
    *_, scores, fidelity = detector
    halved = np.where(np.arange(scores.shape[1])[:, None] % 2, scores, 1e-3)
    assert fidelity(scores=halved) == pytest.approx(2 / 3, abs=0.05)


def test_wrong_places_classes_and_confidences_are_each_damage(detector):
    *_, boxes, scores, fidelity = detector
    assert fidelity(boxes=boxes + [14, 0, 0, 0]) < 0.2
    assert fidelity(scores=np.roll(scores, 1, 2)) < 0.05
    assert fidelity(scores=0.4 * scores) < 0.2


def test_samples_without_detections_show_nothing(random):
    boxes, scores = objects(random)
    quality = Replay(tables("yolov8", boxes, scores / 100), {"y": joined}).assess()
    assert quality.bound(0.9) == 0 and "detects nothing" in quality.worst.lacking


def test_key_points_between_zero_and_one_are_no_boxes(random):
    assert Replay({"y": random.random((60, 17, 3), np.float32)}, {"y": joined}).kinds == {"y": "regression"}
