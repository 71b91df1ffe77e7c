"""Which format the labels at a path are in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from compressnas.errors import InputError
from compressnas.samples import array_files, images
from compressnas.samples.annotations import boxes, transcripts
from compressnas.samples.annotations.masks import Masks
from compressnas.samples.annotations.pairing import MASK_ENDING, pair, read_lines
from compressnas.samples.annotations.placement import Placement
from compressnas.samples.folders import files_in
from compressnas.samples.sources import Source

_USAGE = "COCO JSON, a folder of YOLO text files, masks or transcripts, a table of names and texts, or an .npy file"

type Labels = tuple[Any, list[str]]  # A label or None for each sample, and notes for the user.


def is_label_file(file: Path, data: Path, labels: Path) -> bool:
    """Whether a file in the samples' folder is one of the labels, and so no sample."""
    if labels.resolve() == data.resolve():
        return bool(MASK_ENDING.search(file.stem))
    return (
        data.resolve() in labels.resolve().parents and labels.resolve() in (file.parent.resolve() / file.name).parents
    )


def read_labels(path: Path, source: Source, metadata: Mapping[str, str]) -> Labels:
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_folder(path, source, metadata)
    if not path.is_file():
        raise InputError(f"There are no labels at {path}; check the path.")
    if suffix == ".npy":
        (array,) = array_files.stored_arrays(path).values()
        return array[()], []
    if suffix == ".json":
        placements = _placements(source, path)
        return boxes.read_coco(path, _files(source, path), placements, metadata)
    if suffix in transcripts.SUFFIXES:
        return transcripts.read_table(path, _files(source, path)), []
    raise InputError(f"{path} is in no format of labels; give {_USAGE}.")


def _read_folder(folder: Path, source: Source, metadata: Mapping[str, str]) -> Labels:
    files = _files(source, folder)
    samples = {file.resolve() for file in files}
    others = [path for path in files_in(folder) if path.resolve() not in samples]
    texts, pictures, tables = (
        [path for path in others if path.suffix.lower() in suffixes]
        for suffixes in ((".txt",), images.SUFFIXES, (".json", *transcripts.SUFFIXES))
    )
    tables = [path for path in tables if path.name not in (*boxes.CLASS_LISTS, transcripts.ALPHABET_FILE)]
    if len(tables) == 1 and not pictures and tables[0].stem not in {file.stem for file in files}:
        return read_labels(tables[0], source, metadata)
    if not (names := max(texts, pictures, key=len)):
        raise InputError(f"{folder} holds no .txt files or masks; give {_USAGE}.")
    paired = [None if place is None else names[place] for place in pair(files, names, folder)]
    if names is pictures:
        return Masks(paired, files, _placements(source, folder)), []
    if boxes.is_yolo([path for path in paired if path]):
        return boxes.read_yolo(folder, paired, _placements(source, folder), metadata)
    return [path and " ".join(read_lines(path)).strip() for path in paired], []


def _files(source: Source, labels: Path) -> Sequence[Path]:
    if source.divided:
        raise InputError(
            f"The labels in {labels} are for whole files, but {source.divided} is cut into frames; give images, or "
            "sounds that fit one frame, which frame= in --preprocess can lengthen."
        )
    if not source.files:
        raise InputError(
            f"The labels in {labels} go by file name, and these samples have none; give a folder with a file for each."
        )
    return source.files


def _placements(source: Source, labels: Path) -> Sequence[Placement]:
    if not isinstance(source, images.ImageFolder):
        raise InputError(f"The labels in {labels} are drawn on pictures; give the folder of those images as --data.")
    return source.placements
