"""Views of images, and the optimiser's stacks."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from graphs import Builder
from torch.nn import functional as F

from compressnas.core.model import load_model
from compressnas.graph.interface import Input, Interface
from compressnas.training.augment import MILD, NOISE_COLUMNS, Augmenter, Views, _resampled
from compressnas.training.optimiser import Soap
from compressnas.training.sequences import time_axis
from compressnas.training.teacher import Teacher


@pytest.fixture
def view(monkeypatch, random):
    """Gives the views of a batch, for a teacher that minds mirror images."""
    monkeypatch.setattr(Augmenter, "_mirroring_is_natural", lambda *_: False)
    monkeypatch.setattr(Augmenter, "_views_are_natural", lambda *_: True)

    def viewed(images, views):
        interface = Interface((Input("x", np.dtype("float32"), (None, *images.shape[1:]), 0),), (), {})
        seen = SimpleNamespace(shapes={"x": images.shape})
        augmenter = Augmenter(SimpleNamespace(samples=SimpleNamespace(interface=interface), seen=seen), 0)
        noise = torch.from_numpy(random.random((len(images), NOISE_COLUMNS), np.float32))
        return augmenter.viewed({"x": images}, noise, views)["x"]

    return viewed


@pytest.mark.parametrize("channels_last", [False, True])
def test_small_images_are_shifted_by_whole_pixels(view, channels_last):
    images = torch.arange(40 * 3 * 16 * 24.0).view(40, 3, 16, 24)
    views = view(images.movedim(1, 3), MILD).movedim(3, 1) if channels_last else view(images, MILD)
    windows = F.pad(images, [2] * 4, mode="reflect").unfold(2, 16, 1).unfold(3, 24, 1)  # [image, 3, 5, 5, 16, 24]
    matches = (windows == views[:, :, None, None]).all((1, 4, 5))
    assert (matches.sum((1, 2)) == 1).all() and matches.any((0, 1)).all() and matches.any((0, 2)).all()


def test_zooms_go_both_ways_within_their_range(view):
    ramps = torch.arange(32.0).expand(100, 1, 32, 32)
    views = view(ramps, Views(zoom=(0.5, 1.25), zoomed=1, zooms_from_side=0))
    slopes = (views[:, 0, 0, 21] - views[:, 0, 0, 11]) / 10
    assert 0.43 < slopes.min() < 0.6 and 1.15 < slopes.max() < 1.27


def test_a_zoom_is_bicubic(random):
    images = torch.from_numpy(random.standard_normal((2, 16, 5, 3), np.float32))
    places = torch.from_numpy(random.uniform(-3, 18, (2, 16)).astype(np.float32))
    grid = torch.stack(torch.broadcast_tensors(torch.linspace(-1, 1, 5), places[..., None] / 7.5 - 1), -1)
    expected = F.grid_sample(images.movedim(3, 1), grid, "bicubic", "reflection", align_corners=True)
    torch.testing.assert_close(_resampled(images, places, True).movedim(3, 1), expected, atol=1e-4, rtol=0)


def test_mixup_blends_neighbours_and_cutmix_pastes_them(view):
    flat = torch.arange(1, 41.0).view(-1, 1, 1, 1).expand(-1, 1, 16, 16)
    blends = (flat - view(flat, Views(mixup=1)))[1:].flatten(1)
    assert (blends.std(1) < 1e-5).all() and 0 <= blends.min() < 0.2 and 0.8 < blends.max() <= 1
    pasted = (flat - view(flat, Views(cutmix=1)))[1:]
    assert pasted.unique().tolist() == [0, 1] and 0.15 < pasted.mean() < 0.5


def test_weights_of_one_shape_move_together_as_they_would_alone():
    def descended(groups):
        torch.manual_seed(0)
        weights = [(size * torch.randn(4, 3, 3, 3, dtype=torch.float64)).requires_grad_() for size in (1, 10)]
        optimisers = [Soap([weights[index] for index in group], stacked=True) for group in groups]
        for _ in range(10):
            for weight in weights:
                weight.grad = weight.detach().sin() + torch.randn_like(weight)
            for optimiser in optimisers:
                optimiser.begin(0.01)
                optimiser.update()
        return weights

    torch.testing.assert_close(descended([[0, 1]]), descended([[0], [1]]))


@pytest.mark.parametrize(("stride", "natural"), [(1, True), (8, False)])
def test_views_are_used_only_where_the_model_still_finds_things_in_them(stride, natural, random):
    b = Builder()
    glyph = random.choice([-1, 1], (1, 1, 8, 8)).astype(np.float32)
    match = b.Conv(b.input("x", ["batch", 1, 32, 32]), glyph / 4, np.float32([-10]), strides=[stride] * 2)
    places = np.zeros((24, 1, 4, 1, 4, 1), np.float32)
    places[np.arange(24), 0, random.integers(1, 3, 24), 0, random.integers(1, 3, 24)] = 1
    images = (places * glyph[:, :, None, :, None]).reshape(24, 1, 32, 32) + random.normal(0, 0.3, (24, 1, 32, 32))
    teacher = Teacher(load_model(b.model(y=b.Sigmoid(match)), images), torch.device("cpu"))
    assert Augmenter(teacher, 0).active == natural


def test_a_mosaic_has_corners_of_four_images(view):
    flat = torch.arange(40.0).view(-1, 1, 1, 1).expand(-1, 1, 16, 16)
    corners = (flat - view(flat, Views(mosaic=1)))[3:, 0, ::15, ::15]
    assert (corners == torch.tensor([[0, 2], [1, 3]])).all()


@pytest.mark.parametrize(("order", "axis"), [((0, 1, 2), 1), ((0, 2, 1), 2)])
def test_time_is_the_smooth_axis_on_which_all_places_are_alike(order, axis, random):
    noise = random.normal(size=(32, 60, 40))
    bands = sum(np.roll(noise, (step, band), (1, 2)) for step in range(4) for band in range(4)) + np.arange(40) / 4
    assert time_axis(torch.tensor(bands).permute(order)) == axis
    assert time_axis(torch.tensor(noise).permute(order)) is None


def test_a_signal_is_shifted_masked_and_made_noisy(random):
    b = Builder()
    x = b.conv(b.input("x", ["batch", 4, 64]), 4, 8, dims=1)
    signals = np.sin(np.arange(64) / 5 + random.uniform(0, 6.3, (200, 4, 1))).astype(np.float32)
    augmenter = Augmenter(Teacher(load_model(b.model(y=b.head(x, 8)), signals), torch.device("cpu")), 0)
    views = augmenter({"x": torch.tensor(signals)})["x"]
    windows = F.pad(torch.tensor(signals), [8, 8], mode="reflect").unfold(2, 64, 1)  # [signal, 4, shift, 64]
    errors, shifts = (windows - views[:, :, None]).square().mean((1, 3)).min(1)
    flat = (views.diff(dim=2) == 0).sum((1, 2)) > 4
    assert len(shifts.unique()) == 17 and 0.2 < (errors == 0).float().mean() < 0.5
    assert flat.any() and ((errors > 0) & ~flat).any() and errors.max() < 0.3
