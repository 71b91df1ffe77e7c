"""Models whose outputs are known in advance, and judges of them."""

from dataclasses import dataclass

import numpy as np
from graphs import Builder, ints
from scipy.special import expit

from compressnas.core.model import load_model
from compressnas.quality.judge import Judge

COUNT = 120
CELLS = np.indices((6, 6)).reshape(2, -1).T * 50.0 + 25


@dataclass
class Replay:
    """A model that looks each sample's outputs up in tables, through the operators that a real one ends with."""

    tables: dict
    endings: dict
    labels: np.ndarray | None = None
    outputs: str | None = None
    metric: object = None

    def __post_init__(self):
        self.count = len(next(iter(self.tables.values())))
        b, ends = Builder(), {}
        image = b.input("image", [1, 3, 32, 32])
        row = b.Cast(b.Slice(b.Reshape(image, ints(-1)), ints(0), ints(1)), to=7)
        for name, table in self.tables.items():
            ends[name] = self.endings.get(name, lambda b, x: x)(b, b.Gather(table, row))
            b.types[name] = {"i": 7}.get(table.dtype.kind, 1)
        images = 1000 * b.random.normal(size=(self.count, 3, 32, 32)).astype(np.float32)
        images[:, 0, 0, 0] = np.arange(self.count)
        data = {"image": images} | ({} if self.labels is None else {"labels": self.labels})
        self.proto, self.images = b.model(**ends), images
        self.loaded = load_model(self.proto, data, outputs=self.outputs)
        self.judge = Judge(self.loaded.reference, self.loaded.kinds, self.metric)
        self.runs = [self.loaded.run({"image": image[None]}) for image in images]

    @property
    def kinds(self):
        return {name: kind.name for name, kind in self.loaded.kinds.items()}

    def runner(self, change):
        """`change(sample, *outputs)` gives the other model's outputs."""

        def run(feed):
            sample = int(feed["image"][0, 0, 0, 0])
            changed = change(sample, *(output.copy() for output in self.runs[sample]))
            return list(changed) if isinstance(changed, tuple | list) else [changed]

        return run

    def assess(self, change=lambda sample, *outputs: outputs):
        return self.judge.assess(self.runner(change), np.arange(self.count))


def softmax(b, x):
    return b.Softmax(x, axis=-1)


def linear(b, x):
    return b.ReduceMean(b.Concat(*[b.Unsqueeze(x, ints(0))] * 2, axis=0), ints(0), keepdims=0)


def joined(b, x):
    return b.Concat(x, axis=1)


def logits(random, choices, classes, lead=7):
    return (random.normal(size=(*choices.shape, classes)) + lead * np.eye(classes)[choices]).astype(np.float32)


def objects(random, classes=5):
    """Centres and sizes as [sample, cell, 4], and scores as [sample, cell, class], with a few objects a sample."""
    shape = COUNT, len(CELLS)
    boxes = np.concatenate([CELLS + random.normal(0, 4, (*shape, 2)), random.uniform(20, 40, (*shape, 2))], 2)
    present = np.eye(classes)[random.integers(classes, size=shape)] * (random.random((*shape, 1)) < 0.1)
    return boxes.astype(np.float32), expit(random.normal(-7, 0.5, present.shape) + 9 * present).astype(np.float32)


def corners(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def frames(random, symbols=12):
    """Choices as CTC makes them: single peaks between blanks."""
    choices = np.zeros((COUNT, 24), int)
    choices[:, 1::4] = random.integers(1, symbols, (COUNT, 6))
    return choices


def squares(random, classes=3):
    """Masks with one small square each."""
    masks = np.zeros((COUNT, 32, 32), int)
    for mask in masks:
        top, left = random.integers(28, size=2)
        mask[top : top + 4, left : left + 4] = random.integers(1, classes)
    return masks


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


# One model for each kind that is judged by itself.
EXAMPLES = {
    "classes": lambda random: Replay({"y": logits(random, random.integers(6, size=COUNT), 6)}, {"y": softmax}),
    "regression": lambda random: Replay({"y": (random.normal(size=(COUNT, 3)) * [1, 50, 0.01]).astype("f")}, {}),
    "embedding": lambda random: Replay({"y": unit(random.normal(size=(COUNT, 24)))}, {}),
    "dense": lambda random: Replay(
        {"y": logits(random, squares(random), 3).transpose(0, 3, 1, 2)}, {"y": lambda b, x: b.Softmax(x, axis=1)}
    ),
    "boxes": lambda random: Replay({"y": np.concatenate(objects(random), 2).transpose(0, 2, 1)}, {"y": joined}),
    "ctc": lambda random: Replay({"y": logits(random, frames(random), 12)}, {"y": softmax}),
}
