"""A smaller inner image keeps the outputs' shapes and meanings, at every size."""

import numpy as np
import pytest
from detectors import SIDE, anchor_free, anchored, squares, suppressing, undecoded
from graphs import Builder, ints
from planning import analysed, planned

from compressnas.graph.runtime import open_session, trace
from compressnas.recovery.refit import Refit
from compressnas.training.augment import Augmenter

DETECTORS = {
    "anchored": anchored,
    "suppressing": suppressing,
    "anchor-free": anchor_free,
    "dynamic": lambda: anchor_free(dynamic=True),
}


def at_side(plans, side):
    return np.array([plans.choices[0].levels.index(side)])


def confident_boxes(outputs):
    if len(outputs) == 2:
        return outputs[0][0]
    rows = outputs[0][0] if outputs[0].shape[-1] == 7 else outputs[0][0].T
    return rows[rows[:, 4] > 0.5, :4]


@pytest.fixture(scope="module", params=DETECTORS)
def detector(request):
    return request.param, *planned(DETECTORS[request.param](), squares(32)[0], ["resolution"])


def test_a_detector_finds_its_boxes_in_the_full_images_pixels(detector):
    name, loaded, _, plans = detector
    original, smaller = map(open_session, (loaded.content, plans.skeleton(at_side(plans, 40))))
    for size in [(SIDE, SIDE), (48, 104)] if name == "dynamic" else [(SIDE, SIDE)]:
        for image, centre in zip(*squares(4, *size, seed=1), strict=True):
            theirs, ours = (session.run(None, {"image": image[None]}) for session in (original, smaller))
            assert name == "suppressing" or ours[0].shape == theirs[0].shape
            boxes = confident_boxes(ours)
            assert np.abs(boxes[:, :2].mean(0) - centre).max() < 7
            # These heads give each cell a box of a fixed size, which covers more of a smaller image.
            assert boxes[:, 2].min() == pytest.approx(confident_boxes(theirs)[:, 2].min() * SIDE / 40, rel=0.1)


def test_a_static_decoder_runs_on_the_fewer_cells(detector):
    name, loaded, _, plans = detector
    student = plans.student(at_side(plans, 32), None)
    shapes = trace(student.model, loaded.feed).shapes
    last = [node.outputs[0].name for node in loaded.model.graph if node.op_type == "Sigmoid"][-1]
    assert np.prod(shapes[last]) == np.prod(loaded.seen.shapes[last]) // (1 if name == "dynamic" else 4)


def test_a_detector_is_priced_by_its_boxes_and_refitted_at_its_inner_size(detector):
    _, loaded, teacher, plans = detector
    findings = analysed(plans, teacher)
    assert not plans.dropped
    assert (np.diff(findings["damage"][0]) > 0).all() and findings["damage"].max() < 1e6
    student = plans.student(at_side(plans, 40), findings)
    Refit(student, teacher, Augmenter(teacher, 0), 0).run(16)
    ours = teacher.executor(student.model).run(loaded.feed)
    theirs = student.reference(teacher).run(loaded.feed)
    assert teacher.divergence(ours, theirs).item() < 1e-4


@pytest.mark.parametrize("side", [96, 64])
def test_offsets_lead_from_the_smaller_maps_cells_to_the_boxes(side):
    images, centres = squares(16, 128, 128)
    loaded, _, plans = planned(undecoded(), images, ["resolution"])
    layout, smaller = loaded.kinds["rows"].layout, open_session(plans.skeleton(at_side(plans, side)))
    for image, centre in zip(images, centres, strict=True):
        outputs = {"rows": smaller.run(None, {"image": image[None]})[0]}
        corners = layout.corners(outputs, np.flatnonzero(layout.confidences(outputs).max(1) > 0.2))
        assert np.abs(corners.reshape(-1, 2).mean(0) - centre).max() < 9
        assert (corners[:, 3] - corners[:, 1]).mean() == pytest.approx(8 * np.exp(0.9) * 128 / side, rel=0.15)


