"""Small stand-ins for samples, and the measures by which two of them are found alike."""

from functools import cached_property, lru_cache

import numpy as np

MAX_SIDE = 32
MAX_VALUES = 3 * MAX_SIDE**2  # In one sketch.
MAX_TOTAL_VALUES = 40_000_000  # In all sketches, unless each would have fewer than 256.
LEAST_SIDE = 8  # Of a picture: anything with two axes this long, a spectrogram too.
LARGE_SIDE = 64
DESCRIPTOR_SIZE = 64

# Two samples are copies where their squared distance is below this share of their contrast. Patterns of one class
# under noise of a seventh of their contrast begin at 0.008, and the closest handwritten digits at 0.012.
COPY_SHARE = 0.006
LARGE_COPY_SHARE = 0.03  # Large pictures of different things are never this close, but one moved by a few pixels is.
MOVED_SHARE = 0.2  # Of the edges of a large picture, what a shift and a change of light may leave unexplained.
BLANK_GRAIN = 0.05  # Of a blank picture's level.
LEAST_FREQUENCIES = 30  # In a picture whose likeness to another after a shift means something.
LEAST_SIGNAL_LENGTH = 32  # A shorter row is taken for a table's, whose columns have different units.
MAX_SPREAD_RATIO = 20  # Between the columns of a longer one.
EDGE_TOLERANCE = 0.06  # Of a usual edge's strength.
SHARED_EDGES = 0.58  # Of the edges of two pictures of one scene.


