"""Where detectors keep their boxes, scores and classes, found from their outputs' values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import expit, softmax

from compressnas.quality.outputs import Context, Output, Outputs

CONFIDENT = 0.25
STRIDES = ((8, 16, 32), (8, 16, 32, 64))
ANCHOR_VARIANCES = (0.1, 0.1, 0.2, 0.2)  # By which SSD's offsets are stored.
EXAMPLES = 8

# Rows that are already detections: the first coordinate's column, the score's and the class's.
_FINISHED = ((0, 4, 5), (0, 5, 4), (2, 1, 0), (1, 6, 5), (1, 5, 6), (3, 2, 1))


@dataclass(frozen=True)
class Columns:
    """Some columns of an output that is read as a table with a row for each box."""

    output: str
    axis: int | None  # That the columns lie along; None for a single column.
    start: int = 0
    stop: int | None = None

    def read(self, outputs: Outputs) -> np.ndarray:
        array = outputs[self.output]
        table = array.reshape(-1, 1) if self.axis is None else np.moveaxis(array, self.axis, -1)
        return table.reshape(-1, table.shape[-1])[:, self.start : self.stop]


@dataclass(frozen=True)
class Layout:
    """How a detector's outputs become boxes with confidences."""

    coordinates: Columns
    scores: Columns | None = None  # None where only the boxes come out.
    labels: Columns | None = None
    count: str | None = None  # The output that says how many rows are detections.
    extras: Columns | None = None  # Key points or mask coefficients.
    objectness: bool = False  # The first score multiplies the others.
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    background: int | None = None
    coding: Literal["corners", "centre", "grid", "anchor"] = "centre"
    by_row: bool = False  # The coordinates are relative to their row, so boxes of different rows never meet.
    grid: np.ndarray | None = None  # [row, (x, y, stride)]

    @property
    def outputs(self) -> tuple[str, ...]:
        names = [columns.output for columns in (self.coordinates, self.scores, self.labels) if columns]
        return tuple(dict.fromkeys([*names, *filter(None, [self.count])]))

    def confidences(self, outputs: Outputs) -> np.ndarray:
        """[row, class]"""
        if self.scores is None:
            return np.ones((len(self.coordinates.read(outputs)), 1), np.float32)
        scores = self.scores.read(outputs).astype(np.float32)
        if self.activation != "none":
            scores = expit(scores) if self.activation == "sigmoid" else softmax(scores, 1)
        if self.objectness:
            scores = scores[:, :1] * scores[:, 1:]
        if self.background is not None:
            scores = np.delete(scores, self.background, 1)
        if self.count is not None:
            scores[int(outputs[self.count].item()) :] = 0
        return scores

    def corners(self, outputs: Outputs, rows: np.ndarray) -> np.ndarray:
        table = self.coordinates.read(outputs)
        boxes = table[rows].astype(np.float64)
        if self.coding == "corners":
            return boxes
        if self.coding == "anchor":
            boxes = boxes * ANCHOR_VARIANCES
        centres, sizes = (
            boxes[:, :2],
            np.abs(boxes[:, 2:]) if self.coding == "centre" else np.exp(boxes[:, 2:].clip(max=30)),
        )
        if self.grid is not None and len(self.grid) == len(table):
            cells, strides = self.grid[rows, :2], self.grid[rows, 2:]
            centres, sizes = (centres + cells) * strides, sizes * strides
        return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _examples(outputs: Sequence[Output]) -> list[Outputs]:
    return [{output.name: output.examples[index] for output in outputs} for index in range(len(outputs[0].examples))]


def _column_axes(output: Output) -> list[int]:
    """The axes of a fixed size that could hold a box's fields, the shorter first."""
    shapes = np.array([example.shape for example in output.examples])
    if shapes.shape[1] < 2 or np.sum(shapes.max(0) > 1) > 2:
        return []
    fixed = [axis for axis in range(1, shapes.shape[1]) if np.ptp(shapes[:, axis]) == 0 and shapes[0, axis] >= 4]
    return sorted(fixed, key=lambda axis: shapes[0, axis])


