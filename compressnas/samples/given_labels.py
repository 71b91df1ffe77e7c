"""Labels that are given apart from the samples: a path, or a sequence with one label for each sample."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compressnas.errors import InputError
from compressnas.files import content_key
from compressnas.samples.annotations.catalogue import read_labels
from compressnas.samples.annotations.transcripts import alphabet
from compressnas.samples.folders import plain_name
from compressnas.samples.preprocess import class_numbers
from compressnas.samples.sources import LABELS, Sample, Source, as_array, boxed


class _Labelled(Source):
    """Another source's samples, each with its label in place of any that it had."""

    must_use_labels = True

    def __init__(self, source: Source, labels: Any, notes: Sequence[str]) -> None:
        self._source = source
        self._numbers = _stacked(labels)
        self._labels = labels
        self.groups = source.groups
        self.metadata = {**source.metadata, "class_names": None}
        self.notes = [*(note for note in source.notes if "used as labels" not in note), *notes]
        if source.fingerprint:  # Labels other than numbers only judge, so they change nothing that is stored.
            self.fingerprint = content_key(source.fingerprint, self._numbers is None or self._numbers.tobytes())

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Sample:
        label = boxed(self._labels[index]) if self._numbers is None else np.asarray(self._numbers[index])
        return self._source[index] | {LABELS: label}

    def hashing_order(self) -> Iterable[int]:
        return self._source.hashing_order()


def _stacked(labels: Any) -> np.ndarray | None:
    """The labels as one array, if they are numbers of one shape."""
    if hasattr(labels, "shape") and (whole := as_array(labels)).dtype.kind in "biuf":
        return whole
    arrays: list[np.ndarray] = []
    for array in map(as_array, labels):
        if array.dtype.kind not in "biuf" or (arrays and array.shape != arrays[0].shape):
            return None
        arrays.append(array)
    return np.stack(arrays) if arrays else None


def _as_classes(labels: Any, metadata: Mapping[str, str]) -> Any:
    """Texts that all name one of the model's classes, or are all numbers, become class numbers."""
    if not all(isinstance(label, str) for label in labels):
        return labels
    known = {plain_name(name): number for name, number in class_numbers(metadata).items()}
    if all(plain_name(label) in known for label in labels):
        return [known[plain_name(label)] for label in labels]
    return [int(label) for label in labels] if all(label.isdecimal() for label in labels) else labels


def with_labels(source: Source, labels: Any, metadata: Mapping[str, str]) -> Source:
    """The samples with these labels, if there are any, and with the alphabet that transcripts need."""
    path = Path(labels).expanduser() if isinstance(labels, str | os.PathLike) else None
    symbols = alphabet(metadata, path)
    source.metadata = {**source.metadata, "alphabet": symbols}
    if labels is None:
        return source
    notes: list[str] = []
    if path is not None:
        labels, notes = read_labels(path, source, metadata)
    if isinstance(labels, Mapping) or not isinstance(labels, Iterable) or getattr(labels, "ndim", 1) == 0:
        raise InputError(f"The labels cannot be a {type(labels).__name__}; give a path, or one label for each sample.")
    if not isinstance(labels, Sequence | np.ndarray):  # A table's column is indexed by its own keys.
        labels = list(labels)
    if len(labels) != len(source):
        raise InputError(f"There are {len(labels)} labels for {len(source)} samples; give one for each, in order.")
    return _Labelled(source, _as_classes(labels, metadata) if path and not symbols else labels, notes)
