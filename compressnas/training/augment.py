"""More views of few images or signals. The teacher labels every view, so a view only has to resemble the data.

A batch's views are a function of its images and of a row of uniform noise for each, computed on their device.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressnas.execution.network import Values, to_tensor
from compressnas.graph.interface import Interface
from compressnas.training.continuations import Continuations
from compressnas.training.sequences import disturbed, time_axis
from compressnas.training.teacher import Teacher

type View = Callable[[Values], Values]  # Of a batch's inputs.

MIN_SIDE = 16
SHIFT = 8  # An image moves by at most its side over this.
NOISE_COLUMNS = 16
CHECKED_VIEWS, SURVEYED_SIGNALS = 12, 64
LEAST_FOUND = 0.6  # In the views, of what the model finds in the images themselves.
SHARPNESS = -0.75  # Of the cubic kernel, as in PyTorch and OpenCV.


@dataclass(frozen=True)
class Views:
    """How far a view may stray from its image. The defaults suit a short training."""

    zoom: tuple[float, float] = (0.6, 1.0)  # The share of each side that a zoomed view shows.
    zoomed: float = 0.5  # The share of the views. The others are shifted by whole pixels.
    zooms_from_side: int = 96  # Any resampling costs a small image its sharpness.
    colour: float = 0.0  # The most by which contrast changes, and a channel's level in standard deviations.
    mixup: float = 0.0  # The share of the views that are blended with another (Zhang et al., 2018).
    cutmix: float = 0.0  # The share with a patch of another (Yun et al., 2019).
    mosaic: float = 0.0  # The share whose four corners come from up to four (Bochkovskiy et al., 2020).

    @property
    def mixes(self) -> bool:
        return self.mixup + self.cutmix + self.mosaic > 0


MILD = Views()
STRONG = Views(zoom=(0.6, 1.25), zoomed=0.3, zooms_from_side=0, colour=0.2, mixup=0.25, cutmix=0.35)
# To price levers on. The original may know the samples by heart, and their subjects may be larger than later ones.
UNFAMILIAR = replace(STRONG, zoom=(0.8, 1.4))
SCENES = Views(zoom=(0.6, 1.5), zoomed=0.7, mosaic=0.3)  # For detectors, which must know objects of every size.


def image_input(interface: Interface, shapes: Mapping[str, Any]) -> tuple[str, tuple[int, int]] | None:
    """The model's only input, if it is an image, with its height and width axes."""
    spec = interface.inputs[0]
    shape = shapes[spec.name]
    if len(interface.inputs) > 1 or len(shape) != 4 or spec.dtype.kind != "f":
        return None
    axes = (2, 3) if shape[1] <= 4 else (1, 2) if shape[3] <= 4 else None
    return (spec.name, axes) if axes and min(shape[axis] for axis in axes) >= MIN_SIDE else None


def _resampled(images: Tensor, places: Tensor, cubic: bool) -> Tensor:
    """Each image's lines at these places, reflected at the edges. On a CPU this is faster than `grid_sample`."""
    count, size = places.shape
    lines = images.reshape(count * size, -1)
    starts = size * torch.arange(count, device=images.device)[:, None]

    def lines_at(whole: Tensor) -> Tensor:
        reflected = size - 1 - (whole.long() % (2 * size - 2) - (size - 1)).abs()
        return lines.index_select(0, (starts + reflected).flatten())

    if not cubic:
        return lines_at(places).view(images.shape)
    result = torch.zeros_like(lines)
    for offset in (-1, 0, 1, 2):
        whole = places.floor() + offset
        gap = (places - whole).abs().view(-1, 1)
        if offset in (0, 1):
            share = ((SHARPNESS + 2) * gap - (SHARPNESS + 3)) * gap**2 + 1
        else:
            share = SHARPNESS * (((gap - 5) * gap + 8) * gap - 4)
        result.addcmul_(lines_at(whole), share.to(lines.dtype))
    return result.view(images.shape)