def unet(shape, resized_to_input):
    b = Builder()
    image = b.input("image", shape, {"height": SIDE, "width": SIDE})
    skip = b.conv(image, 3, 8, stride=2)
    low = b.conv(b.MaxPool(b.conv(skip, 8, 8, stride=2), kernel_shape=[2, 2], strides=[2, 2]), 8, 8)
    size = (np.float32([1, 1, 4, 4]),) if "height" in shape else (None, ints(1, 8, SIDE // 2, SIDE // 2))
    mask = b.conv(b.Concat(b.Resize(low, None, *size), skip, axis=1), 16, 3, k=1, relu=False)
    if resized_to_input:
        mask = b.Resize(mask, None, None, b.Shape(image), mode="linear")
    return b.model(mask=b.Sigmoid(mask))


@pytest.mark.parametrize("resized_to_input", [False, True])
@pytest.mark.parametrize("shape", [[1, 3, SIDE, SIDE], ["batch", 3, "height", "width"]])
def test_a_mask_keeps_its_size_at_every_size_that_the_original_takes(shape, resized_to_input):
    loaded, _, plans = planned(unet(shape, resized_to_input), squares(16)[0], ["resolution"])
    assert plans.choices[0].levels == (64, 56, 48, 40, 32)
    original = open_session(loaded.content)
    for level in range(1, 5):
        smaller = open_session(plans.skeleton(np.array([level])))
        for height in range(8, 112, 8) if "height" in shape else [SIDE]:
            feed = {"image": np.linspace(0, 1, height, dtype=np.float32)[:, None] * np.ones((1, 3, 1, SIDE), "f4")}
            ours, theirs = (session.run(None, feed)[0] for session in (smaller, original))
            assert ours.shape == theirs.shape
            assert height < SIDE or np.median(np.abs(ours - theirs)) < 0.02


def test_channels_that_measure_the_image_are_converted_to_its_size():
    """One channel counts the bright cells in a column, which is a length. The other is their brightness."""
    b = Builder()
    x = b.Relu(b.Conv(b.input("image", [1, 3, SIDE, SIDE]), np.full((1, 3, 2, 2), 1 / 12, np.float32), strides=[2, 2]))
    kernel = np.zeros((2, 1, 63, 1), np.float32)
    kernel[0], kernel[1, 0, 31] = 1, 1
    proto = b.model(y=b.Conv(x, kernel, pads=[31, 0, 31, 0]))
    images = np.array([np.roll(image, 7 * index, axis=-1) for index, image in enumerate(squares(48)[0])])
    loaded, teacher, plans = planned(proto, images, ["resolution"], outputs="regression")
    findings = analysed(plans, teacher)
    ours = open_session(plans.skeleton(at_side(plans, 32), findings)).run(None, loaded.feed)[0]
    np.testing.assert_allclose(ours.mean((0, 2, 3)), loaded.run(loaded.feed)[0].mean((0, 2, 3)), rtol=0.05)


def test_no_pooling_window_outgrows_its_map():
    b = Builder()
    x = b.MaxPool(b.conv(b.input("image", [1, 3, SIDE, SIDE]), 3, 8, stride=4), kernel_shape=[13, 13])
    x = b.AveragePool(b.conv(x, 8, 8), kernel_shape=[4, 4])
    _, _, plans = planned(b.model(y=b.dense(b.Flatten(x), 8, 4)), squares(16)[0], ["resolution"])
    assert plans.choices[0].levels == (64, 60, 56, 52)
    operators = [node.op_type for node in plans.student(plans.everything.last, None).model.graph]
    assert "GlobalAveragePool" in operators


def test_attention_with_stored_shapes_runs_on_the_fewer_cells():
    b = Builder()
    x = b.conv(b.input("image", [1, 3, SIDE, 2 * SIDE]), 3, 12, stride=8)
    cells = b.Reshape(x, ints(1, 2, 6, 8 * 16))
    odds = b.Softmax(b.MatMul(b.Transpose(cells, perm=[0, 1, 3, 2]), cells))
    x = b.Add(x, b.Reshape(b.MatMul(cells, odds), ints(1, 12, 8, 16)))
    loaded, _, plans = planned(b.model(y=b.head(x, 12)), squares(16, SIDE, 2 * SIDE)[0], ["resolution"])
    shapes = trace(plans.student(at_side(plans, 32), None).model, loaded.feed).shapes
    assert shapes[odds] == (1, 2, 4 * 8, 4 * 8)


def test_a_detector_of_wide_images_is_padded_and_not_stretched():
    images, centres = squares(16, SIDE, 104)
    _, _, plans = planned(anchor_free(width=104), images, ["resolution"])
    smaller = open_session(plans.skeleton(at_side(plans, 48)))
    for image, centre in zip(images, centres, strict=True):
        boxes = confident_boxes(smaller.run(None, {"image": image[None]}))
        assert np.abs(boxes[:, :2].mean(0) - centre).max() < 7


def frames(steps, pooled):
    b = Builder()
    x = b.conv(b.conv(b.input("x", ["batch", 6, steps], {"steps": 48}), 6, 8, dims=1, stride=2), 8, 8, dims=1)
    y = b.head(x, 8) if pooled else b.Softmax(b.dense(b.Transpose(x, perm=[0, 2, 1]), 8, 5))
    return b.model(y=y)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("steps", [48, "steps"])
def test_a_signal_runs_on_fewer_steps_and_keeps_its_frames(steps, pooled, random):
    def signals(count, length):
        return np.sin(np.linspace(0, 2, length) + random.uniform(0, 6, (count, 6, 1))).astype(np.float32)

    loaded, _, plans = planned(frames(steps, pooled), signals(16, 48), ["resolution"])
    shapes = trace(plans.student(at_side(plans, 32), None).model, loaded.feed).shapes
    assert (1, 8, 16) in shapes.values()
    smaller = open_session(plans.skeleton(at_side(plans, 32)))
    for length in [48] if steps == 48 else [1, 7, 48, 101]:
        feed = {"x": signals(2, length)}
        ours, theirs = smaller.run(None, feed)[0], loaded.run(feed)[0]
        assert ours.shape == theirs.shape
        assert length < 48 or np.median(np.abs(ours - theirs)) < 0.03
