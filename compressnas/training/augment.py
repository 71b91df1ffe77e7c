"""More views of few images. The teacher labels every view, so a view only has to resemble the data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from compressnas.execution.network import Values
from compressnas.graph.interface import Interface
from compressnas.training.teacher import Teacher

MIN_SIDE = 16
SMALLEST_CROP = 0.6  # Of each side.


def image_input(interface: Interface, shapes: Mapping[str, Any]) -> tuple[str, tuple[int, int]] | None:
    """The model's only input, if it is an image, with its height and width axes."""
    spec = interface.inputs[0]
    shape = shapes[spec.name]
    if len(interface.inputs) > 1 or len(shape) != 4 or spec.dtype.kind != "f":
        return None
    axes = (2, 3) if shape[1] <= 4 else (1, 2) if shape[3] <= 4 else None
    return (spec.name, axes) if axes and min(shape[axis] for axis in axes) >= MIN_SIDE else None


class Augmenter:
    def __init__(self, teacher: Teacher, seed: int) -> None:
        self._image = image_input(teacher.samples.interface, teacher.seen.shapes)
        self._random = np.random.default_rng(seed)
        self._mirror = self._image is not None and self._mirroring_is_natural(teacher, *self._image)

    @property
    def active(self) -> bool:
        return self._image is not None

    @staticmethod
    @torch.no_grad()
    def _mirroring_is_natural(teacher: Teacher, name: str, axes: tuple[int, int]) -> bool:
        """True for photos and false for text: the model itself says whether a mirror image is the same thing."""
        network = teacher.network
        images = [network.start(batch.feed)[name] for batch in teacher.batches(teacher.samples.fit[:6], 1)]
        plain, mirrored = (
            [network.advance({name: view(x)}) for x in images] for view in (torch.clone, lambda x: x.flip(axes[1]))
        )
        others = [i for i in range(1, len(images)) if images[i].shape == images[i - 1].shape]
        change = sum(teacher.divergence(mirrored[i], plain[i]) for i in others)
        return bool(change < 0.3 * sum(teacher.divergence(plain[i - 1], plain[i]) for i in others))

    def __call__(self, values: Values) -> Values:
        if self._image is None:
            return values
        name, axes = self._image
        images = values[name] if axes == (2, 3) else values[name].movedim(3, 1)
        views = torch.cat([self._view(image) for image in images.split(1)])
        return {name: views if axes == (2, 3) else views.movedim(1, 3)}

    def _view(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        random = self._random
        if min(height, width) >= 96 and random.random() < 0.5:
            share = random.uniform(SMALLEST_CROP, 1) * np.exp(random.uniform(-0.1, 0.1, 2))
            rows, columns = np.minimum(share * (height, width), (height, width)).astype(int)
            source, size = image, (rows, columns)
        else:  # A shift keeps the sharpness, which any resampling of a small image loses.
            margin = min(height, width) // 8
            source, size = F.pad(image, [margin] * 4, mode="reflect"), (height, width)
        top, left = (random.integers(whole - part + 1) for whole, part in zip(source.shape[2:], size, strict=True))
        view = source[..., top : top + size[0], left : left + size[1]]
        if size != (height, width):
            view = F.interpolate(view, (height, width), mode="bicubic")
        return view.flip(3) if self._mirror and random.random() < 0.5 else view