def _moved(images: Tensor, noise: Tensor, views: Views, mirror: bool) -> Tensor:
    """Each image shifted or zoomed, and perhaps mirrored."""
    side = min(images.shape[2:])
    zooms = side >= views.zooms_from_side
    zoomed = noise[:, 0, None] < (views.zoomed if zooms else 0)
    least, most = views.zoom
    share = least + (most - least) * noise[:, 1, None]
    margin = side // SHIFT
    coordinates = []
    for size, stretch, place in zip(images.shape[2:], noise[:, 2:4].T, noise[:, 4:6].T, strict=True):
        pixels = torch.arange(size, device=images.device)
        scale = (share * (0.2 * stretch[:, None] - 0.1).exp()).clamp(max=most)
        cropped = place[:, None] * (1 - scale) * size + (pixels + 0.5) * scale - 0.5
        shifted = (place[:, None] * (2 * margin + 1)).floor() - margin + pixels
        coordinates.append(torch.where(zoomed, cropped, shifted))
    rows, columns = coordinates
    if mirror:
        columns = torch.where(noise[:, 6, None] < 0.5, columns.flip(1), columns)
    by_column = _resampled(images.permute(0, 3, 2, 1), columns, zooms)
    return _resampled(by_column.transpose(1, 2), rows, zooms).movedim(3, 1)


def _recoloured(images: Tensor, noise: Tensor, amount: float) -> Tensor:
    changes = amount * (2 * noise[:, :, None, None] - 1)
    contrast = changes[:, :1]
    brightness = changes[:, 1:2]
    tint = changes[:, 2:].mean(1, keepdim=True)
    mean = images.mean((1, 2, 3), keepdim=True)
    hues = torch.linspace(-1, 1, images.shape[1], device=images.device)[:, None, None]
    return mean + (images - mean) * (1 + contrast) + images.std() * (brightness + tint * hues)


def _patches(images: Tensor, noise: Tensor) -> Tensor:
    """For each image, a mask that is true inside a box."""
    inside = []
    for size, place in zip(images.shape[2:], noise[:, 1:].T, strict=True):
        positions = (torch.arange(size, device=images.device) + 0.5) / size
        inside.append((positions - place[:, None]).abs() < noise[:, :1].sqrt() / 2)
    return inside[0][:, None, :, None] & inside[1][:, None, None, :]


def blended(samples: Tensor, shares: Tensor) -> Tensor:
    """Each sample with a share of the one before it."""
    shares = shares.view(-1, *[1] * (samples.ndim - 1)) if shares.ndim == 1 else shares
    return torch.lerp(samples, samples.roll(1, 0), shares.to(samples.dtype))


def _mixed(images: Tensor, noise: Tensor, views: Views) -> Tensor:
    kind, share = noise[:, 0, None, None, None], noise[:, 1, None, None, None]
    shares = torch.where(kind < views.mixup, share, 0)
    if views.mosaic:
        return _mosaics(images, noise, views.mosaic)
    return blended(images, torch.where(kind >= 1 - views.cutmix, _patches(images, noise[:, 1:]).float(), shares))


def _mosaics(images: Tensor, noise: Tensor, share: float) -> Tensor:
    """The lower part of an image comes from the one before it, and then the right part from two before."""
    for axis, back in ((2, 1), (3, 2 if len(images) > 2 else 1)):
        positions = torch.arange(images.shape[axis], device=images.device) / images.shape[axis]
        beyond = (positions > 0.25 + 0.5 * noise[:, axis - 1, None]) & (noise[:, :1] < share)
        images = torch.where(beyond.unsqueeze(1).unsqueeze(5 - axis), images.roll(back, 0), images)
    return images


def _signal_views(signals: Tensor, noise: Tensor, views: Views) -> Tensor:
    """Of [sample, step, ...]."""
    steps = signals.shape[1]
    margin = steps // SHIFT
    places = (noise[:, :1] * (2 * margin + 1)).floor() - margin + torch.arange(steps, device=signals.device)
    shifted = _resampled(signals.reshape(len(signals), steps, -1), places, cubic=False)
    viewed = disturbed(shifted, noise[:, 1:6]).to(signals.dtype)
    if views.mixes:
        viewed = _mixed(viewed[:, None], noise[:, 12:], views)
    return viewed.reshape(signals.shape)


