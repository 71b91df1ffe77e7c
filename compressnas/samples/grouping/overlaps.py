"""Finds sliding windows of one signal or token stream: the end of one is the beginning of another, in any order."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LEAST_LENGTH = 10
PROBED = 100
LEAST_OVERLAPPING_SHARE = 0.1  # Prose repeats its phrases, so a few windows overlap by chance.
LEAST_OVERLAP = 0.2  # Less is context that a frame carries over, as many streaming models ask.
MAX_TRIES = 4
NO_PAIRS = np.zeros((0, 2), int)
_MULTIPLIERS = np.random.default_rng(0).integers(2**62, size=16)


class Overlaps:
    """The beginning of every sample along one axis, to be looked for inside the others."""

    def __init__(self, example: np.ndarray, axis: int, count: int) -> None:
        self._axis = axis
        self._beginnings = np.zeros((count, np.clip(example.shape[axis] // 4, 4, len(_MULTIPLIERS))))
        self._exact = example.dtype.kind != "f"

    def _line(self, array: np.ndarray) -> np.ndarray:
        """The values along the axis, through the middle of the others. Either end may be a marker such as [CLS]."""
        return array[_middle_line(array.shape, self._axis)]

    def add(self, index: int, array: np.ndarray) -> None:
        beginning = self._line(array)[: self._beginnings.shape[1]]
        if len(beginning) == self._beginnings.shape[1]:
            self._beginnings[index] = beginning

    def _hashes(self, runs: np.ndarray) -> np.ndarray:
        """0 for a flat run, such as padding or silence. A signal may have been normalised window by window."""
        extents = np.ptp(runs, axis=1, keepdims=True)
        if not self._exact:
            runs = np.round(97.3 * (runs - runs[:, :1]) / np.where(extents > 0, extents, 1))
        return np.where(extents[:, 0] > 0, runs.astype(np.int64) @ _MULTIPLIERS[: runs.shape[1]], 0)

    def pairs(self, read: Callable[[int], np.ndarray]) -> np.ndarray:
        """Each window with one that continues it. All are read again only where a few show that windows overlap."""
        count = len(self._beginnings)
        hashes = self._hashes(self._beginnings)
        order = np.argsort(hashes)
        hashes = hashes[order]

        def continued(indices: Iterable[int], step: int) -> list[tuple[int, int]]:
            found = []
            for index in indices:
                frames = np.flip(read(index), self._axis) if step < 0 else read(index)
                following = self._following(frames, hashes, order, read)
                if following not in (None, index):
                    found.append((index, following))
            return found

        probed = np.random.default_rng(0).permutation(count)[:PROBED].tolist()
        overlapping = len(continued(probed, 1))
        # Windows read backwards continue nothing, so they show how often that seems so by chance.
        if overlapping < LEAST_OVERLAPPING_SHARE * len(probed) or overlapping < 3 * len(continued(probed, -1)):
            return NO_PAIRS
        return np.array(continued(range(count), 1))

    def _following(
        self, array: np.ndarray, hashes: np.ndarray, order: np.ndarray, read: Callable[[int], np.ndarray]
    ) -> int | None:
        line = self._line(array).astype(float)
        if len(line) <= self._beginnings.shape[1]:
            return None
        inside = self._hashes(sliding_window_view(line[1:], self._beginnings.shape[1]))
        inside = inside[: int((1 - LEAST_OVERLAP) * array.shape[self._axis])]
        firsts, lasts = np.searchsorted(hashes, inside), np.searchsorted(hashes, inside, "right")
        for offset in np.flatnonzero((lasts > firsts) & (inside != 0))[:MAX_TRIES]:
            for other in order[firsts[offset] : lasts[offset]][:MAX_TRIES].tolist():
                end = np.moveaxis(array, self._axis, 0)[offset + 2 : -1]
                if self._same(end, np.moveaxis(read(other), self._axis, 0)[1:][: len(end)]):
                    return other
        return None

    def _same(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        if self._exact or ours.shape != theirs.shape:
            return np.array_equal(ours, theirs)
        return np.allclose(_standardised(ours), _standardised(theirs), atol=1e-3)


@lru_cache(maxsize=256)
def _middle_line(shape: tuple[int, ...], along: int) -> tuple[int | slice, ...]:
    return tuple(slice(1, -1) if axis == along else length // 2 for axis, length in enumerate(shape))


def _standardised(frames: np.ndarray) -> np.ndarray:
    frames = frames.astype(float)
    return (frames - frames.mean(0)) / (frames.std(0) + 1e-12)
