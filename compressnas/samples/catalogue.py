"""Every format of samples, and which of them a path or a Python object is in."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from compressnas.errors import InputError
from compressnas.graph.interface import Input, Interface, Shapes
from compressnas.samples import array_files, audio, images, sources, video
from compressnas.samples.annotations.catalogue import is_label_file
from compressnas.samples.folders import files_in, without_annotations
from compressnas.samples.preprocess import Preprocess
from compressnas.samples.reading import Reading
from compressnas.samples.sentences import Sentences
from compressnas.samples.sources import UNNAMED, Source
from compressnas.samples.text import open_characters


@dataclass(frozen=True)
class Format:
    """A kind of file that holds samples. `open` takes the path that the user gave, its files, and a `Reading`."""

    suffixes: tuple[str, ...]
    open: Callable[[Path, Sequence[Path], Reading], Source]
    needs_input: bool = True  # It cannot be read before the shape of the model's input is known.
    in_folders: bool = True


def _open_text(path: Path, _: Sequence[Path], reading: Reading) -> Source:
    return Sentences(path, reading.tokenizer, reading) if reading.tokenizer else open_characters(path, reading)


# A folder is in the format of most of its files, and in the earlier of two that tie.
FORMATS = {
    "images": Format(images.SUFFIXES, images.ImageFolder),
    "arrays": Format(array_files.SUFFIXES, array_files.open_array_files, needs_input=False),
    "video": Format(video.SUFFIXES, video.Videos),
    "sound": Format(audio.SUFFIXES, audio.Sounds),
    "text": Format((".txt",), _open_text, needs_input=False, in_folders=False),
}
_ANNOTATIONS = (".json", ".jsonl", ".xml", ".csv", ".tsv", ".mat", ".yaml", ".yml")
_UNREADABLE = (".heic", ".heif", ".avif", ".jxl", ".dng", ".dcm", ".m4a", ".aac", ".opus")  # Samples, to their owner.
_USAGE = "an .npz or .npy file, a video, a sound or .txt file, or a folder of images, arrays, videos or sounds"
_FIXES = {
    **dict.fromkeys((".zip", ".tar", ".gz", ".tgz", ".7z"), "unpack it, and give the folder"),
    **dict.fromkeys((".pt", ".pth", ".pkl"), "pickles are never loaded, so save its arrays as an .npz file"),
    ".json": "give the folder of images as --data, and COCO JSON as --labels",
    **dict.fromkeys((".yaml", ".yml"), "give the folder of images as --data, and that of its text files as --labels"),
}

type Tokenizer = str | os.PathLike[str] | None


def open_source(
    data: Any,
    interface: Interface,
    preprocess: Preprocess | None = None,
    metadata: Mapping[str, str] | None = None,
    tokenizer: Tokenizer = None,
    shapes: Shapes | None = None,
    labels: Any = None,
) -> Source:
    """Samples from a path or a Python object. Without `preprocess`, the model's `metadata` may state it."""
    reading = Reading(interface, preprocess, metadata or {}, _tokenizer_path(tokenizer, data), shapes or {})
    if not isinstance(data, str | os.PathLike):
        return _open_object(data, len(interface.inputs))
    path = Path(data).expanduser()
    chosen, files, others = _identify(
        path, Path(labels).expanduser() if isinstance(labels, str | os.PathLike) else None
    )
    source = chosen.open(path, files, reading)
    source.metadata = {**source.metadata, "names": _names(path, files, source)}
    if unreadable := [file for file in others if file.suffix.lower() in _UNREADABLE]:
        source.notes = [
            *source.notes,
            f"{len(unreadable)} of the files in {path}, such as {unreadable[0].relative_to(path)}, are in a format "
            "that is not read; convert them to use them.",
        ]
    if (others := [file for file in others if file.suffix.lower() not in _UNREADABLE]) and labels is None:
        source.notes = [
            *source.notes,
            f"{len(others)} of the files in {path}, such as {others[0].relative_to(path)}, are not read, "
            "so any labels in them are not used; --labels reads label files.",
        ]
    return source


