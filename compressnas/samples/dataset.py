"""Samples checked against a model's inputs, split three ways, and stacked into feeds."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from compressnas.errors import InputError
from compressnas.graph.interface import Input, Interface
from compressnas.graph.runtime import Feed
from compressnas.samples.grouping.duplicates import Grouper
from compressnas.samples.labels import LabelCoding, label_name
from compressnas.samples.sources import LABELS, UNNAMED, Sample, Source, unboxed
from compressnas.samples.splits import MIN_SAMPLES, Split, split, split_labelled


@dataclass(frozen=True)
class Batch:
    """Samples of one shape, stacked into a feed for the model."""

    feed: Feed
    labels: np.ndarray | None  # Class numbers where the given labels are one-hot, or whole numbers stored as floats.
    indices: list[int]  # Fewer than the feed holds where a fixed batch size was filled up by repeating.
    given_labels: Any = None  # Exactly as the user gave them: an array, or a list where `labels` cannot hold them.


class Samples:
    """A user's samples, checked against a model's inputs and split into `fit`, `choose` and `verify`.

    `groups` has a number for each sample. Near-duplicates, and frames or windows of one recording, share one: they
    count as one piece of evidence and stay in one split. `notes` has sentences for the user.

    Labels that are no arrays of numbers, such as boxes, texts and dicts, are `objects`. They only judge, so a batch
    has them as its `given_labels` alone. Such a label may be None, and then its sample only serves to fit.
    """

    def __init__(self, source: Source, interface: Interface, seed: int = 0) -> None:
        if len(source) < MIN_SAMPLES:
            count = "One sample is" if len(source) == 1 else f"{len(source)} samples are"
            raise InputError(f"{count} too few to hold any out; give {MIN_SAMPLES} or more, better hundreds.")
        self.interface = interface
        self.names: Sequence[str] = source.metadata.get("names", ())  # Where the samples have files.
        self.sentences: Sequence[str] = source.metadata.get("sentences", ())
        self.vocabulary: str | None = source.metadata.get("vocabulary")
        self.class_names: list[str] | None = source.metadata.get("class_names")
        self.alphabet: list[str] | None = source.metadata.get("alphabet")
        self.must_use_labels = source.must_use_labels
        self.labels_are_objects = False
        self.labelled = np.ones(len(source), bool)
        self.notes = list(source.notes)
        self.states: dict[int, Feed] = {}  # States that a rollout found for samples that came without.
        self.extremes: list[int] = []  # The samples most likely not to run: the smallest, and the outermost indices.
        self.shape_ranges: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}
        self.integer_ranges: dict[str, tuple[int, int]] = {}  # Of the labels, and of inputs that are tokens.
        self._source = source
        self._seed = seed
        self._coding = LabelCoding()
        first = source[0]
        self._keys = self._match(first)
        self._label_key = self._find_labels(first)
        self.has_labels = self._label_key is not None
        lead = next(spec for spec in interface.inputs if spec.name in self._keys)
        if (interface.fixed_batch or 1) > 1 and first[self._keys[lead.name]].shape == lead.dims:
            # Each sample is a whole feed, so what looked like a batch may be time or anything else.
            unbatched = tuple(replace(spec, batch_axis=None) for spec in interface.inputs)
            self.interface = replace(interface, inputs=unbatched)
        grouper = Grouper(lambda index: self._stateless(self._feed(index, source[index])), len(source))
        self.key = self._check_all(grouper)
        self._alike = grouper.groups(source.groups)
        self.fit, self.choose, self.verify, self.groups = self._split()
        if not self.labelled.all():
            self.notes.append(
                f"Only {self.labelled.sum()} of the {len(source)} samples have labels, so the metric comes from those."
            )
        if (distinct := self._alike.max() + 1) < 0.9 * len(source):
            self.notes.append(
                f"The {len(source)} samples count as {distinct}: near-duplicates, "
                "and frames or windows of one recording, are one piece of evidence."
            )

    def __len__(self) -> int:
        return len(self._source)

    def _split(self, verifying: int = 0) -> Split:
        stream = bool(self.interface.states)
        if self.labelled.all():
            return split(self._alike, self._seed, stream, verifying)
        if stream or self.labelled.sum() < MIN_SAMPLES:
            raise InputError(
                f"Only {self.labelled.sum()} of the {len(self)} samples have labels; "
                f"give {'one for each' if stream else f'{MIN_SAMPLES} or more, better hundreds'}."
            )
        return split_labelled(self._alike, self.labelled, self._seed, verifying)

    def hold_out(self, count: int) -> None:
        """Split again, so that about `count` groups verify. Call it before anything is fitted."""
        again = self._split(count)
        if len(set(again.groups[again.verify])) > len(set(self.groups[self.verify])):
            self.fit, self.choose, self.verify, self.groups = again

    def drop_labels(self, reason: str) -> None:
        """Go on without the labels. `reason` is a whole sentence, which the user is shown."""
        self.has_labels = False
        self.integer_ranges.pop(LABELS, None)
        self.notes.append(reason)

    def _match(self, sample: Sample) -> dict[str, str]:
        keys = {}
        for position, spec in enumerate(self.interface.inputs):
            unnamed = UNNAMED.format(position)
            is_state = spec.name in self.interface.states
            if spec.name in sample:
                keys[spec.name] = spec.name
            elif unnamed in sample and not (is_state and sample[unnamed].dtype.kind in "iu" and spec.dtype.kind == "f"):
                keys[spec.name] = unnamed
            elif not is_state:
                found = ", ".join(f"'{name}'" for name in sample)
                raise InputError(
                    f"The samples have {found} but not the input {spec.describe()}; name an array after it."
                )
        return keys

    def _find_labels(self, sample: Sample) -> str | None:
        spare = [name for name in sample if name not in self._keys.values()]
        key = label_name(spare)
        if unused := [_shown(name) for name in spare if name != key]:
            advice = f"the labels are {_shown(key)}" if key else f"if one holds labels, name it '{LABELS}'"
            self.notes.append(f"The model has no input for {', '.join(unused)} in the samples; {advice}.")
        return key

    @property
    def lacks_states(self) -> bool:
        return any(name not in self._keys for name in self.interface.states)

    def _check_all(self, grouper: Grouper) -> str:
        """Read every sample once, so that bad ones are found before any long work; return a digest of them all."""
        fingerprint = self._source.fingerprint
        digest = hashlib.sha256((fingerprint or "").encode())
        lowest: dict[tuple[str, int], tuple[int, int]] = {}
        for index in self._source.hashing_order():
            sample = self._source[index]
            feed = self._feed(index, sample)
            self._note_shapes(feed)
            for name, array in feed.items():
                if fault := _fault(array, name, index):
                    raise InputError(fault)
                self._note_integers(name, array)
                bounds = (int(array.min()), -int(array.max())) if array.dtype.kind in "iu" else ()
                for kind, bound in enumerate((array.size, *bounds)):
                    lowest[name, kind] = min(lowest.get((name, kind), (bound, index)), (bound, index))
            labels = self._checked_labels(index, sample)
            if fingerprint is None:
                for array in (*feed.values(), *labels):
                    digest.update(repr(array.shape).encode())
                    digest.update(np.ascontiguousarray(array).data)
            grouper.add(index, self._stateless(feed))
        self.extremes = sorted({index for _, index in lowest.values()})
        if self.has_labels and self._coding.range and not self.labels_are_objects:
            self.integer_ranges[LABELS] = self._coding.range
        return digest.hexdigest()

    def _stateless(self, feed: Feed) -> list[np.ndarray]:
        return [array for name, array in feed.items() if name not in self.interface.states]

    def _checked_labels(self, index: int, sample: Sample) -> list[np.ndarray]:
        """The sample's labels, if it has any. An array that only may be labels is dropped where it cannot be."""
        key = self._label_key
        if key is None or not self.has_labels:
            return []
        if key in sample and sample[key].dtype.kind in ("OU" if key == LABELS else "O"):
            self.labels_are_objects = True
            self.must_use_labels |= key == LABELS
            self.labelled[index] = unboxed(sample[key]) is not None
            return []
        fault = _fault(sample[key], key, index) if key in sample else _lacking(index, key)
        if fault and key == LABELS:
            raise InputError(fault)
        if fault:
            self.drop_labels(f"The array {_shown(key)} is not used as labels. {fault}")
            return []
        self._coding.add(sample[key])
        return [sample[key]]

    def _note_shapes(self, feed: Feed) -> None:
        for name, array in feed.items():
            least, most = self.shape_ranges.get(name, (array.shape, array.shape))
            self.shape_ranges[name] = (
                tuple(map(min, least, array.shape, strict=True)),
                tuple(map(max, most, array.shape, strict=True)),
            )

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
        """One sample as a batch of one, and its labels as they were given."""
        sample = self._source[index]
        return self._feed(index, sample), sample[self._label_key] if self._label_key and self.has_labels else None

    def label(self, index: int) -> np.ndarray:
        assert self._label_key is not None
        return self._source[index][self._label_key]

    def _feed(self, index: int, sample: Sample) -> Feed:
        if missing := set(self._keys.values()) - set(sample):
            raise InputError(_lacking(index, missing.pop()))
        feed = {}
        for spec in self.interface.inputs:
            if spec.name in self._keys:
                feed[spec.name] = _conform(sample[self._keys[spec.name]], spec)
            else:
                shape = [1 if axis == spec.batch_axis else size or 1 for axis, size in enumerate(spec.dims)]
                feed[spec.name] = self.states.get(index, {}).get(spec.name, np.zeros(shape, spec.dtype))
        return feed

    def batches(self, indices: Iterable[int], size: int, fill: bool = False) -> Iterator[Batch]:
        """Batches of up to `size` samples of equal shape; with `fill`, of exactly that size."""
        size = size if any(spec.batch_axis is not None for spec in self.interface.inputs) else 1
        least = size if fill else 0
        waiting: dict[Any, list[tuple[int, Feed, Any]]] = {}
        for index in map(int, indices):
            feed, label = self.one(index)
            shape = () if label is None or self.labels_are_objects else label.shape
            kind = (shape, *(array.shape or array.item() for array in feed.values()))
            waiting.setdefault(kind, []).append((index, feed, label))
            if len(waiting[kind]) == size:
                yield self._stack(waiting.pop(kind), 0)
            elif len(waiting) > 64:
                yield self._stack(waiting.pop(next(iter(waiting))), least)
        for members in waiting.values():
            yield self._stack(members, least)

    def _stack(self, members: Sequence[tuple[int, Feed, Any]], size: int) -> Batch:
        filled = [members[position % len(members)] for position in range(max(size, len(members)))]
        feed = {
            spec.name: filled[0][1][spec.name]
            if spec.batch_axis is None
            else np.concatenate([feed[spec.name] for _, feed, _ in filled], spec.batch_axis)
            for spec in self.interface.inputs
        }
        indices = [index for index, _, _ in members]
        if not self.has_labels:
            return Batch(feed, None, indices)
        given = [labels for _, _, labels in filled]
        if self.labels_are_objects:
            return Batch(feed, None, indices, list(map(unboxed, given)))
        return Batch(feed, np.stack([self._coding.classes(labels) for labels in given]), indices, np.stack(given))

    def deployed(self, indices: Iterable[int]) -> Iterator[Batch]:
        """Feeds as the deployed model takes them."""
        return self.batches(indices, self.interface.fixed_batch or 1, fill=True)


