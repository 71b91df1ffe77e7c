"""Finds the samples that are so alike that they count as one piece of evidence, in time near-linear in their number."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from compressnas.samples.grouping.overlaps import LEAST_LENGTH, NO_PAIRS, Overlaps
from compressnas.samples.grouping.sketches import Sketches
from compressnas.samples.splits import renumbered

BUCKET = 1024  # Neighbours are sought among this many samples at a time.
CHUNK = 128  # Pairs that are compared at a time.
MAX_ROUNDS = 10
MAX_SCENE_CHECKS = 500  # In a round, beyond which more are made only while they find something.
LEAST_CLUSTER = 16
CHAIN_REACH = 2  # This and the next two are in units of the distance of a copy.
CLUSTER_REACHES = (3, 6, 12, 18)
CLUSTER_WIDTH = 15
CLUSTER_GAP = 2.5  # To the nearest other sample, in units of the cluster's width.
CONTINUUM_SHARE = 0.25  # Of the distance between any two samples.
DRIFT_LAG = 4
DRIFT_WINDOW = 15


class Grouper:
    """Takes each sample's inputs once, and gives every sample a group.

    Exact copies are found by a digest of all inputs. All else looks at the input in which the samples differ most.
    """

    def __init__(self, read: Callable[[int], Sequence[np.ndarray]], count: int) -> None:
        self._read = read
        first, others = read(0), [read(index) for index in np.linspace(1, count - 1, 4, dtype=int).tolist()]
        changes = [sum(_changes(array, other[place]) for other in others) for place, array in enumerate(first)]
        self._main = int(np.argmax(changes))
        example = first[self._main]
        are_tokens = example.dtype in (np.int32, np.int64) and np.squeeze(example).ndim < 2
        self._digests = np.zeros(count, np.uint64)
        self._sketches = None if are_tokens else Sketches(example, count)
        long_axes = [axis for axis, length in enumerate(example.shape) if length >= LEAST_LENGTH]
        self._overlaps = [Overlaps(example, axis, count) for axis in long_axes]

    def add(self, index: int, arrays: Sequence[np.ndarray]) -> None:
        digest = hashlib.sha256()
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        self._digests[index] = int.from_bytes(digest.digest()[:8])
        for overlaps in self._overlaps:
            overlaps.add(index, arrays[self._main])
        if self._sketches:
            self._sketches.add(index, arrays[self._main])

    def groups(self, recordings: np.ndarray | None) -> np.ndarray:
        groups = renumbered(self._digests)
        if recordings is not None:
            return _of_recordings(renumbered(recordings), self._alike(groups))
        for overlaps in self._overlaps:
            groups = _joined(groups, overlaps.pairs(lambda index: self._read(index)[self._main]))
        if self._sketches:
            groups = _joined(groups, _drifting(self._sketches))
        return self._alike(groups)

    def _alike(self, groups: np.ndarray) -> np.ndarray:
        return _join_alike(self._sketches, groups) if self._sketches else groups


def _changes(ours: np.ndarray, theirs: np.ndarray) -> int:
    return int(np.count_nonzero(ours != theirs)) if ours.shape == theirs.shape else len(np.unique(ours))


def _joined(groups: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The groups after each pair of samples has been put into one."""
    if not len(pairs):
        return groups
    from scipy.sparse import coo_array, csgraph  # Commands that take no samples need not wait for SciPy.

    links = coo_array((np.ones(len(pairs)), tuple(groups[pairs].T)), shape=(len(groups), len(groups)))
    return renumbered(csgraph.connected_components(links, directed=False)[1][groups])