def _names(path: Path, files: Sequence[Path], source: Source) -> list[str]:
    """Each sample's name after its file. The rows of a single file have none."""
    names = [file.relative_to(path).as_posix() if path.is_dir() else file.name for file in files]
    if source.groups is None:
        return names if path.is_dir() else []
    parts = np.arange(len(source)) - source.groups.searchsorted(source.groups)
    return [f"{names[file]}, part {part + 1}" for file, part in zip(source.groups, parts, strict=True)]


def open_arrays(data: Any, input_count: int, tokenizer: Tokenizer = None) -> Source | None:
    """Samples for a model whose inputs are not known yet; None in a format that cannot be read without them."""
    if isinstance(data, str | os.PathLike) and _identify(Path(data).expanduser())[0].needs_input:
        return None
    names = ["input_ids", "attention_mask", "token_type_ids"] if tokenizer else map(UNNAMED.format, range(input_count))
    rows = [Input(name, np.dtype(np.int64), (None, None), 0) for name in names]
    return open_source(data, Interface(tuple(rows[:input_count]), (), {}), tokenizer=tokenizer)


def _tokenizer_path(tokenizer: Tokenizer, data: Any) -> Path | None:
    if tokenizer is None:
        return None
    if not isinstance(data, str | os.PathLike) or Path(data).suffix.lower() != ".txt":
        raise InputError("--tokenizer is for a .txt file with a sentence on each line; give one, or leave it out.")
    return Path(tokenizer).expanduser()


def _identify(path: Path, labels: Path | None = None) -> tuple[Format, list[Path], list[Path]]:
    """A path's format, its files in that format, and its other files that may hold samples or labels."""
    if path.is_file():
        for candidate in FORMATS.values():
            if path.suffix.lower() in candidate.suffixes:
                return candidate, [path], []
        if array_files.is_npz(path):
            return FORMATS["arrays"], [path], []
        raise InputError(f"{path} is in no format of samples; {_FIXES.get(path.suffix.lower(), f'give {_USAGE}')}.")
    if not path.is_dir():
        raise InputError(f"There are no samples at {path}; check the path.")
    known = {*_ANNOTATIONS, *_UNREADABLE, *(suffix for candidate in FORMATS.values() for suffix in candidate.suffixes)}
    listed = files_in(path)
    everything = [file for file in listed if file.suffix.lower() in known]
    wanted = without_annotations(path, everything)
    if labels is not None and labels.is_dir():
        wanted = [file for file in wanted if not is_label_file(file, path, labels)]
    found = {
        candidate: [file for file in wanted if file.suffix.lower() in candidate.suffixes]
        for candidate in FORMATS.values()
        if candidate.in_folders
    }
    chosen = max(found, key=lambda candidate: len(found[candidate]))
    if not found[chosen]:
        fix = f"files such as {listed[0].name} are not read, so convert them or check" if listed else "check"
        raise InputError(f"{path} holds no images, videos, sounds, or .npy or .npz files; {fix} the path.")
    if broken := next((file for file in found[chosen] if not file.exists()), None):
        raise InputError(f"{broken} is a link to a file that does not exist; mend or remove it.")
    read = set(found[chosen])
    return chosen, found[chosen], [file for file in everything if file not in read]


def _open_object(data: Any, input_count: int) -> Source:
    if isinstance(data, Mapping):
        return sources.Arrays(data)
    if hasattr(data, "shape"):
        return sources.Arrays({UNNAMED.format(0): data})
    if isinstance(data, tuple) and len(data) <= input_count + 1:
        return sources.Arrays(dict(zip(sources.positional_names(input_count), data, strict=False)))
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        return sources.Items(data, input_count)
    if isinstance(data, Iterable):
        return sources.Batches(data, input_count)
    raise InputError(f"Samples cannot be a {type(data).__name__}; pass a path, arrays, a Dataset or a DataLoader.")
