"""Turns a picture into a model's input: fitted to its size, in its range of values and its layout."""

from pathlib import Path

import numpy as np
from PIL import Image

from compressnas.errors import InputError
from compressnas.samples.annotations.placement import Placement
from compressnas.samples.preprocess import USAGE, exported_size, stated_preprocess
from compressnas.samples.reading import Reading


class PictureInput:
    """A model's image input and the settings that fill it. Pictures are resized first, and become arrays later."""

    def __init__(self, origin: Path, reading: Reading) -> None:
        self.spec = spec = reading.inputs[0]
        dims = [size for axis, size in enumerate(spec.dims) if axis != spec.batch_axis]
        if len(dims) != 3 or not {dims[0], dims[2]} & {1, 3}:
            raise InputError(f"The input {spec.describe()} is not an image; pass the samples as an .npz file.")
        settings = reading.preprocess or stated_preprocess(reading.metadata)
        if settings is None:
            raise InputError(
                f"{origin} holds images, and the model does not say how to prepare them; add --preprocess: {USAGE}."
            )
        self.settings = settings
        self._channels_first = dims[0] in (1, 3)
        channels, *fixed = dims if self._channels_first else (dims[2], *dims[:2])
        self.mode = "RGB" if channels == 3 else "L"
        if any(side and asked and side != asked for side, asked in zip(fixed, settings.size, strict=True)):
            raise InputError(f"The size in --preprocess does not fit the input {spec.describe()}; leave it out.")
        if max(len(settings.mean), len(settings.std)) > len(self.mode):
            raise InputError(f"The input {spec.describe()} is grey; give --preprocess one mean and one std.")
        asked = settings.size if any(settings.size) else exported_size(reading.metadata)
        self._size = [side or wanted for side, wanted in zip(fixed, asked, strict=True)]
        if not any(self._size):
            raise InputError(f"The input {spec.describe()} takes any size; add one to --preprocess, as in 'size=224'.")

    @property
    def least_side(self) -> int:
        """A picture whose sides are both this long need not be enlarged."""
        return int(max(filter(None, self._size)) / (self.settings.crop or 1))

    def placement(self, image: Image.Image) -> Placement:
        height, width = self._size
        height = height or max(1, round(image.height * (width or 0) / image.width))
        width = width or max(1, round(image.width * height / image.height))
        size, corner = (width, height), (0, 0)
        if crop := self.settings.crop:
            zoom = max(int(width / crop) / image.width, int(height / crop) / image.height)
            size = int(image.width * zoom + 1e-6), int(image.height * zoom + 1e-6)
            corner = -round((size[0] - width) / 2), -round((size[1] - height) / 2)
        elif self.settings.fit != "stretch":
            zoom = min(width / image.width, height / image.height)
            size = max(1, round(image.width * zoom)), max(1, round(image.height * zoom))
            height, width = self._padded_size(size[::-1])
            corner = self._margin(width - size[0]), self._margin(height - size[1])
        return Placement(corner, size, (width, height), image.size)

    def resized(self, image: Image.Image) -> np.ndarray:
        """Height, width and channels, with the picture's range of values and no padding yet."""
        placed = self.placement(image)
        image = image.resize(placed.size, Image.Resampling[self.settings.interpolation.upper()])
        if self.settings.crop:
            (x, y), (width, height) = placed.corner, placed.input_size
            image = image.crop((-x, -y, width - x, height - y))
        return np.atleast_3d(np.asarray(image))

    def array(self, pixels: np.ndarray) -> np.ndarray:
        """Resized pixels as the model takes them."""
        settings = self.settings
        pixels = self._padded(pixels.astype(np.float32))
        pixels = np.broadcast_to(pixels, (*pixels.shape[:2], len(self.mode)))
        if settings.order == "bgr":
            pixels = pixels[..., ::-1]
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
        mean, std = (np.array(values, np.float32)[:, None, None] for values in (settings.mean, settings.std))
        planes = (planes / settings.scale - mean) / std
        array = planes if self._channels_first else planes.transpose(1, 2, 0)
        return array if self.spec.dtype.kind == "f" else array.round().astype(np.int64)

    def _padded_size(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return self._size[0] or shape[0], self._size[1] or shape[1]

    def _margin(self, spare: int) -> int:
        """The padding that comes before the picture."""
        return spare // 2 if self.settings.fit == "letterbox" else 0

    def _padded(self, pixels: np.ndarray) -> np.ndarray:
        spare = np.subtract(self._padded_size(pixels.shape), pixels.shape[:2])
        if not spare.any():
            return pixels
        before = list(map(self._margin, spare))
        return np.pad(pixels, [*zip(before, spare - before, strict=True), (0, 0)], constant_values=self.settings.pad)
