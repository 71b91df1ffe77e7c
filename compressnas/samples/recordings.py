"""What video and sound have in common: each file is a recording, which gives several samples that count as one."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from compressnas.errors import InputError
from compressnas.samples.folders import FolderLabels
from compressnas.samples.reading import Reading
from compressnas.samples.sources import Sample, Source, Spool


class Recordings(Source):
    """The frames of each file, decoded once into a temporary file. The files share `most` frames equally."""

    def __init__(self, root: Path, paths: Sequence[Path], reading: Reading, most: int) -> None:
        self._labels = FolderLabels(root, paths, reading.metadata)
        self._spool = Spool()
        self._files: list[int] = []
        for file, path in enumerate(paths):
            for frame in self._frames(path, max(1, most // len(paths))):
                self._spool.append(frame)
                self._files.append(file)
            if self._files[-1:] != [file]:
                raise InputError(f"The recording {path} is empty; replace or remove it.")
        self.files = [paths[file] for file in self._files]
        self.groups = np.array(self._files)
        self.metadata = {"class_names": self._labels.class_names}
        self.notes = [*self.notes, *self._labels.notes]

    @abstractmethod
    def _frames(self, path: Path, most: int) -> Iterator[Sample]:
        """Up to `most` frames of a file, in order."""

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Sample:
        return self._spool[index] | self._labels.of(self._files[index])
