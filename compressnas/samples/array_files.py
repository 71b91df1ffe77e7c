"""NumPy's .npy and .npz files, read a sample at a time."""

import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from compressnas.errors import InputError, first_line
from compressnas.samples.folders import subfolder_names
from compressnas.samples.reading import Reading
from compressnas.samples.sources import UNNAMED, Arrays, Sample, Source

SUFFIXES = (".npy", ".npz")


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
        self._file = file
        self._offset = file.tell()
        self._fortran = fortran
        self._origin = origin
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


class Files(Source):
    """One .npy or .npz file for each sample, which lets their lengths differ."""

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self.files = paths
        if any(subfolder_names(root, paths)):
            self.notes = [f"The subfolders of {root} are not used as labels; save those in each .npz, as 'labels'."]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Sample:
        return {name: array[()] for name, array in stored_arrays(self.files[index]).items()}

    def hashing_order(self) -> Iterable[int]:
        """By plain name, as when the journals that are named after the key were written."""
        return sorted(range(len(self)), key=self.files.__getitem__)


def open_array_files(root: Path, paths: Sequence[Path], _: Reading) -> Source:
    return Files(root, paths) if root.is_dir() else Arrays(stored_arrays(root))


def is_npz(path: Path) -> bool:
    """Whatever its name."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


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
