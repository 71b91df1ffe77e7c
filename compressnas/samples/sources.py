"""What every format of samples provides, and the formats that come from Python: arrays, Datasets and loaders."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compressnas.errors import InputError

type Sample = dict[str, np.ndarray]
LABELS = "labels"
UNNAMED = "#{}"  # The key of an array that came by position.
_FOREIGN_FLOATS = ("bfloat", "float8")


class Source(ABC):
    """Samples in one format: a sequence whose items map names to arrays, and what the format knows about them."""

    fingerprint: str | None = None  # Stands for the samples in `Samples.key`; without one their values are hashed.
    metadata: Mapping[str, Any] = {}  # `vocabulary` for characters; `class_names` where their order is only assumed.
    groups: np.ndarray | None = None  # The recording that each sample is a frame or a window of.
    notes: Sequence[str] = ()  # Sentences for the user about what was left unused.
    files: Sequence[Path] = ()  # Each sample's file, where it has one.
    divided: Path | None = None  # A file of which a sample is only a part.
    must_use_labels = False  # They were given outright, so it is an error if they fit no output.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    def hashing_order(self) -> Iterable[int]:
        """The order in which the samples' values enter `Samples.key`."""
        return range(len(self))


class Arrays(Source):
    """Named arrays, or lists of arrays, whose first axis is the sample. A scalar holds for every sample."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = {name: np.asarray(c) if np.isscalar(c) else c for name, c in columns.items()}
        shapes = {name: (len(c),) if isinstance(c, Sequence) else tuple(c.shape) for name, c in self._columns.items()}
        self._counts = {name: shape[0] for name, shape in shapes.items() if shape}
        if len(set(self._counts.values())) > 1:
            raise InputError(f"The arrays differ in their number of samples, {self._counts}; put the sample first.")

    def __len__(self) -> int:
        return next(iter(self._counts.values()), 0)

    def __getitem__(self, index: int) -> Sample:
        return {name: as_array(column[index if name in self._counts else ()]) for name, column in self._columns.items()}


class Items(Source):
    """A Dataset: an item is an array, a mapping, or a tuple of the inputs followed by a label."""

    def __init__(self, items: Any, input_count: int) -> None:
        self._items = items
        self._input_count = input_count
        self.notes = _surplus(items[0], input_count) if len(items) else ()

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Sample:
        return _named(self._items[index], self._input_count)


class Spool(Source):
    """Samples written once to a temporary file, so that memory does not grow with them."""

    def __init__(self) -> None:
        self.bytes = 0
        self._objects: dict[int, Sample] = {}  # What has no bytes to write stays in memory.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        self._index: list[tuple[int, list[tuple[str, tuple[int, ...], np.dtype]]]] = []

    def append(self, sample: Sample) -> None:
        if objects := {name: array for name, array in sample.items() if array.dtype.hasobject}:
            self._objects[len(self)] = objects
            sample = {name: array for name, array in sample.items() if name not in objects}
        self._index.append((self.bytes, [(name, array.shape, array.dtype) for name, array in sample.items()]))
        self._file.seek(self.bytes)
        for array in sample.values():
            self.bytes += self._file.write(array.tobytes())

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Sample:
        offset, layout = self._index[index]
        self._file.seek(offset)
        sample = {name: np.empty(shape, dtype) for name, shape, dtype in layout}
        for array in sample.values():
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return sample | self._objects.get(index, {})


class Batches(Spool):
    """A DataLoader or any iterable of batches, which is read once."""

    def __init__(self, batches: Iterable[Any], input_count: int) -> None:
        super().__init__()
        for batch in batches:
            self.notes = _surplus(batch, input_count)
            samples = Arrays(_named(batch, input_count, _column))
            for index in range(len(samples)):
                self.append(samples[index])


def positional_names(input_count: int) -> list[str]:
    """The names for the parts of a tuple: the inputs, and then the labels."""
    return [*map(UNNAMED.format, range(input_count)), LABELS]


def boxed(value: Any) -> np.ndarray:
    """An array without axes that holds any object as it is."""
    box = np.empty((), object)
    box[()] = value
    return box


def unboxed(array: np.ndarray) -> Any:
    return array.item() if array.dtype.kind in "OU" and not array.ndim else array


def as_array(value: Any) -> np.ndarray:
    """Floats that NumPy lacks, such as bfloat16, become float32. What is no table of numbers or text is boxed."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype).removeprefix("torch.").startswith(_FOREIGN_FLOATS) else value
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows differ in length.
        return boxed(value)
    if isinstance(value, list | tuple) and (array.dtype.kind in "OU" or not value):
        return boxed(value)
    return (
        array.astype(np.float32) if array.dtype.kind == "V" and array.dtype.name.startswith(_FOREIGN_FLOATS) else array
    )


def _parts(item: Any) -> Sequence[Any]:
    return item if isinstance(item, tuple | list) and not np.isscalar(item[0]) else [item]


def _column(part: Any) -> Any:
    """One part of a batch, with the sample first. A loader turns its samples' dicts into a dict of batches."""
    if isinstance(part, Mapping):
        return [dict(zip(part, row, strict=True)) for row in zip(*map(_rows, part.values()), strict=True)]
    array = as_array(part)
    return unboxed(array) if array.dtype.hasobject else array


def _rows(part: Any) -> Any:
    return _column(part) if isinstance(part, Mapping) else part


def _named(item: Any, input_count: int, read: Callable[[Any], Any] = as_array) -> Sample:
    if isinstance(item, Mapping):
        return {name: read(value) for name, value in item.items()}
    return {name: read(part) for name, part in zip(positional_names(input_count), _parts(item), strict=False)}


def _surplus(item: Any, input_count: int) -> list[str]:
    if (parts := len(_parts(item))) <= input_count + 1:
        return []
    return [f"The samples have {parts} parts; part {input_count + 1} is used as labels, and those after it are not."]
