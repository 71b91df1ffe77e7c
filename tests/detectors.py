"""Tiny detectors with the decoders of real families. Their heads answer to brightness, so a bright square is a box."""

import numpy as np
from graphs import Builder, ints

SIDE, STRIDES, CLASSES = 64, (4, 8), 2


def squares(count, height=SIDE, width=SIDE, seed=0):
    """Images with a bright square each, and the squares' centres as (x, y)."""
    random = np.random.default_rng(seed)
    images = random.uniform(0, 0.05, (count, 3, height, width)).astype(np.float32)
    corners = random.integers(0, (width - 20, height - 20), (count, 2))
    for image, (x, y) in zip(images, corners, strict=True):
        image[:, y : y + 20, x : x + 20] += 0.9
    return images, corners + 10


def _maps(b, image, biases, scores):
    """One for each stride. The channels in `scores` are high on bright cells, and the rest keep to their biases."""
    x = b.Relu(b.Conv(image, np.full((8, 3, 2, 2), 1 / 12, np.float32), strides=[2, 2]))
    for _ in STRIDES:
        x = b.Conv(x, np.full((8, 8, 2, 2), 1 / 32, np.float32) + 0.002 * b.weights(8, 8, 2, 2), strides=[2, 2])
        x = b.Mul(x, b.Sigmoid(b.Mul(x, np.float32(8))))
        kernel = 0.02 * b.weights(len(biases), 8, 1, 1)
        kernel[scores] += 1.5
        yield b.Conv(x, kernel, np.float32(biases))


def _grid(rows, columns):
    return np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1).astype(np.float32)


def _anchored_rows(b):
    levels = []
    maps = _maps(b, b.input("image", [1, 3, SIDE, SIDE]), [0, 0, 0, 0, -8, 3, -3] * 3, [4, 11, 18])
    for stride, head in zip(STRIDES, maps, strict=True):
        cells = SIDE // stride
        fields = b.Sigmoid(b.Transpose(b.Reshape(head, ints(1, 3, 7, cells, cells)), perm=[0, 1, 3, 4, 2]))
        centre, size, scores = b.Split(fields, ints(2, 2, 1 + CLASSES), axis=4, outputs=3)
        grid = np.broadcast_to(_grid(cells, cells) - 0.5, (1, 3, cells, cells, 2))
        centre = b.Mul(b.Add(b.Mul(centre, np.float32(2)), grid), np.float32(stride))
        size = b.Mul(b.Pow(b.Mul(size, np.float32(2)), np.float32(2)), np.full(grid.shape, 20, np.float32))
        levels.append(b.Reshape(b.Concat(centre, size, scores, axis=4), ints(1, 3 * cells**2, 7)))
    return b.Concat(*levels, axis=1)


def anchored():
    """Rows of [1, boxes, 5 + classes] with three anchors to a cell, as in YOLOv5."""
    b = Builder()
    return b.model(rows=_anchored_rows(b))


def suppressing():
    """The same, with suppression in the graph, and boxes and scores as separate outputs."""
    b = Builder()
    boxes, scores, _ = b.Split(_anchored_rows(b), ints(4, 1, CLASSES), axis=2, outputs=3)
    limits = ints(10), np.float32([0.1]), np.float32([0.5])
    chosen = b.NonMaxSuppression(boxes, b.Transpose(scores, perm=[0, 2, 1]), *limits, center_point_box=1)
    rows = b.Gather(chosen, np.int64(2), axis=1)
    return b.model(boxes=b.Gather(boxes, rows, axis=1), scores=b.Gather(scores, rows, axis=1))


def _points(b, head, stride):
    """The cells' centres as [1, 2, cells] and their strides as [1, cells], computed from the map's shape."""
    sides = [b.Cast(b.Gather(b.Shape(head), np.int64(axis)), to=1) for axis in (3, 2)]
    lines = [b.Range(np.float32(0.5), side, np.float32(1)) for side in sides]
    planes = [b.Expand(line, b.Shape(head, start=2)) for line in (lines[0], b.Reshape(lines[1], ints(-1, 1)))]
    points = b.Concat(*(b.Reshape(plane, ints(1, 1, -1)) for plane in planes), axis=1)
    return points, b.Expand(np.float32([[stride]]), b.Shape(points, start=2))


def anchor_free(dynamic=False, width=SIDE):
    """Columns of [1, 4 + classes, cells] with a distribution for each distance, as in YOLOv8."""
    b = Builder()
    image = b.input(
        "image", [1, 3, "height", "width"] if dynamic else [1, 3, SIDE, width], {"height": SIDE, "width": SIDE}
    )
    maps = list(_maps(b, image, [0, 1, 2, 0] * 4 + [-8, -8], [16]))
    fields = b.Concat(*(b.Reshape(head, ints(1, 16 + CLASSES, -1)) for head in maps), axis=2)
    bins, scores = b.Split(fields, ints(16, CLASSES), axis=1, outputs=2)
    odds = b.Softmax(b.Transpose(b.Reshape(bins, ints(1, 4, 4, -1)), perm=[0, 2, 1, 3]), axis=1)
    distances = b.Reshape(b.Conv(odds, np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)), ints(1, 4, -1))
    if dynamic:
        levels = [_points(b, head, stride) for head, stride in zip(maps, STRIDES, strict=True)]
        points, strides = (b.Concat(*parts, axis=-1) for parts in zip(*levels, strict=True))
    else:
        grids = [_grid(SIDE // stride, width // stride).reshape(-1, 2) + 0.5 for stride in STRIDES]
        points = np.concatenate(grids).T[None]
        strides = np.repeat(np.float32(STRIDES), list(map(len, grids)))[None]
    before, after = (b.Slice(distances, ints(start), ints(start + 2), ints(1)) for start in (0, 2))
    first, last = b.Sub(points, before), b.Add(points, after)
    boxes = b.Concat(b.Div(b.Add(first, last), np.float32(2)), b.Sub(last, first), axis=1)
    return b.model(columns=b.Concat(b.Mul(boxes, strides), b.Sigmoid(scores), axis=1))


def undecoded():
    """Rows of offsets from their cells and logarithmic sizes, behind a stem of slices, as in YOLOX."""
    b = Builder()
    image, end = b.input("image", [1, 3, 128, 128]), ints(2**63 - 1)
    halves = [b.Slice(image, ints(row), end, ints(2), ints(2)) for row in (0, 1)]
    x = b.Concat(*(b.Slice(half, ints(column), end, ints(3), ints(2)) for column in (0, 1) for half in halves), axis=1)
    x = b.Conv(x, np.full((8, 12, 2, 2), 1 / 48, np.float32) + 0.01 * b.weights(8, 12, 2, 2), strides=[2, 2])
    levels = []
    for bias in (-6, -30, -30):
        x = b.Relu(b.Conv(x, np.full((8, 8, 2, 2), 1 / 32, np.float32), strides=[2, 2]))
        boxes = b.Conv(x, 0.02 * b.weights(4, 8, 1, 1), np.float32([0.5, 0.5, -0.1, 0.9]))
        scores = b.Sigmoid(b.Conv(x, np.full((3, 8, 1, 1), 1.5, np.float32), np.float32([bias, 0, -30])))
        levels.append(b.Reshape(b.Concat(boxes, scores, axis=1), ints(1, 7, -1)))
    return b.model(rows=b.Transpose(b.Concat(*levels, axis=2), perm=[0, 2, 1]))
