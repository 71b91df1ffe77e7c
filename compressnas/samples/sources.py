"""Every form of samples as one thing: a sequence whose items map names to arrays. Files are read on demand."""

import shutil
import struct
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from compressnas.errors import InputError, first_line

Sample = dict[str, np.ndarray]
LABELS = "labels"
UNNAMED = "#{}"  # The key of an array that came by position.


class Source(ABC):
    """Samples in one format: a sequence whose items map names to arrays, and what the format knows about them."""

    fingerprint: str | None = None  # Stands for the samples in `Samples.key`; without one their values are hashed.
    metadata: Mapping[str, Any] = {}  # `vocabulary` for characters; `class_names` where their order is only assumed.
    groups: np.ndarray | None = None  # The recording that each sample is a frame or a window of.
    notes: Sequence[str] = ()  # Sentences for the user about what was left unused.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    def hashing_order(self) -> Iterable[int]:
        """The order in which the samples' values enter `Samples.key`."""
        return range(len(self))


class StoredArray:
    """An array in a file, read a row at a time, so that memory does not grow with the samples."""

    def __init__(self, file: IO[bytes], origin: str) -> None:
        version = np.lib.format.read_magic(file)
        header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, fortran, self.dtype = header(file)
        if self.dtype.hasobject:
            raise InputError(
                f"{origin} holds pickled objects, which are never loaded; "
                "save samples of different lengths as one .npy or .npz file each, in a folder."
            )
        self._file, self._offset, self._fortran, self._origin = file, file.tell(), fortran, origin
        if file.seek(0, 2) < self._offset + int(np.prod(self.shape)) * self.dtype.itemsize:
            raise InputError(f"{origin} is truncated; save it again.")

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, int | np.integer) and not self._fortran:
            row = np.empty(self.shape[1:], self.dtype)
            self._file.seek(self._offset + range(self.shape[0])[index] * row.nbytes)
            if self._file.readinto(row.reshape(-1).view(np.uint8)) < row.nbytes:  # type: ignore[attr-defined]
                raise InputError(f"{self._origin} was cut short during the run; save it again, and run again.")
            return row
        mapped = np.memmap(self._file, self.dtype, "r", self._offset, self.shape or (1,), "F" if self._fortran else "C")
        return np.array(mapped.reshape(self.shape)[index])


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
        return {name: _array(column[index if name in self._counts else ()]) for name, column in self._columns.items()}


class Items(Source):
    """A Dataset: an item is an array, a mapping, or a tuple of the inputs followed by a label."""

    def __init__(self, items: Any, input_count: int) -> None:
        self._items, self._input_count = items, input_count

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Sample:
        return _named(self._items[index], self._input_count)


class Files(Source):
    """One .npy or .npz file for each sample, which lets their lengths differ."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Sample:
        return {name: array[()] for name, array in stored_arrays(self._paths[index]).items()}


class Spooled(Source):
    """A DataLoader or any iterable of batches, read once into a temporary file."""

    def __init__(self, batches: Iterable[Any], input_count: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        self._index: list[tuple[int, list[str]]] = []
        for batch in batches:
            samples = Arrays(_named(batch, input_count))
            for sample in map(samples.__getitem__, range(len(samples))):
                self._index.append((self._file.tell(), list(sample)))
                for array in sample.values():
                    np.save(self._file, array, allow_pickle=False)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Sample:
        offset, names = self._index[index]
        self._file.seek(offset)
        return {name: np.load(self._file) for name in names}


def _array(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _named(item: Any, input_count: int) -> Sample:
    if isinstance(item, Mapping):
        return {name: _array(value) for name, value in item.items()}
    parts = item if isinstance(item, tuple | list) and not np.isscalar(item[0]) else [item]
    names = [*map(UNNAMED.format, range(input_count)), LABELS]
    return {name: _array(part) for name, part in zip(names, parts, strict=False)}


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.compress_type == zipfile.ZIP_STORED:
        file: IO[bytes] = path.open("rb")
        file.seek(member.header_offset + 26)  # The local header ends with the lengths of two fields that follow it.
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        return file
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the array owns it)
    with archive.open(member) as packed:
        shutil.copyfileobj(packed, file)
    file.seek(0)
    return file


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    try:
        if path.suffix.lower() == ".npy":
            return {UNNAMED.format(0): StoredArray(path.open("rb"), str(path))}
        with zipfile.ZipFile(path) as archive:
            names = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            return {
                name.replace("arr_", "#") if name.startswith("arr_") else name: StoredArray(
                    _member(path, archive, member), f"'{name}' in {path}"
                )
                for name, member in names.items()
            }
    except InputError:
        raise
    except Exception as error:  # A damaged header fails in NumPy's parser, in zipfile or in zlib, each its own way.
        raise InputError(f"{path} is not a whole .npz or .npy file ({first_line(error)}); save it again.") from error
