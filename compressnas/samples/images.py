"""Folders of images, and the preprocessing that turns a picture into a model's input."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from compressnas.errors import InputError, first_line
from compressnas.graph.interface import Input
from compressnas.samples.sources import LABELS, Sample, Source

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")


@dataclass(frozen=True)
class Preprocess:
    """Resize, crop the centre, then `(pixel / scale - mean) / std`."""

    size: tuple[int | None, int | None] = (None, None)  # Height and width; the model's own where it fixes them.
    crop: float | None = None  # The share of the shorter side to keep; None stretches the whole picture.
    scale: float = 255.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    order: str = "rgb"
    interpolation: str = "bilinear"


PRESETS = {
    "imagenet": Preprocess(crop=0.875, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "unit": Preprocess(),
    "symmetric": Preprocess(mean=(0.5,), std=(0.5,)),
    "raw": Preprocess(scale=1.0),
    "caffe": Preprocess(crop=0.875, scale=1.0, mean=(103.939, 116.779, 123.68), order="bgr"),
}
_USAGE = f"a preset ({', '.join(PRESETS)}), settings such as 'size=224 mean=0.5,0.5,0.5 std=0.5 order=bgr', or both"


def _setting(name: str, text: str) -> Any:
    if name == "size":
        height, _, width = text.partition("x")
        return tuple(None if side == "?" else int(side) for side in (height, width or height))
    if name in ("mean", "std"):
        numbers = tuple(map(float, text.split(",")))
        if len(numbers) in (1, 3) and (name == "mean" or all(numbers)):
            return numbers
    if name in ("crop", "scale") and 0 < float(text) <= (1 if name == "crop" else np.inf):
        return float(text)
    if text in {"order": ("rgb", "bgr"), "interpolation": ("nearest", "bilinear", "bicubic")}.get(name, ()):
        return text
    raise ValueError(name)


def parse_preprocess(text: str) -> Preprocess:
    result = Preprocess()
    for word in re.split(r"[\s;]+|,(?=[a-z])", re.sub(r"\s*([=,])\s*", r"\1", text.strip().lower())):
        name, _, value = word.partition("=")
        try:
            result = PRESETS[name] if name in PRESETS else replace(result, **{name: _setting(name, value)})
        except ValueError:
            raise InputError(f"Cannot read '{word}' in --preprocess; give {_USAGE}.") from None
    return result


class ImageFolder(Source):
    def __init__(self, root: Path, paths: Sequence[Path], spec: Input, preprocess: Preprocess | None) -> None:
        if preprocess is None:
            raise InputError(
                f"{root} holds images, and the model does not say how to prepare them; add --preprocess: {_USAGE}."
            )
        dims = [size for axis, size in enumerate(spec.dims) if axis != spec.batch_axis]
        if len(dims) != 3 or not {dims[0], dims[2]} & {1, 3}:
            raise InputError(f"The input {spec.describe()} is not an image; pass the samples as an .npz file.")
        self._channels_first = dims[0] in (1, 3)
        self._channels, *fixed = dims if self._channels_first else (dims[2], *dims[:2])
        if any(own and asked and own != asked for own, asked in zip(fixed, preprocess.size, strict=True)):
            raise InputError(f"The size in --preprocess does not fit the input {spec.describe()}; leave it out.")
        if max(len(preprocess.mean), len(preprocess.std)) > (self._channels or 0):
            raise InputError(f"The input {spec.describe()} is grey; give --preprocess one mean and one std.")
        self._size = [own or asked for own, asked in zip(fixed, preprocess.size, strict=True)]
        if not any(self._size):
            raise InputError(f"The input {spec.describe()} takes any size; add one to --preprocess, as in 'size=224'.")
        self._paths, self._spec, self._preprocess = paths, spec, preprocess
        self.labels, names = _labels(root, paths)
        self.metadata = {"class_names": names}
        self.fingerprint = repr((preprocess, [(str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in paths]))

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Sample:
        settings = self._preprocess
        pixels = np.asarray(self._fit(self._open(self._paths[index])), np.float32)
        pixels = np.atleast_3d(pixels)[..., :: -1 if settings.order == "bgr" else 1]
        pixels = (pixels / settings.scale - np.array(settings.mean, np.float32)) / np.array(settings.std, np.float32)
        array = pixels.transpose(2, 0, 1) if self._channels_first else pixels
        sample = {self._spec.name: array.round().astype(np.int64) if self._spec.dtype.kind != "f" else array}
        return sample if self.labels is None else sample | {LABELS: np.array(self.labels[index])}

    def _open(self, path: Path, draft: bool = False) -> Image.Image:
        try:
            with Image.open(path) as stored:
                if draft:  # A JPEG decodes quickly at an eighth of its size, which is enough to find damage.
                    stored.draft(None, (1, 1))
                image = ImageOps.exif_transpose(stored)
                if image.mode.startswith("I"):  # 16 bits a pixel, which convert() would clip.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                return image.convert("RGB" if self._channels == 3 else "L")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read the image {path} ({first_line(error)}); replace or remove it.") from error

    def _fit(self, image: Image.Image) -> Image.Image:
        height, width = self._size
        height = height or max(1, round(image.height * (width or 0) / image.width))
        width = width or max(1, round(image.width * height / image.height))
        method = Image.Resampling[self._preprocess.interpolation.upper()]
        if self._preprocess.crop is None:
            return image.resize((width, height), method)
        zoom = max(int(width / self._preprocess.crop) / image.width, int(height / self._preprocess.crop) / image.height)
        image = image.resize((int(image.width * zoom + 1e-6), int(image.height * zoom + 1e-6)), method)
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))


def _labels(root: Path, paths: Sequence[Path]) -> tuple[list[int] | None, list[str] | None]:
    """Subfolders are classes: by their numbers if all are numbers, else in sorted order."""
    folders = [path.relative_to(root).parts[:-1] for path in paths]
    while all(folders) and len({parts[0] for parts in folders}) == 1:
        folders = [parts[1:] for parts in folders]
    if not all(folders):
        return None, None
    names = [parts[0] for parts in folders]
    if all(name.isdecimal() for name in names):
        return list(map(int, names)), None
    index = {name: number for number, name in enumerate(sorted(set(names)))}
    return [index[name] for name in names], list(index)
