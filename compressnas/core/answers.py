"""Two models' answers to one sample, in words and pictures, by the kind of the output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch

import numpy as np
from PIL import Image
from scipy.special import softmax

from compressnas.quality.kinds.base import OutputKind
from compressnas.quality.kinds.box_layouts import CONFIDENT, Layout
from compressnas.quality.kinds.boxes import Boxes, Detections, detect, match
from compressnas.quality.kinds.classes import Classes
from compressnas.quality.kinds.ctc import Ctc, edit_distance
from compressnas.quality.kinds.dense import Dense
from compressnas.quality.outputs import Outputs
from compressnas.reporting import pictures

MOST_LISTED = 5
ROUNDING = 1e-4  # Of an output's largest value. Two runtimes differ by this much on one model.
SIDES = ("Original", "Result")

type Runs = tuple[Outputs, Outputs]  # The original's and the result's, as is every pair here.


@dataclass(frozen=True)
class Names:
    """What a model's numbers stand for, as far as that is known."""

    classes: Mapping[int, str]
    characters: Sequence[str] = ()  # Without the blank.

    def of_class(self, number: int) -> str:
        return self.classes.get(number, f"class {number}") if number >= 0 else "NaN"


@dataclass(frozen=True)
class Backdrop:
    """A sample as a small picture, with the form in which the model took it."""

    image: Image.Image
    width: int
    height: int
    channels_last: bool


@dataclass(frozen=True)
class Contrast:
    """Two answers that differ."""

    gap: float  # By how much, on a scale that holds for one output only.
    words: Sequence[str]
    draw: Callable[[Backdrop], dict[str, Image.Image]] | None = None  # Gives pictures by their captions.


def _listed(items: Sequence[str], count: int | None = None) -> str:
    """`count` is that of all the items, where only the first are given."""
    more = (count or len(items)) - MOST_LISTED
    return ", ".join(items[:MOST_LISTED]) + (f" and {more} more" if more > 0 else "") or "nothing"


def _value(array: np.ndarray, place: tuple[int, ...]) -> str:
    value = f"{array[place]:.5g}" if array.dtype.kind == "f" else str(array[place])
    return value if array.size == 1 else f"{value} at {list(map(int, place))}"


def _of_values(kind: OutputKind, runs: Runs) -> Contrast | None:
    original, result = arrays = [run[kind.outputs[0]] for run in runs]
    if original.shape != result.shape:
        return Contrast(np.inf, [f"the shape {list(array.shape)}" for array in arrays])
    changed = original != result
    if not changed.any():
        return None
    changes = changed.astype(np.float64)
    if original.dtype.kind in "fiu":
        changes[changed] = np.nan_to_num(np.abs(result[changed].astype(np.float64) - original[changed]), nan=np.inf)
    if original.dtype.kind == "f" and changes.max() <= ROUNDING * np.abs(original[np.isfinite(original)]).max(
        initial=0
    ):
        return None
    place = tuple(map(int, np.unravel_index(changes.argmax(), changes.shape)))
    return Contrast(float(changes[place]), [_value(array, place) for array in arrays])


@singledispatch
def contrast(kind: OutputKind, runs: Runs, names: Names) -> Contrast | None:
    """None where the two agree. Of a kind that has no reading below, it shows the value that changes most."""
    return _of_values(kind, runs)


@contrast.register
def _of_text(kind: Ctc, runs: Runs, names: Names) -> Contrast | None:
    texts = [kind.text(run) for run in runs]
    if not (edits := edit_distance(*texts)):
        return None
    if (alphabet := kind.symbols(names.characters, runs[0])) is None:
        return Contrast(edits, [" ".join(map(str, text)) for text in texts])
    return Contrast(
        edits, ["".join(alphabet[symbol] if symbol >= 0 else "\ufffd" for symbol in text) for text in texts]
    )


def _of_flags(arrays: Sequence[np.ndarray], threshold: float, names: Names) -> Contrast | None:
    original, result = tables = [array.reshape(-1, array.shape[-1]) for array in arrays]
    changed = np.argwhere((original > threshold) != (result > threshold))
    if not len(changed):
        return None

    def flag(table: np.ndarray, row: int, number: int) -> str:
        score, place = table[row, number], f" at {row}" if len(table) > 1 else ""
        return f"{names.of_class(number)}{place}: {'yes' if score > threshold else 'no'} ({score:.2f})"

    words = [_listed([flag(table, *at) for at in changed[:MOST_LISTED]], len(changed)) for table in tables]
    return Contrast(float(np.nan_to_num(np.abs(original - result)).sum()), words)