def _of_recordings(recordings: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """Recordings are one where most of a recording is like another, not where they share silence or a title card."""
    _, firsts = np.unique(alike, return_index=True)
    starts = np.unique(recordings, return_index=True)[1]
    pairs, counts = np.unique(np.stack([recordings, recordings[firsts[alike]]], 1), axis=0, return_counts=True)
    return _joined(recordings, starts[pairs[counts > np.bincount(recordings)[pairs[:, 0]] / 2]])


def _in_chunks(measure: Callable[..., np.ndarray], *indices: np.ndarray) -> np.ndarray:
    starts = range(0, len(indices[0]), CHUNK)
    return np.concatenate([measure(*(part[start : start + CHUNK] for part in indices)) for start in starts])


def _drifting(sketches: Sketches) -> np.ndarray:
    """Successive samples of a scene that changes steadily: each is much nearer the next than one a few later."""
    count, size = sketches.rows.shape
    if count < DRIFT_LAG + DRIFT_WINDOW or size < 8:
        return NO_PAIRS
    index = np.arange(count - 1)
    steps = _in_chunks(sketches.distances, index, index + 1)
    strides = _in_chunks(sketches.distances, index[: 1 - DRIFT_LAG], index[: 1 - DRIFT_LAG] + DRIFT_LAG)
    longest_steps = sliding_window_view(steps, DRIFT_LAG).max(1)
    steady = sliding_window_view(longest_steps < 0.6 * strides, DRIFT_WINDOW).mean(1) > 0.5
    within = np.convolve(steady, np.ones(DRIFT_WINDOW + DRIFT_LAG - 1)) > 0
    usual = np.median(sliding_window_view(np.pad(steps, DRIFT_LAG, "reflect"), 2 * DRIFT_LAG + 1), 1)
    uncut = (steps < 4 * usual) & (steps < 0.7 * sketches.typical_distance)
    return np.stack([index, index + 1], 1)[within & uncut]


def _buckets(rows: np.ndarray, indices: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """The samples halved along random directions, so that close ones mostly stay together."""
    if len(indices) <= BUCKET:
        yield indices
        return
    start, end = rows[random.choice(indices, 2, replace=False)]
    for half in np.array_split(indices[np.argsort(rows[indices] @ (end - start))], 2):
        yield from _buckets(rows, half, random)


def _neighbours(rows: np.ndarray, groups: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each sample with its nearest in another group, the nearest pairs first."""
    pairs, gaps = [], []
    for bucket in _buckets(rows, np.arange(len(rows)), random):
        points = rows[bucket]
        lengths = np.einsum("ij,ij->i", points, points)
        distances = points @ (-2 * points.T)
        distances += lengths
        distances[groups[bucket, None] == groups[bucket]] = np.inf
        nearest = distances.argmin(1)
        pairs.append(np.stack([bucket, bucket[nearest]], 1))
        gaps.append(distances[np.arange(len(bucket)), nearest] + lengths)
    return np.concatenate(pairs)[np.argsort(np.concatenate(gaps))]


def _same_scenes(sketches: Sketches, pairs: np.ndarray) -> np.ndarray:
    found = [NO_PAIRS]
    for start in range(0, len(pairs), CHUNK):
        chunk = pairs[start : start + CHUNK]
        found.append(chunk[sketches.share_a_scene(*chunk.T)])
        if start > MAX_SCENE_CHECKS and sum(map(len, found[-4:])) < 0.04 * CHUNK:
            break
    return np.concatenate(found)


def _grown(groups: np.ndarray, links: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Join the pairs that `links` finds between the groups, until hardly any are found (Boruvka's rounds)."""
    for _ in range(MAX_ROUNDS):
        before = groups.max()
        groups = _joined(groups, links(groups))
        if before - groups.max() <= groups.max() // 200:
            break
    return groups


def _join_alike(sketches: Sketches, groups: np.ndarray) -> np.ndarray:
    random = np.random.default_rng(0)
    limits = _in_chunks(sketches.copy_distances, np.arange(len(groups))) + 1e-30
    descriptors = sketches.descriptors(random)

    def copies(groups: np.ndarray) -> np.ndarray:
        candidates = [_neighbours(rows, groups, random) for rows in descriptors]
        found = [pairs[_in_chunks(sketches.distances, *pairs.T) < limits[pairs].min(1)] for pairs in candidates]
        if sketches.are_pictures:
            # An object that moves in a scene can make frames of other scenes the nearest, so others are tried too.
            some = random.permutation(len(groups))
            candidates += [np.stack([some, others], 1) for others in (np.roll(some, 1), np.maximum(some - 1, 0))]
            found += [_same_scenes(sketches, pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]]) for pairs in candidates]
        return np.concatenate(found)

    joined = _grown(_joined(groups, _tight_clusters(sketches, descriptors[0], limits)), copies)
    return joined if sketches.are_pictures else _without_continua(sketches, joined, groups, limits)


def _without_continua(sketches: Sketches, joined: np.ndarray, before: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Rows that few causes decide lie densely, and chain up across their whole range. Such groups are undone."""
    groups = joined.copy()
    for group in np.flatnonzero(np.bincount(joined) >= LEAST_CLUSTER):
        members = np.flatnonzero(joined == group)
        widest = max(CONTINUUM_SHARE * sketches.typical_distance, CLUSTER_WIDTH * np.median(limits[members]))
        if sketches.width(members) > widest:
            groups[members] = len(groups) + before[members]
    return renumbered(groups)


def _tight_clusters(sketches: Sketches, descriptor: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Many samples that are nearly copies: a long chain, or a cluster that is narrow and stands well apart."""
    random = np.random.default_rng(0)
    links, lengths = [], []

    def within_reach(clusters: np.ndarray) -> np.ndarray:
        links.append(_neighbours(descriptor, clusters, random))
        lengths.append(_in_chunks(sketches.distances, *links[-1].T) / limits[links[-1]].max(1))
        return links[-1][lengths[-1] < CLUSTER_REACHES[-1]]

    singles = np.arange(len(limits))
    _grown(singles, within_reach)
    found, length = np.concatenate(links), np.concatenate(lengths)
    chains, *levels = (_joined(singles, found[length < reach]) for reach in (CHAIN_REACH, *CLUSTER_REACHES))
    pairs = [found[(length < CHAIN_REACH) & (np.bincount(chains)[chains[found[:, 0]]] >= LEAST_CLUSTER)]]
    for clusters in levels:
        gaps = np.full(len(limits), np.inf)
        outward = clusters[found[:, 0]] != clusters[found[:, 1]]
        np.minimum.at(gaps, clusters[found[outward]], length[outward, None])
        for cluster in np.flatnonzero(np.bincount(clusters) >= LEAST_CLUSTER):
            members = np.flatnonzero(clusters == cluster)
            width = sketches.width(members) / np.median(limits[members])
            if width < min(CLUSTER_WIDTH, gaps[cluster] / CLUSTER_GAP):
                pairs.append(np.stack([members[1:], members[:-1]], 1))
    return np.concatenate(pairs)
