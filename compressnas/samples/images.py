"""Folders of images. Each is decoded once, on all cores, and kept at the model's size in a temporary file."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from compressnas.errors import InputError, first_line
from compressnas.samples.annotations.placement import QUARTER_TURNS, Placement
from compressnas.samples.folders import FolderLabels, file_facts
from compressnas.samples.pictures import PictureInput
from compressnas.samples.reading import Reading
from compressnas.samples.sources import Sample, Source, Spool

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
MAX_SPOOLED_BYTES = 2**31  # Images beyond these are decoded each time they are needed.
MAX_THREADS = 8
FULL_16_BITS = range(2**14, 2**16)  # Where the brightest value lies when pictures use all 16 bits.


class Decoded(NamedTuple):
    """A resized picture, and what its file held."""

    pixels: np.ndarray  # uint8, or float32 from a file with more than 8 bits a pixel.
    is_float: bool
    only_in_alpha: bool
    placement: Placement


class ImageFolder(Source):
    """One sample for each image file."""

    def __init__(self, root: Path, paths: Sequence[Path], reading: Reading) -> None:
        self.files = paths
        self._input = PictureInput(root, reading)
        self._labels = FolderLabels(root, paths, reading.metadata)
        self._spool = Spool()
        self.placements: list[Placement] = []
        self._divisor = 1  # Brings pictures of 16 bits to the range of 8.
        self.metadata = {"class_names": self._labels.class_names}
        self.notes = self._labels.notes
        settings = self._input.settings
        self.fingerprint = repr((settings, file_facts(paths), *settings.further_settings()))
        self._decode_all(root)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Sample:
        pixels = self._spool[index]["pixels"] if index < len(self._spool) else self._decode(self.files[index]).pixels
        if pixels.dtype != np.uint8:
            pixels = pixels / self._divisor
        return {self._input.spec.name: self._input.array(pixels)} | self._labels.of(index)

    def _decode_all(self, root: Path) -> None:
        peaks = {"8 bits": 0.0, "integer": 0.0, "float": 0.0}
        blank, only_in_alpha = [], []
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
            for path, decoded in zip(self.files, pool.map(self._decode, self.files), strict=True):
                pixels = decoded.pixels
                self.placements.append(decoded.placement)
                if self._spool.bytes < MAX_SPOOLED_BYTES:
                    self._spool.append({"pixels": pixels})
                depth = "8 bits" if pixels.dtype == np.uint8 else "float" if decoded.is_float else "integer"
                peaks[depth] = max(peaks[depth], float(pixels.max()))
                if (pixels == pixels[0, 0]).all():
                    blank.append((path, tuple(pixels[0, 0])))
                if decoded.only_in_alpha:
                    only_in_alpha.append(path)
        if len(only_in_alpha) > len(self) / 10:
            raise InputError(
                f"{only_in_alpha[0]} has its picture in the alpha channel, which the model does not take; add "
                "background=0 or background=255 to --preprocess, to lay it on black or on white."
            )
        if len(blank) == len(self) and len({colour for _, colour in blank}) == 1:
            raise InputError(
                f"Every image in {root} is one flat colour once it is read, as {blank[0][0].name} is; check the files, "
                "and any crop or background in --preprocess."
            )
        self._check_range(root, peaks)

    def _check_range(self, root: Path, peaks: dict[str, float]) -> None:
        scale = self._input.settings.scale
        if scale <= 255 and round(peaks["integer"]) in FULL_16_BITS and not peaks["float"]:
            self._divisor = 257
        peak = max(peaks["8 bits"], peaks["integer"] / self._divisor, peaks["float"])
        if scale == 255 and not 2 < peak < 300:  # Bicubic resizing overshoots a little.
            raise InputError(
                f"The values of the images in {root} reach {peak:.4g}, but --preprocess takes white to be 255; "
                "add their white to it, as in scale=1 or scale=4095."
            )

    def _decode(self, path: Path) -> Decoded:
        try:
            with Image.open(path) as image:
                orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
                size = image.size[::-1] if orientation in QUARTER_TURNS else image.size
                # A JPEG decodes much faster at a half, a quarter or an eighth of its size.
                image.draft(None, (2 * self._input.least_side,) * 2)
                ImageOps.exif_transpose(image, in_place=True)
                placement = replace(self._input.placement(image), file_size=size, orientation=orientation)
                return Decoded(*self._converted(image), placement)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read the image {path} ({first_line(error)}); replace or remove it.") from error

    def _converted(self, image: Image.Image) -> tuple[np.ndarray, bool, bool]:
        if image.mode.startswith(("I", "F")):  # More than 8 bits a pixel, which convert() would clip.
            values = Image.fromarray(np.asarray(image, np.float32))
            return self._input.resized(values), image.mode == "F", False
        only_in_alpha = False
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if (grey := self._input.settings.background) is None:
                only_in_alpha = _is_only_in_alpha(np.asarray(image))
            else:
                image = Image.alpha_composite(Image.new("RGBA", image.size, (grey, grey, grey, 255)), image)
        return self._input.resized(image.convert(self._input.mode)), False, only_in_alpha


def _is_only_in_alpha(pixels: np.ndarray) -> bool:
    """Whether all that can be seen has one colour, so that only its opacity draws the picture."""
    alpha = pixels[..., 3]
    if alpha.min() == alpha.max():
        return False
    return not np.ptp(pixels[alpha > 0][:, :3], axis=0).any()
