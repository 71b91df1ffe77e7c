"""Samples checked against a model's inputs, split three ways, and stacked into feeds."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from compressnas.errors import InputError
from compressnas.graph.interface import Input, Interface
from compressnas.graph.runtime import Feed
from compressnas.samples import sources
from compressnas.samples.images import SUFFIXES, ImageFolder, Preprocess
from compressnas.samples.sources import LABELS, UNNAMED, Source
from compressnas.samples.text import Text

MIN_SAMPLES = 8
HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 1000


@dataclass(frozen=True)
class Batch:
    feed: Feed
    labels: np.ndarray | None
    indices: list[int]  # Fewer than the feed holds where a fixed batch size was filled up by repeating.


def _files(folder: Path) -> list[Path]:
    found = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    return sorted(
        p for p in found if not any(part.startswith((".", "__MACOSX")) for part in p.relative_to(folder).parts)
    )


def _images(folder: Path) -> list[Path]:
    return [file for file in _files(folder) if file.suffix.lower() in SUFFIXES]


def open_arrays(data: Any, input_count: int, vocabulary: str | None = None) -> Source | None:
    """None for a folder of images, which cannot be read before the model's input is known."""
    if isinstance(data, str | os.PathLike):
        return _open_path(Path(data).expanduser(), vocabulary)
    if isinstance(data, Mapping):
        return sources.Arrays(data)
    if hasattr(data, "shape"):
        return sources.Arrays({UNNAMED.format(0): data})
    if isinstance(data, tuple) and len(data) <= input_count + 1:
        return sources.Arrays(dict(zip([*map(UNNAMED.format, range(input_count)), LABELS], data, strict=False)))
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        return sources.Items(data, input_count)
    if isinstance(data, Iterable):
        return sources.Spooled(data, input_count)
    raise InputError(f"Samples cannot be a {type(data).__name__}; pass a path, arrays, a Dataset or a DataLoader.")


def _open_path(path: Path, vocabulary: str | None) -> Source | None:
    if path.is_file() and path.suffix.lower() == ".txt":
        return Text(path, vocabulary)
    if path.is_file():
        return sources.Arrays(sources.stored_arrays(path))
    if not path.is_dir():
        raise InputError(f"There are no samples at {path}; check the path.")
    arrays, images = [file for file in _files(path) if file.suffix.lower() in (".npy", ".npz")], _images(path)
    if not arrays and not images:
        raise InputError(f"{path} holds no images and no .npy or .npz files; check the path.")
    return sources.Files(arrays) if len(arrays) > len(images) else None


def open_source(
    data: Any, interface: Interface, preprocess: Preprocess | None, vocabulary: str | None = None
) -> Source:
    source = open_arrays(data, len(interface.inputs), vocabulary)
    if source is not None:
        return source
    folder = Path(data).expanduser()
    return ImageFolder(folder, _images(folder), interface.inputs[0], preprocess)


