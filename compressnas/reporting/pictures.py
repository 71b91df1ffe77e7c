"""Small pictures of a sample, plain or with a model's boxes or mask on them."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

LONGEST_SIDE, WIDEST = 400, 640  # A strip, such as a line of text, may be wider.
MOST_CAPTIONS = 8
SHARED, UNSHARED = (11, 107, 203), (230, 30, 30)
_MASK_COLOURS = np.array([(255, 190, 0), (30, 140, 255), (0, 190, 110), (190, 80, 230), (0, 210, 230), (255, 130, 190)])
OPACITY = 0.7


@dataclass(frozen=True)
class Box:
    """A box to draw. Its corners are left, top, right and bottom, as shares of the picture's sides."""

    corners: Sequence[float]
    caption: str
    shared: bool  # Whether the other model has it too.


def thumbnail(pixels: np.ndarray) -> Image.Image:
    """From [height, width, channel] on any scale: the least value becomes black, and the greatest white."""
    values = pixels[..., :3].astype(np.float32)
    levels = (values - values.min()) * (255 / (np.ptp(values) or 1))
    image = Image.fromarray(np.broadcast_to(levels.round().astype(np.uint8), (*values.shape[:2], 3)))
    widest = WIDEST if image.width > 3 * image.height else LONGEST_SIDE
    zoom = min(widest / image.width, LONGEST_SIDE / image.height)
    size = max(round(zoom * image.width), 1), max(round(zoom * image.height), 1)
    return image.resize(size, Image.Resampling.NEAREST if zoom > 4 else Image.Resampling.BILINEAR)


def with_boxes(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """Those that the other model lacks lie on top, and are the last to lose their captions in a crowd."""
    pen = ImageDraw.Draw(image := image.copy())
    for rank, box in reversed(list(enumerate(sorted(boxes, key=lambda box: box.shared)))):
        corners = np.sort(np.nan_to_num(box.corners).clip(0, 1).reshape(2, 2), 0) * np.subtract(image.size, 1)
        left, top, right, bottom = corners.ravel().tolist()
        colour = SHARED if box.shared else UNSHARED
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
        if rank < MOST_CAPTIONS:
            width = pen.textlength(box.caption) + 4
            x, y = max(min(left, image.width - width), 0), max(top - 12, 0)
            pen.rectangle((x, y, x + width, y + 12), colour)
            pen.text((x + 2, y), box.caption, "white")
    return image


def _tinted(image: Image.Image, where: np.ndarray, colours: np.ndarray) -> Image.Image:
    """The rest is grey, so that no colour of the sample passes for a mask."""
    # Averaging, unlike picking the nearest, keeps a trace of a line that is thinner than the picture's pixels.
    paint = np.dstack([np.broadcast_to(colours, (*where.shape, 3)), 255 * OPACITY * where]).astype(np.uint8)
    layer = Image.fromarray(paint).resize(image.size, Image.Resampling.BOX)
    return Image.alpha_composite(image.convert("L").convert("RGBA"), layer).convert("RGB")


def with_mask(image: Image.Image, classes: np.ndarray) -> Image.Image:
    """`classes` is [height, width] at any resolution. Class 0 stays clear."""
    return _tinted(image, classes > 0, _MASK_COLOURS[(classes - 1) % len(_MASK_COLOURS)])


def with_changes(image: Image.Image, changed: np.ndarray) -> Image.Image:
    return _tinted(image, changed, np.array(UNSHARED))


def jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=80, subsampling=0)
    return file.getvalue()