@contrast.register
def _of_classes(kind: Classes, runs: Runs, names: Names) -> Contrast | None:
    arrays, scores = [run[kind.outputs[0]] for run in runs], kind.scores
    if arrays[0].shape == arrays[1].shape and kind.threshold is not None:
        return _of_flags(arrays, kind.threshold, names)
    if arrays[0].shape != arrays[1].shape or scores is None:
        return _of_values(kind, runs)
    picks = [scores.choices(array).ravel() for array in arrays]
    changed = np.flatnonzero(picks[0] != picks[1])
    if not len(changed):
        return None
    odds = [np.nan_to_num(softmax(scores.logits(array), 1)) for array in arrays]

    def choice(side: int, row: int) -> str:
        number, place = picks[side][row], f" at {row}" if len(picks[side]) > 1 else ""
        return f"{names.of_class(number)}{place} ({odds[side][row, number]:.0%})"

    words = [_listed([choice(side, row) for row in changed[:MOST_LISTED]], len(changed)) for side in (0, 1)]
    return Contrast(float(np.abs(odds[0] - odds[1])[changed].sum()), words)


@contrast.register
def _of_maps(kind: Dense, runs: Runs, names: Names) -> Contrast | None:
    shape, other_shape = (run[kind.outputs[0]].shape for run in runs)
    if not kind.class_count or shape != other_shape:
        return _of_values(kind, runs)
    masks = [kind.mask(run) for run in runs]
    changed = masks[0] != masks[1]
    if not changed.any():
        return None

    def covered(mask: np.ndarray) -> str:
        numbers, counts = np.unique(mask[mask != 0], return_counts=True)
        if kind.threshold is not None:
            numbers = numbers - 1  # Each channel is a mask, and 0 is none of them.
        alone = kind.threshold is not None and len(mask) == np.prod(shape)
        parts = [
            f"{'the mask' if alone else names.of_class(numbers[at])} on {counts[at]:,} pixels"
            for at in np.argsort(-counts, kind="stable")
        ]
        return _listed(parts)

    def draw(backdrop: Backdrop) -> dict[str, Image.Image]:
        drawn = [pictures.with_mask(backdrop.image, mask.reshape(sides)) for mask in masks]
        changes = pictures.with_changes(backdrop.image, changed.reshape(sides))
        return dict(zip(SIDES, drawn, strict=True)) | {"Where they differ": changes}

    sides = [size for axis, size in enumerate(shape) if size > 1 and axis != kind.channel_axis]
    is_flat = len(sides) == 2 and np.prod(sides) == len(changed)
    words = [covered(masks[0]), f"{covered(masks[1])}; {changed.sum():,} pixels differ"]
    return Contrast(float(changed.sum()), words, draw if is_flat else None)


def _in_picture(layout: Layout, corners: Sequence[np.ndarray], backdrop: Backdrop) -> list[np.ndarray]:
    """Boxes come in pixels or in shares of the sides, and from TensorFlow's detectors with y first."""
    if np.nanmedian(np.abs(np.concatenate(corners)[:, 2:])) > 2:
        return [boxes / np.tile([backdrop.width, backdrop.height], 2) for boxes in corners]
    apart = layout.scores is not None and layout.scores.output != layout.coordinates.output
    y_first = backdrop.channels_last and layout.coding == "corners" and apart
    return [boxes[:, [1, 0, 3, 2]] if y_first else boxes for boxes in corners]


@contrast.register
def _of_boxes(kind: Boxes, runs: Runs, names: Names) -> Contrast | None:
    layout = kind.layout
    found = [detect(layout, run) for run in runs]
    credits = [np.zeros(len(boxes.rows)) for boxes in found]
    for first, second, credit in match(found[0], found[1], layout.by_row):
        credits[0][first] = credits[1][second] = credit
    shown = [np.flatnonzero(boxes.confidences >= CONFIDENT).tolist() for boxes in found]
    gap = sum(float((found[side].confidences * (1 - credits[side]))[shown[side]].sum()) for side in (0, 1))
    if not gap:
        return None

    def caption(boxes: Detections, at: int, drawn: bool = False) -> str:
        number = int(boxes.classes[at]) + (layout.background == 0)
        name = names.of_class(number)
        if drawn and not (number in names.classes and name.isascii() and name.isprintable()):
            name = f"#{number}"  # Short, and in the letters that the pictures' font has.
        return f"{name[:20] if drawn else name} ({boxes.confidences[at]:.0%})"

    def words(side: int) -> str:
        count = len(shown[side])
        unmatched = [caption(found[side], at) for at in shown[side] if credits[side][at] < 1]
        counted = "1 box" if count == 1 else f"{count or 'no'} boxes"
        return f"{counted}; without a full match: {_listed(unmatched)}" if unmatched else counted

    def draw(backdrop: Backdrop) -> dict[str, Image.Image]:
        corners = _in_picture(layout, [found[side].corners[shown[side]] for side in (0, 1)], backdrop)
        drawn = {}
        for side, title in enumerate(SIDES):
            boxes = [
                pictures.Box(place.tolist(), caption(found[side], at, drawn=True), credits[side][at] == 1)
                for at, place in zip(shown[side], corners[side], strict=True)
            ]
            drawn[title] = pictures.with_boxes(backdrop.image, boxes)
        return drawn

    # Offsets from anchors that only the caller knows have no place in the picture.
    return Contrast(gap, [words(0), words(1)], None if layout.by_row else draw)
