"""Finds the samples that are so alike that they count as one piece of evidence."""

import hashlib
from collections.abc import Sequence

import numpy as np

from compressnas.samples.splits import renumbered


class Grouper:
    """Takes each sample's inputs once, and gives every sample a group."""

    def __init__(self, count: int) -> None:
        self._digests = np.zeros(count, np.uint64)

    def add(self, index: int, arrays: Sequence[np.ndarray]) -> None:
        digest = hashlib.blake2b(b"".join(array.tobytes() for array in arrays), digest_size=8)
        self._digests[index] = int.from_bytes(digest.digest())

    def groups(self, recordings: np.ndarray | None) -> np.ndarray:
        return renumbered(self._digests if recordings is None else recordings)