class Augmenter:
    """Makes views of a batch of images, signals or tokens, and leaves any other inputs as they are."""

    def __init__(self, teacher: Teacher, seed: int) -> None:
        self._image = image_input(teacher.samples.interface, teacher.seen.shapes)
        self._random = np.random.default_rng(seed)
        self._batch_axis = 0 if self._image else teacher.samples.interface.inputs[0].batch_axis or 0
        self._mirror = self._image is not None and self._mirroring_is_natural(teacher, *self._image)
        self._signal = None if self._image else self._signal_input(teacher)
        self._continuations: Continuations | None = None
        if self.active and not self._views_are_natural(teacher):
            self._image = self._signal = None
            self._mirror = False
        self._continuations = Continuations.of(teacher)

    @property
    def active(self) -> bool:
        return self._image is not None or self.has_signals or self.writes_text

    @property
    def writes_text(self) -> bool:
        return self._continuations is not None

    @property
    def has_signals(self) -> bool:
        return self._signal is not None

    @staticmethod
    def _signal_input(teacher: Teacher) -> tuple[str, int] | None:
        """The model's only input, if it is a signal, with its time axis."""
        spec, *others = teacher.samples.interface.inputs
        if others or spec.dtype.kind != "f" or spec.batch_axis != 0:
            return None
        arrays = [batch.feed[spec.name] for batch in teacher.batches(teacher.samples.fit[:SURVEYED_SIGNALS], 1)]
        common = tuple(map(slice, np.min([array.shape for array in arrays], 0)))
        axis = time_axis(to_tensor(np.concatenate([array[common] for array in arrays])))
        return None if axis is None else (spec.name, axis)

    @property
    def has_photos(self) -> bool:
        """Whether the inputs are images whose mirror images are as natural as they are."""
        return self._mirror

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

    @torch.no_grad()
    def _views_are_natural(self, teacher: Teacher) -> bool:
        """False where the model finds far less in the views, as one does whose objects always lie in set places."""
        network, random = teacher.network, np.random.default_rng(0)
        found = np.zeros((2, len(teacher.heads)))
        for batch in teacher.batches(teacher.samples.fit[:CHECKED_VIEWS], 1):
            inputs = network.start(batch.feed)
            noise = torch.from_numpy(random.random((1, NOISE_COLUMNS), np.float32)).to(teacher.device)
            for row, values in zip(found, (dict(inputs), self.viewed(inputs, noise, MILD)), strict=True):
                outputs = network.advance(values)
                row += [head.findings(outputs[head.value]) for head in teacher.heads]
            if not found.any():  # No head can tell.
                break
        return bool((found[1] >= LEAST_FOUND * found[0]).all())

    def __call__(self, values: Values, views: Views = MILD) -> Values:
        """Views from the augmenter's own random numbers."""
        if not self.active:
            return values
        (inputs,) = values.values()
        noise = self._random.random((inputs.shape[self._batch_axis], NOISE_COLUMNS), np.float32)
        return self.viewed(values, torch.from_numpy(noise).to(inputs.device), views)

    def viewed(self, values: Values, noise: Tensor, views: Views) -> Values:
        if not self.active:
            return values
        ((name, inputs),) = values.items()
        count = inputs.shape[self._batch_axis]
        noise = noise.repeat(math.ceil(count / len(noise)), 1)[:count]  # A fixed batch may be filled up.
        if self._continuations is not None:
            return {name: self._continuations(inputs, noise)}
        if self._signal is not None:
            axis = self._signal[1]
            return {name: _signal_views(inputs.movedim(axis, 1), noise, views).movedim(1, axis)}
        assert self._image is not None
        axes = self._image[1]
        images = inputs if axes == (2, 3) else inputs.movedim(3, 1)
        images = _moved(images, noise[:, :7], views, self._mirror)
        if views.colour:
            images = _recoloured(images, noise[:, 7:12], views.colour)
        if views.mixes:
            images = _mixed(images, noise[:, 12:], views)
        return {name: images if axes == (2, 3) else images.movedim(1, 3)}