@lru_cache(maxsize=256)
def _pooling(length: int, cells: int) -> np.ndarray:
    """The matrix that averages an axis into `cells` overlapping cells."""
    step = length / cells
    distances = np.abs(np.arange(length) + 0.5 - (np.arange(cells)[:, None] + 0.5) * step)
    weights = np.maximum(1 - distances / max(step, 1), 0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


class Sketches:
    """Every sample at a small size: a picture as channels, height and width, and anything else as one row."""

    def __init__(self, example: np.ndarray, count: int) -> None:
        most = int(np.clip(MAX_TOTAL_VALUES // count, 256, MAX_VALUES))
        self._axes = sorted(np.argsort(example.shape, kind="stable")[-2:].tolist())
        sides = [example.shape[axis] for axis in self._axes]
        self.are_pictures = len(sides) == 2 and min(sides) >= LEAST_SIDE
        self._large = self.are_pictures and min(sides) >= LARGE_SIDE
        shape = [min(example.size, most)]
        if self.are_pictures:
            channels = min(example.size // (sides[0] * sides[1]), 3)
            side = min(MAX_SIDE, int((most / channels) ** 0.5))
            shape = [channels, min(sides[0], side), min(sides[1], side)]
        self.values = np.zeros((count, *shape), np.float32)

    def add(self, index: int, array: np.ndarray) -> None:
        if not self.are_pictures:
            size = self.values.shape[1]
            self.values[index] = np.bincount(np.arange(array.size) % size, array.ravel(), size)  # Long rows fold.
            return
        others = [axis for axis in range(array.ndim) if axis not in self._axes]
        planes = array.transpose(*others, *self._axes)
        planes = np.ascontiguousarray(planes, np.float32).reshape(-1, *planes.shape[-2:])
        channels, height, width = self.values.shape[1:]
        planes = _pooling(planes.shape[1], height) @ planes @ _pooling(planes.shape[2], width).T
        if len(planes) != channels:
            planes = np.tensordot(_pooling(len(planes), channels), planes, 1)
        self.values[index] = planes

    @cached_property
    def rows(self) -> np.ndarray:
        """The sketches as rows, near a scale of 1. No column of a table outweighs the others by its unit."""
        self.values /= max(self.values.max(), -self.values.min()) or 1
        if self.are_pictures:
            return self.values.reshape(len(self.values), -1)
        spreads = self.values.std(0)
        ratio = MAX_SPREAD_RATIO if len(spreads) >= LEAST_SIGNAL_LENGTH else 1
        widest = ratio * np.quantile(spreads[spreads > 0], 0.1) if spreads.any() else 1
        return self.values / np.maximum(spreads, np.float32(widest))

    @cached_property
    def typical_distance(self) -> float:
        return self.width(np.arange(len(self.rows)))

    def distances(self, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        differences = self.rows[ours] - self.rows[theirs]
        return np.einsum("ij,ij->i", differences, differences) / differences.shape[1]

    def width(self, indices: np.ndarray) -> float:
        """The mean squared distance between two of these samples, for each value."""
        return float(2 * self.rows[indices[:: 1 + len(indices) // 2000]].var(0).mean())

    def copy_distances(self, indices: np.ndarray) -> np.ndarray:
        """How close a copy of each of these samples is. Borders, padding and the offsets of columns earn nothing."""
        rows = self.rows[indices]
        contrast = np.minimum(2 * rows.var(1), self.typical_distance)
        if self.are_pictures:
            return self._picture_copy_distances(self.values[indices], contrast)
        spreads = rows.std(0)
        if spreads.max() < 2 * spreads.min():  # One signal under even noise, where a table's columns would differ.
            contrast = 2 * rows.var(1)
        # Samples of few values come close by chance, the more so the more there are.
        by_chance = (1e-3 / len(self.rows)) ** (2 / rows.shape[1])
        return min(COPY_SHARE, by_chance) * contrast

    def _picture_copy_distances(self, pictures: np.ndarray, contrast: np.ndarray) -> np.ndarray:
        detail = pictures - pictures.mean(2, keepdims=True)
        detail = 2 * (detail - detail.mean(3, keepdims=True)).var((1, 2, 3))
        detail_share = LARGE_COPY_SHARE if self._large else COPY_SHARE
        distances = np.maximum(COPY_SHARE * np.minimum(contrast, 3 * detail), detail_share * detail)
        # A blank picture has only faint grain, in which a cell says nothing about the next.
        variance = pictures.var((2, 3)).mean(1)
        faint = variance < BLANK_GRAIN**2 * (pictures.mean((2, 3)) ** 2).mean(1)
        grainy = np.diff(pictures).var((1, 2, 3)) > 1.2 * variance
        return np.where(faint & grainy, 4 * variance, distances)

    def descriptors(self, random: np.random.Generator) -> list[np.ndarray]:
        """Short rows that are close where samples may be alike: as they are, and whatever their light and position."""
        plain = _shortened(self.rows, random)
        if not self.are_pictures:
            return [plain]
        spectra = []
        for pictures in np.array_split(self.values, 1 + len(self.values) // 2000):
            spectrum = np.abs(np.fft.rfft2(pictures.mean(1))).reshape(len(pictures), -1)[:, 1:] ** 0.5
            spectra.append(spectrum / (np.linalg.norm(spectrum, axis=1, keepdims=True) + 1e-12))
        return [plain, _shortened(np.concatenate(spectra), random)]

    def share_a_scene(self, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """Whether most edges of two pictures are the same, as they are or after a small shift and a change of light."""
        first, second = self.values[ours], self.values[theirs]
        edges = _edges(first)
        aligned = _aligned(second, first)
        moved = _edges(aligned)
        strong = np.argpartition(-np.abs(edges), edges.shape[1] // 4, axis=1)[:, : edges.shape[1] // 4]
        with np.errstate(all="ignore"):
            ratios = np.take_along_axis(moved, strong, 1) / np.take_along_axis(edges, strong, 1)
        gains = np.median(np.nan_to_num(ratios, nan=1, posinf=1, neginf=1), 1, keepdims=True).clip(0.4, 2.5)
        local = _local_edges(first)
        alike = _mostly_equal(edges, _edges(second), np.maximum(local, _local_edges(second)))
        alike |= _mostly_equal(gains * edges, moved, np.maximum(gains * local, _local_edges(aligned)))
        return alike | _slightly_moved(first, aligned) if self._large else alike


def _shortened(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if rows.shape[1] > DESCRIPTOR_SIZE:
        rows = rows @ random.standard_normal((rows.shape[1], DESCRIPTOR_SIZE), np.float32)
    return rows - rows.mean(0)


def _edges(pictures: np.ndarray) -> np.ndarray:
    return np.concatenate([np.diff(pictures, axis=axis).reshape(len(pictures), -1) for axis in (2, 3)], 1)


def _local_edges(pictures: np.ndarray) -> np.ndarray:
    """The strength of each edge, less what runs right across the picture: a border, or the offset of a column."""
    parts = []
    for axis, along in ((2, 3), (3, 2)):
        edges = np.diff(pictures, axis=axis)
        local = np.minimum(np.abs(edges), np.abs(edges - np.median(edges, along, keepdims=True)))
        parts.append(local.reshape(len(pictures), -1))
    return np.concatenate(parts, 1)


def _mostly_equal(ours: np.ndarray, theirs: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    # In pictures of two tones all edges are equally strong, so many agree by chance.
    saturated = strengths >= (1 - EDGE_TOLERANCE) * strengths.max(1, keepdims=True)
    by_chance = _weighted_mean(saturated, strengths) ** 2
    weights = np.minimum(strengths, 4 * strengths.mean(1, keepdims=True))  # A few huge edges cannot outvote the rest.
    equal = np.abs(ours - theirs) <= EDGE_TOLERANCE * _weighted_mean(weights, weights)[:, None]
    return _weighted_mean(equal, weights) > SHARED_EDGES + 0.4 * by_chance


def _weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (values * weights).sum(1) / (weights.sum(1) + 1e-12)


def _slightly_moved(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Whether a gain and a shift by a fraction of a cell, fitted by least squares, explain the difference."""
    margin = min(ours.shape[2:]) // 8
    mean = (ours + theirs) / 2
    pictures = (ours - theirs, mean, *np.gradient(mean, axis=(2, 3)))
    difference, *causes = (_edges(picture[..., margin:-margin, margin:-margin]) for picture in pictures)
    basis = np.linalg.qr(np.stack(causes, 2))[0]
    unexplained = (difference**2).sum(1) - (np.einsum("ni,nik->nk", difference, basis) ** 2).sum(1)
    energy = (causes[0] ** 2).sum(1)
    # Smooth pictures have few degrees of freedom, so different ones fit each other better.
    roughness = (causes[0] ** 2).mean(1) / (mean.var((2, 3)).mean(1) + 1e-12)
    explained = unexplained < np.minimum(MOVED_SHARE, roughness / 2) * energy
    return explained & ((difference**2).sum(1) < energy) & _are_varied(mean)


def _are_varied(pictures: np.ndarray) -> np.ndarray:
    """Whether pictures have detail at many frequencies. Stripes and blurs fit their like after some shift."""
    grey = pictures.mean(1)
    edges = np.diff(grey, axis=1)[:, :, 1:], np.diff(grey, axis=2)[:, 1:]
    power = (np.abs(np.fft.rfft2(edges)) ** 2).sum(0).reshape(len(pictures), -1)
    return power.sum(1) ** 2 > LEAST_FREQUENCIES * (power**2).sum(1)


def _aligned(pictures: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each picture rolled by the whole cells that make it most like its counterpart."""
    count, _, height, width = pictures.shape
    product = np.fft.rfft2(pictures.mean(1)) * np.fft.rfft2(wanted.mean(1)).conj()
    likeness = np.fft.irfft2(product / (np.abs(product) ** 0.5 + 1e-12), (height, width))
    down, across = np.unravel_index(likeness.reshape(count, -1).argmax(1), (height, width))
    # Only a small shift leaves the same scene: a shape drawn somewhere else is another sample.
    small = (np.minimum(down, height - down) <= height // 8) & (np.minimum(across, width - across) <= width // 8)
    aligned = pictures.copy()
    for shift in np.unique(np.stack([down, across], 1)[small], axis=0):
        shifted = (down == shift[0]) & (across == shift[1])
        aligned[shifted] = np.roll(pictures[shifted], -shift, (2, 3))
    return aligned
