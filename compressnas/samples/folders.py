"""The files of a folder of samples, their order, and the classes that its subfolders stand for."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from natsort import natsorted

from compressnas.samples.preprocess import class_numbers
from compressnas.samples.sources import LABELS, Sample

_ANNOTATION_FOLDERS = {"masks", "labels", "annotations"}
_SPLIT_FOLDERS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def files_in(folder: Path) -> list[Path]:
    """Every file that is not hidden, in natural order: frame_2 comes before frame_10."""
    found = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    shown = [p for p in found if not any(part.startswith((".", "__MACOSX")) for part in p.relative_to(folder).parts)]
    return natsorted(sorted(shown), key=lambda path: path.parts)


def without_annotations(root: Path, paths: Sequence[Path]) -> list[Path]:
    """The files, less those of a folder such as `masks` that stands beside one called `images`."""
    folders = {folder for path in paths for folder in path.relative_to(root).parents}
    with_images = {folder.parent for folder in folders if folder.name.lower() == "images"}
    skipped = {one for one in folders if one.name.lower() in _ANNOTATION_FOLDERS and one.parent in with_images}
    return [path for path in paths if skipped.isdisjoint(path.relative_to(root).parents)]


def file_facts(paths: Sequence[Path]) -> list[tuple[str, int, int]]:
    """What changes when the files do."""
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(paths)]


def subfolder_names(root: Path, paths: Sequence[Path]) -> list[str | None]:
    """For each file, the first subfolder that tells the files apart, other than `train`, `val` and the like."""
    folders = [path.relative_to(root).parts[:-1] for path in paths]
    while all(folders):
        names = {parts[0] for parts in folders}
        if len(names) > 1 and not {name.lower() for name in names} <= _SPLIT_FOLDERS:
            break
        folders = [parts[1:] for parts in folders]
    return [parts[0] if parts else None for parts in folders]


class FolderLabels:
    """Each file's class, from its subfolder: by the model's names for its classes, by number, or in sorted order."""

    def __init__(self, root: Path, paths: Sequence[Path], metadata: Mapping[str, str]) -> None:
        self.notes: list[str] = []
        self.class_names: list[str] | None = None  # Only where their order is assumed.
        self._labels: list[int] | None = None
        subfolders = subfolder_names(root, paths) if root.is_dir() else [None]
        names = sorted(set(filter(None, subfolders)))
        if names and None in subfolders:
            loose = paths[subfolders.index(None)]
            self.notes.append(f"The subfolders of {root} are not used as labels, since {loose} is in none of them.")
        elif names and (numbers := self._numbers(names, class_numbers(metadata))):
            self._labels = [numbers[name] for name in filter(None, subfolders)]

    def _numbers(self, names: list[str], stated: Mapping[str, int]) -> dict[str, int] | None:
        known = {plain_name(name): number for name, number in stated.items()}
        unknown = [name for name in names if plain_name(name) not in known]
        if not unknown:
            return {name: stated.get(name, known[plain_name(name)]) for name in names}
        if all(name.isdecimal() for name in names):
            return {name: int(name) for name in names}
        if len(unknown) < len(names):
            self.notes.append(f"The subfolders are not used as labels, since the model has no class '{unknown[0]}'.")
            return None
        self.class_names = names
        return {name: number for number, name in enumerate(names)}

    def of(self, file: int) -> Sample:
        """What to add to a sample from the file at this place."""
        return {} if self._labels is None else {LABELS: np.array(self._labels[file])}


def plain_name(name: str) -> str:
    return name.strip().lower().replace("_", " ")
