"""Masks: image files with a class number for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from compressnas.errors import InputError, first_line
from compressnas.samples.annotations.placement import Placement
from compressnas.samples.sources import Spool

IGNORED, WHITE = -1, 255
MANY_GREYS = 32  # Black and white masks have more values than this where their edges are soft.


@dataclass(frozen=True)
class Mask:
    """The class of each pixel of the model's input, or -1 where the pixel does not count."""

    classes: np.ndarray


class Masks(Sequence[Mask | None]):
    """Each sample's mask, decoded once and kept at the input's size in a temporary file."""

    def __init__(self, paths: Sequence[Path | None], files: Sequence[Path], placements: Sequence[Placement]) -> None:
        self._spool = Spool()
        counts = np.zeros(2**15, np.int64)
        for path, file, placement in zip(paths, files, placements, strict=True):
            if path is None:
                self._spool.append({})
                continue
            values = _decode(path)
            placed = placement.mask(values, IGNORED, placement.is_unturned(values.shape[::-1], file))
            counts += np.bincount(placed[placed != IGNORED], minlength=len(counts))
            self._spool.append({"values": placed})
        greys = counts[1:WHITE]
        lossy = any(path.suffix.lower() in (".jpg", ".jpeg") for path in paths if path)
        soft = lossy or (np.count_nonzero(greys) > MANY_GREYS and counts[WHITE] > greys.sum())
        # The class of each value. The last entry is for the padding.
        self._classes = np.append(np.arange(len(counts)), IGNORED).astype(np.int16)
        if not counts[WHITE + 1 :].any():
            self._classes[WHITE] = IGNORED
            if soft or not greys.any():
                self._classes[: WHITE + 1] = np.arange(WHITE + 1) > WHITE / 2

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: Any) -> Any:
        stored = self._spool[index]
        return Mask(self._classes[stored["values"]]) if stored else None


def _decode(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))  # A palette gives its indices.
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the mask {path} ({first_line(error)}); replace or remove it.") from error
    if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
        raise InputError(
            f"The mask {path} is in colour, which does not say the classes; "
            "save each pixel's class number, as a grey or a palette PNG."
        )
    if values.dtype == np.uint16:
        return np.where(values[..., 0] == 2**16 - 1, WHITE, values[..., 0]).astype(np.int16).clip(min=IGNORED)
    return values[..., 0].astype(np.int16).clip(min=IGNORED)
