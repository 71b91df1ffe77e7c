"""Which label belongs to which sample file, by their names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from unicodedata import normalize

from compressnas.errors import InputError
from compressnas.samples.text import read_text

_SUFFIXES = re.compile(r"(\.(jpe?g|png|bmp|webp|tiff?|gif|p[pg]m|wav|flac|ogg|mp3|np[yz]|txt))+$")
MASK_ENDING = re.compile(r"[_.-](mask|seg|segmentation|label|gt)$", re.IGNORECASE)


class _Name(NamedTuple):
    """A path as any system spells it, without regard to case."""

    place: int
    key: str
    traits: frozenset[str]  # Its folders and fuller names, which tell apart those with the same key.


def _parsed(place: int, name: str | Path) -> _Name:
    path = PurePosixPath(normalize("NFC", str(name)).strip().replace("\\", "/").lower())
    stem = _SUFFIXES.sub("", path.name)
    return _Name(place, MASK_ENDING.sub("", stem), frozenset([*path.parts, f"/{stem}"]))


def _nearest(name: _Name, others: Sequence[_Name]) -> list[_Name]:
    most = max((len(name.traits & other.traits) for other in others), default=0)
    return [other for other in others if len(name.traits & other.traits) == most]


def pair(files: Sequence[Path], names: Sequence[str | Path], origin: Path) -> list[int | None]:
    """For each sample file, the place of its name among the labels' names. Some file must have one."""
    samples = [_parsed(place, file.absolute()) for place, file in enumerate(files)]
    labels = [_parsed(place, name.absolute() if isinstance(name, Path) else name) for place, name in enumerate(names)]
    alike: dict[str, tuple[list[_Name], list[_Name]]] = defaultdict(lambda: ([], []))
    for side, parsed in enumerate((samples, labels)):
        for name in parsed:
            alike[name.key][side].append(name)
    places: list[int | None] = []
    for sample, file in zip(samples, files, strict=True):
        rivals, candidates = alike[sample.key]
        found = [label for label in _nearest(sample, candidates) if sample in _nearest(label, rivals)]
        if len(found) > 1:
            first, second = (names[label.place] for label in found[:2])
            raise InputError(f"Both '{first}' and '{second}' in {origin} may be the label of {file}; keep one.")
        if found and len(twins := _nearest(found[0], rivals)) > 1:
            raise InputError(
                f"'{names[found[0].place]}' in {origin} may be the label of {files[twins[0].place]} or of "
                f"{files[twins[1].place]}; name its subfolder too."
            )
        places.append(found[0].place if found else None)
    if all(place is None for place in places):
        named = f"names such as '{PurePosixPath(names[0]).name}'" if names else "no names"
        raise InputError(
            f"The labels match no sample: {origin} has {named}, and the samples have names such as "
            f"'{files[0].name}'; give the labels of these samples."
        )
    return places


def read_lines(path: Path) -> list[str]:
    return re.split(r"\r\n?|\n", read_text(path))