def _shown(name: str) -> str:
    """An array's name as the user knows it."""
    return repr(name.replace(UNNAMED.format(""), "arr_"))


def _lacking(index: int, name: str) -> str:
    return f"Sample {index} lacks {_shown(name)}, which the first one has; add it."


def _fault(array: np.ndarray, name: str, index: int) -> str | None:
    if array.dtype.kind not in "biuf":
        return f"{_shown(name)} holds {array.dtype.name} values; give numbers, such as class indices."
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        return f"Sample {index} of {_shown(name)} has NaN or infinite values; mend or remove it."
    return None


def _conform(sample: np.ndarray, spec: Input) -> np.ndarray:
    if sample.dtype.kind in "OUS" and not sample.ndim:
        raise InputError(
            f"A sample of '{spec.name}' is a {type(sample.item()).__name__}; give arrays, or the path of one folder."
        )
    array = sample
    if spec.batch_axis is None and array.size == 1:
        array = array.reshape(())
    elif spec.batch_axis is not None and array.ndim == len(spec.dims) - 1:
        array = np.expand_dims(array, spec.batch_axis)
    wanted = [1 if axis == spec.batch_axis else size for axis, size in enumerate(spec.dims)]
    if array.ndim != len(wanted) or any(size not in (None, got) for size, got in zip(wanted, array.shape, strict=True)):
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
