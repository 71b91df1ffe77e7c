"""Labelled boxes from a COCO JSON file or from YOLO text files."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from compressnas.errors import InputError, first_line
from compressnas.samples.annotations.pairing import pair, read_lines
from compressnas.samples.annotations.placement import Placement
from compressnas.samples.folders import plain_name
from compressnas.samples.preprocess import class_numbers

CLASS_LISTS = ("classes.txt", "obj.names")
LEAST_VISIBLE = 0.5  # Of a box. One that a crop leaves less of need not be found.
MOST_OVERHANG = 0.5  # Of the picture. A YOLO coordinate further out is in pixels.
_YOLO_LINE = re.compile(r"\s*\d+(\.0*)?([\s,]+[-+.\deE]+){4,}\s*")


@dataclass(frozen=True)
class LabelledBoxes:
    """The objects in one picture."""

    corners: np.ndarray  # [box, (left, top, right, bottom)] in the pixels of the model's input.
    classes: np.ndarray
    crowd: np.ndarray  # Such a box need not be found, and a detection within it is no mistake.
    placement: Placement
    categories: tuple[int, ...]  # All the class numbers that the labels have, in order.
    by_name: bool  # Whether they are already the model's, by its names for them.


class _Drawn(NamedTuple):
    """One picture's boxes as a file has them."""

    rows: np.ndarray  # [box, (class, crowd, left, top, right, bottom)], in shares of the picture.
    unturned: bool = False


type Found = tuple[list[LabelledBoxes | None], list[str]]  # Each sample's boxes, and notes for the user.


def read_coco(path: Path, files: Sequence[Path], placements: Sequence[Placement], metadata: Mapping[str, str]) -> Found:
    try:
        content = json.loads(path.read_bytes())
        images = [(image["id"], str(image["file_name"]), image) for image in content["images"]]
        names = {int(category["id"]): str(category.get("name", "")) for category in content["categories"]}
        rows = defaultdict(list)
        for entry in content["annotations"]:
            x, y, width, height = map(float, entry["bbox"])
            crowd = int(entry.get("iscrowd") or 0)
            rows[str(entry["image_id"])].append((int(entry["category_id"]), crowd, x, y, x + width, y + height))
        sizes = [(int(image.get("width") or 0), int(image.get("height") or 0)) for _, _, image in images]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise InputError(
            f"{path} is not COCO JSON with boxes ({cause}); give a file with 'images', 'categories', "
            "and 'annotations' that each have a 'bbox'."
        ) from error
    drawn: list[_Drawn | None] = []
    for file, placement, place in zip(files, placements, pair(files, [i[1] for i in images], path), strict=True):
        if place is None:
            drawn.append(None)
            continue
        size = sizes[place] if all(sizes[place]) else placement.file_size
        table = np.reshape(rows[str(images[place][0])], (-1, 6)) / (1, 1, *size, *size)
        drawn.append(_Drawn(table, placement.is_unturned(size, file)))
    return _placed(drawn, placements, names, metadata, path)


def is_yolo(texts: Sequence[Path]) -> bool:
    """Whether most of these text files that hold anything begin with a box."""
    firsts = [line for path in texts[:100] for line in [*filter(str.strip, read_lines(path))][:1]]
    return 2 * sum(bool(_YOLO_LINE.fullmatch(line)) for line in firsts) >= len(firsts)


def read_yolo(
    folder: Path, texts: Sequence[Path | None], placements: Sequence[Placement], metadata: Mapping[str, str]
) -> Found:
    """`texts` has each sample's file. A picture without one has no objects."""
    if metadata.get("task") == "obb":
        raise InputError("The model's boxes are rotated, and mAP is computed for upright ones; leave --labels out.")
    pose = metadata.get("task") == "pose"
    drawn = [_Drawn(np.reshape(_yolo_rows(text, pose) if text else [], (-1, 6))) for text in texts]
    first = next(filter(None, texts))
    lists = [parent / name for parent in (first.parent, folder, folder.parent) for name in CLASS_LISTS]
    listed = next((read_lines(path) for path in lists if path.is_file()), [])
    boxes, notes = _placed(drawn, placements, dict(enumerate(filter(str.strip, listed))), metadata, folder)
    if missing := texts.count(None):
        notes.append(f"{missing} of the {len(texts)} images have no text file in {folder}, so they show no objects.")
    return boxes, notes


def _yolo_rows(path: Path, pose: bool) -> list[list[float]]:
    rows = []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            rows.append(_yolo_row([*map(float, line.split())], pose))
        except ValueError:
            raise InputError(
                f"Line {number} of {path} is '{line.strip()[:60]}'; give a class number, and then a box's centre, "
                "width and height, or a polygon's points, as shares of the image from 0 to 1."
            ) from None
    return rows


def _yolo_row(numbers: list[float], pose: bool) -> list[float]:
    category, x, y, width, height, *rest = numbers
    has_key_points = pose or (len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2} and 2 in rest[2::3])
    if rest and len(rest) % 2 == 0 and not has_key_points:
        xs, ys = numbers[1::2], numbers[2::2]
        corners = [min(xs), min(ys), max(xs), max(ys)]
    else:  # A confidence or key points may follow.
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if category < 0 or not category.is_integer() or not all(abs(at - 0.5) <= 0.5 + MOST_OVERHANG for at in corners):
        raise ValueError(numbers)
    return [category, 0, *corners]


def _by_name(names: Mapping[int, str], metadata: Mapping[str, str]) -> dict[int, int]:
    """The model's number for each category whose name it knows."""
    known = {plain_name(name): number for name, number in class_numbers(metadata).items()}
    numbers = {category: known[plain_name(name)] for category, name in names.items() if plain_name(name) in known}
    in_order = {category: place for place, category in enumerate(sorted(names))}
    # The same list with a few other spellings, such as motorbike for motorcycle.
    same_list = len(names) == len(known) < 2 * len(numbers) and numbers.items() <= in_order.items()
    return in_order if same_list else numbers


def _placed(
    drawn: Sequence[_Drawn | None],
    placements: Sequence[Placement],
    names: Mapping[int, str],
    metadata: Mapping[str, str],
    origin: Path,
) -> Found:
    used = {int(category) for boxes in drawn if boxes for category in boxes.rows[:, 0]}
    if not used:
        raise InputError(f"{origin} has no box in any of the samples; give the labels of these samples.")
    numbers = _by_name(names, metadata)
    named = not used.isdisjoint(numbers)
    categories = tuple(sorted(set(numbers.values()) if named else {*names, *used}))
    found: list[LabelledBoxes | None] = []
    for boxes, placement in zip(drawn, placements, strict=True):
        if boxes is None:
            found.append(None)
            continue
        rows = boxes.rows[np.isin(boxes.rows[:, 0], list(numbers))] if named else boxes.rows
        classes = np.array([numbers[category] if named else category for category in rows[:, 0]], np.int64)
        whole = placement.boxes(rows[:, 2:], boxes.unturned)
        visible = whole.clip(0, placement.input_size * 2)
        crowd = (rows[:, 1] > 0) | (areas(visible) < LEAST_VISIBLE * areas(whole))
        found.append(LabelledBoxes(visible, classes, crowd, placement, categories, named))
    unknown = [f"'{names.get(category, category)}'" for category in sorted(used - set(numbers))] if named else []
    listed = ", ".join(unknown[:5]) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")
    return found, [f"The model has no class for {listed} in {origin}, so those boxes are left out."] if unknown else []


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2:] - corners[:, :2]).clip(min=0).prod(1)