class Samples:
    def __init__(self, source: Source, interface: Interface, seed: int = 0) -> None:
        self.interface = interface
        self._source = source
        self.vocabulary = source.vocabulary if isinstance(source, Text) else None
        count = len(source)
        if count < MIN_SAMPLES:
            raise InputError(
                f"{count} samples are too few to hold any out; give {MIN_SAMPLES} or more, better hundreds."
            )
        first = source[0]
        self.has_labels = LABELS in first and LABELS not in {spec.name for spec in interface.inputs}
        self._keys = self._match(first)
        lead = next(spec for spec in interface.inputs if spec.name in self._keys)
        if (interface.fixed_batch or 1) > 1 and first[self._keys[lead.name]].shape == lead.dims:
            # Each sample is a whole feed, so what looked like a batch may be time or anything else.
            self.interface = replace(interface, inputs=tuple(replace(own, batch_axis=None) for own in interface.inputs))
        self.states: dict[int, Feed] = {}  # States that a rollout found for samples that came without.
        self.extremes: list[int] = []  # The samples most likely not to run: the smallest, and the outermost indices.
        self.shape_ranges: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}
        self.integer_ranges: dict[str, tuple[int, int]] = {}  # Of the labels, and of inputs that are tokens.
        self.key = self._check_all()
        # The samples of a model with state are a stream, so they stay in order.
        order = np.arange(count) if interface.states else np.random.default_rng(seed).permutation(count)
        held = min(max(round(count * HELD_OUT_SHARE), min(count // 5, 32), 2), MAX_HELD_OUT)
        self.fit, self.choose, self.verify = np.split(order, [count - 2 * held, count - held])

    def _match(self, sample: sources.Sample) -> dict[str, str]:
        keys = {}
        for position, spec in enumerate(self.interface.inputs):
            key = next((key for key in (spec.name, UNNAMED.format(position)) if key in sample), None)
            if key is not None:
                keys[spec.name] = key
            elif spec.name not in self.interface.states:
                found = ", ".join(f"'{name}'" for name in sample)
                raise InputError(
                    f"The samples have {found} but not the input {spec.describe()}; name an array after it."
                )
        return keys

    @property
    def lacks_states(self) -> bool:
        return any(name not in self._keys for name in self.interface.states)

    def _check_all(self) -> str:
        """Read every sample once, so that bad ones are found before any long work; return a digest of them all."""
        if isinstance(self._source, ImageFolder):
            self._note_shapes(self.one(0)[0])
            self._note_integers(LABELS, np.array(self._source.labels or []))
            return hashlib.sha256(repr(self._source.fingerprint).encode()).hexdigest()
        digest = hashlib.sha256()
        lowest: dict[tuple[str, int], tuple[int, int]] = {}
        for index in range(len(self._source)):
            feed, label = self.one(index)
            self._note_shapes(feed)
            for name, array in (*feed.items(), *([] if label is None else [(LABELS, label)])):
                if array.dtype.kind not in "biuf":
                    raise InputError(f"'{name}' holds {array.dtype.name} values; give numbers, such as class indices.")
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    raise InputError(f"Sample {index} of '{name}' has NaN or infinite values; mend or remove it.")
                self._note_integers(name, array)
                digest.update(repr(array.shape).encode())
                digest.update(np.ascontiguousarray(array).data)
            for name, array in feed.items():
                bounds = (int(array.min()), -int(array.max())) if array.dtype.kind in "iu" else ()
                for kind, bound in enumerate((array.size, *bounds)):
                    lowest[name, kind] = min(lowest.get((name, kind), (bound, index)), (bound, index))
        self.extremes = sorted({index for _, index in lowest.values()})
        return digest.hexdigest()

    def _note_shapes(self, feed: Feed) -> None:
        for name, array in feed.items():
            least, most = self.shape_ranges.get(name, (array.shape, array.shape))
            self.shape_ranges[name] = tuple(map(min, least, array.shape)), tuple(map(max, most, array.shape))

    def _note_integers(self, name: str, array: np.ndarray) -> None:
        if array.dtype.kind in "iu" and array.size:
            low, high = int(array.min()), int(array.max())
            least, most = self.integer_ranges.get(name, (low, high))
            self.integer_ranges[name] = min(least, low), max(most, high)

    def typical(self) -> Feed:
        """A feed of the median size."""
        feeds = [batch.feed for batch in self.deployed(self.fit[:15])]
        return sorted(feeds, key=lambda feed: sum(array.size for array in feed.values()))[len(feeds) // 2]

    def one(self, index: int) -> tuple[Feed, np.ndarray | None]:
        """One sample as a batch of one, and its label."""
        sample = self._source[index]
        if missing := {*self._keys.values(), *[LABELS] * self.has_labels} - set(sample):
            raise InputError(f"Sample {index} lacks '{missing.pop()}', which the first one has; add it.")
        feed = {}
        for spec in self.interface.inputs:
            if spec.name in self._keys:
                feed[spec.name] = _conform(sample[self._keys[spec.name]], spec)
            else:
                shape = [1 if axis == spec.batch_axis else size or 1 for axis, size in enumerate(spec.dims)]
                feed[spec.name] = self.states.get(index, {}).get(spec.name, np.zeros(shape, spec.dtype))
        return feed, sample[LABELS] if self.has_labels else None

    def batches(self, indices: Iterable[int], size: int, fill: bool = False) -> Iterator[Batch]:
        """Batches of up to `size` samples of equal shape; with `fill`, of exactly that size."""
        size = size if any(spec.batch_axis is not None for spec in self.interface.inputs) else 1
        waiting: dict[Any, list[tuple[int, Feed, Any]]] = {}
        for index in map(int, indices):
            feed, label = self.one(index)
            kind = (() if label is None else label.shape, *(array.shape or array.item() for array in feed.values()))
            waiting.setdefault(kind, []).append((index, feed, label))
            if len(waiting[kind]) == size:
                yield self._stack(waiting.pop(kind), 0)
            elif len(waiting) > 64:
                yield self._stack(waiting.pop(next(iter(waiting))), size * fill)
        for members in waiting.values():
            yield self._stack(members, size * fill)

    def _stack(self, members: Sequence[tuple[int, Feed, Any]], size: int) -> Batch:
        filled = [members[position % len(members)] for position in range(max(size, len(members)))]
        feed = {
            spec.name: filled[0][1][spec.name]
            if spec.batch_axis is None
            else np.concatenate([own[spec.name] for _, own, _ in filled], spec.batch_axis)
            for spec in self.interface.inputs
        }
        labels = np.stack([label for _, _, label in filled]) if self.has_labels else None
        return Batch(feed, labels, [index for index, _, _ in members])

    def deployed(self, indices: Iterable[int]) -> Iterator[Batch]:
        """Feeds as the deployed model takes them."""
        return self.batches(indices, self.interface.fixed_batch or 1, fill=True)


def _conform(sample: np.ndarray, spec: Input) -> np.ndarray:
    array = sample
    if spec.batch_axis is None and array.size == 1:
        array = array.reshape(())
    elif spec.batch_axis is not None and array.ndim == len(spec.dims) - 1:
        array = np.expand_dims(array, spec.batch_axis)
    wanted = [1 if axis == spec.batch_axis else size for axis, size in enumerate(spec.dims)]
    if array.ndim != len(wanted) or any(size not in (None, own) for size, own in zip(wanted, array.shape, strict=True)):
        raise InputError(
            f"A sample has the shape {list(sample.shape)}, which does not fit the input {spec.describe()}; "
            "put the sample first and the other axes in the model's order."
        )
    if not array.size:
        raise InputError(f"A sample of '{spec.name}' is empty; remove it.")
    if array.dtype.kind not in ("f" if spec.dtype.kind == "f" else "biu"):
        raise InputError(
            f"The samples are {array.dtype.name} but the input is {spec.describe()}; "
            "give them as the model takes them, after any preprocessing."
        )
    with np.errstate(over="ignore"):
        converted = array.astype(spec.dtype, copy=False)
    if spec.dtype.kind != "f" and (converted != array).any():
        raise InputError(f"The samples have values beyond the range of the input {spec.describe()}; rescale them.")
    return converted