def _all_rows(columns: Columns, examples: Sequence[Outputs]) -> np.ndarray:
    return np.concatenate([columns.read(outputs) for outputs in examples]).astype(np.float32)


def _is_whole(table: np.ndarray) -> np.ndarray:
    return (table == table.round()).all(0)


def _grid(image_size: tuple[int, ...] | None, rows: int) -> np.ndarray | None:
    """YOLOX's cells, if the rows are exactly those."""
    for strides in STRIDES if image_size else ():
        assert image_size is not None
        cells = [np.indices([-(-side // stride) for side in image_size]).reshape(2, -1)[::-1].T for stride in strides]
        if sum(map(len, cells)) == rows:
            return np.vstack([np.c_[at, np.full(len(at), stride)] for at, stride in zip(cells, strides, strict=True)])
    return None


def _with_coding(layout: Layout, output: Output, examples: Sequence[Outputs], context: Context) -> Layout:
    tables = [layout.coordinates.read(outputs).astype(np.float32) for outputs in examples]
    boxes = np.concatenate(tables)
    boxes = boxes[boxes.any(1)]  # Without the padding.
    ordered = len(boxes) and np.mean((boxes[:, 2:] >= boxes[:, :2]).all(1)) > 0.98
    finished = output.is_selection or not output.keeps_its_shape or layout.labels is not None
    if not finished and np.mean(boxes[:, 2:] < 0) > 0.05:  # Sizes are logarithms.
        grid = _grid(context.image_size, len(tables[0]))
        return replace(layout, coding="anchor" if grid is None else "grid", grid=grid, by_row=grid is None)
    by_row = False
    if not finished and len(tables) > 1:  # In a decoded grid, the row all but decides where its box lies.
        places = np.stack(tables)[..., :2]
        by_row = bool(places.mean(0).var(0).sum() < places.var(0).mean(0).sum())
    if by_row and layout.objectness and (grid := _grid(context.image_size, len(tables[0]))) is not None:
        return replace(layout, coding="grid", grid=grid)
    return replace(layout, coding="corners" if ordered and not by_row else "centre", by_row=by_row)


def _with_scoring(layout: Layout, examples: Sequence[Outputs], beside_coordinates: bool) -> Layout:
    assert layout.scores is not None
    scores = _all_rows(layout.scores, examples)
    if not len(scores):
        return layout
    are_logits = scores.min() < 0 or scores.max() > 1
    if scores.shape[1] > 1:
        winners = np.bincount(scores.argmax(1), minlength=scores.shape[1])
        competing = softmax(scores, 1).max(1).mean() > 0.5 if are_logits else np.allclose(scores.sum(1), 1, atol=0.01)
        if competing and winners.max() > 0.6 * len(scores) and winners.argmax() in (0, len(winners) - 1):
            return replace(layout, activation="softmax" if are_logits else "none", background=int(winners.argmax()))
    if are_logits:
        return replace(layout, activation="sigmoid")
    if scores.shape[1] < 2 or not beside_coordinates:
        return layout
    # A class excludes the others, where objectness comes with one of them.
    first, usual = scores[:, 0] > CONFIDENT, layout.scores.axis != 1  # It is usual where the fields come last.
    if not first.any():
        return replace(layout, objectness=usual)
    return replace(layout, objectness=bool(np.mean(scores[first, 1:].max(1) > CONFIDENT) > (0.7 if usual else 0.98)))


def _in_one_output(output: Output, stated: bool) -> Layout | None:
    examples = _examples([output])[:EXAMPLES] if output.examples[0].size > 1e5 else _examples([output])
    assembled = stated or output.is_selection or output.is_assembled
    for axis in _column_axes(output):
        table = _all_rows(Columns(output.name, axis), examples)
        width = table.shape[1]
        if width < 5 or not len(table) or (len(output.shape) == 2 and len(table) == len(examples) and not stated):
            continue
        unit, whole = np.asarray(((table >= 0) & (table <= 1)).all(0)), _is_whole(table)

        def columns(start: int, stop: int | None, axis: int = axis) -> Columns:
            return Columns(output.name, axis, start, stop)

        for first, score, label in _FINISHED if assembled else ():
            last = max(first + 3, score, label)
            if last >= width or not (whole[label] and unit[score]) or whole[score] or table[:, label].min() < -1:
                continue
            if first == 0 or (last == width - 1 and whole[: min(first, score, label)].all()):
                extras = columns(last + 1, None) if last + 1 < width else None
                return Layout(
                    columns(first, first + 4), columns(score, score + 1), columns(label, label + 1), extras=extras
                )
        stop = 4 + int(np.append(unit[4:], False).argmin())
        # Where the coordinates lie between 0 and 1 too, only many rows of little confidence tell boxes from key points.
        sparse = len(table) > width * len(examples) and np.median(table[:, 4]) < CONFIDENT / 2
        if stop > 4 and ((assembled and sparse) if unit[:4].any() else (assembled or stop == width)):
            layout = Layout(columns(0, 4), columns(4, stop), extras=columns(stop, None) if stop < width else None)
            return _with_scoring(layout, examples, beside_coordinates=True)
    return None


def _row_counts(columns: Columns, output: Output) -> list[int]:
    return [len(columns.read({output.name: example})) for example in output.examples]


def _with_companions(layout: Layout, output: Output, context: Context) -> Layout:
    """Other outputs with the same rows hold the scores or the classes."""
    rows = _row_counts(layout.coordinates, output)
    for other in context.outputs.values():
        if other is output or other.examples[0].dtype.kind in "OUS":
            continue
        values = np.concatenate([example.ravel() for example in other.examples[:EXAMPLES]])
        whole = bool(len(values)) and bool(_is_whole(values)) if other.is_real else True
        if [example.size for example in other.examples] == rows:
            if whole and layout.labels is None:
                layout = replace(layout, labels=Columns(other.name, None))
            elif not whole and layout.scores is None:
                layout = replace(layout, scores=Columns(other.name, None))
        elif whole and output.is_selection and other.keeps_its_shape and other.examples[0].size == 1:
            layout = replace(layout, count=other.name) if values.max() <= max(rows) else layout
        elif layout.scores is None and other.is_real:
            axes = (axis for axis in range(len(other.shape) - 1, 0, -1) if other.shape[axis] > 1)
            fitting = [
                Columns(other.name, axis) for axis in axes if _row_counts(Columns(other.name, axis), other) == rows
            ]
            layout = replace(layout, scores=fitting[0]) if fitting else layout
    return layout


def find_layout(output: Output, context: Context, stated: bool) -> Layout | None:
    """If this output holds the coordinates of boxes."""
    if not output.is_real:
        return None
    layout = _in_one_output(output, stated)
    if layout is not None:
        alone = layout.labels is not None or layout.scores is None or layout.scores.stop != 5
        layout = layout if alone else _with_companions(layout, output, context)
    elif axes := [axis for axis in _column_axes(output) if output.shape[axis] == 4]:
        layout = _with_companions(Layout(Columns(output.name, axes[-1])), output, context)
        several = max(_row_counts(layout.coordinates, output)) > 1 or output.is_selection
        scored = layout.scores is not None and context.image_size is not None and not output.sums_to_one(axes[-1])
        if not (stated or several and (scored or output.is_selection)):
            return None
    if layout is None:
        return None
    examples = _examples([context.outputs[name] for name in layout.outputs])[: 2 * EXAMPLES]
    if layout.scores is not None and layout.scores.output != output.name:
        layout = _with_scoring(layout, examples, beside_coordinates=False)
    return _with_coding(layout, output, examples, context)
