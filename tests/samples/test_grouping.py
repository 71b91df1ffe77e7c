import numpy as np
import pytest
from opening import face, opened
from PIL import Image, ImageOps
from sklearn.datasets import load_breast_cancer, load_digits, load_sample_images

from compressnas.graph.interface import Input, Interface

DIGITS = load_digits().data.reshape(-1, 1, 8, 8) / 17
SCENES = np.arange(200) // 50
FRAMES = DIGITS[[0, 3, 4, 7]][SCENES]


def groups_of(samples):
    dtype = np.float32 if samples.dtype.kind == "f" else samples.dtype
    return opened(samples, face(*samples.shape[1:], dtype=dtype)).groups


def noisy(samples, random, noise=0.01):
    return samples + noise * random.normal(size=samples.shape)


def photo_patches():
    """Patches of two real photographs that do not overlap, the most detailed first."""
    tiles = np.stack(load_sample_images().images)[:, :384].reshape(2, 3, 128, 5, 128, 3)
    patches = tiles.transpose(0, 1, 3, 5, 2, 4).reshape(-1, 3, 128, 128) / 255
    return patches[np.argsort(-patches.std((2, 3)).mean(1))]


def jittered_photos(random):
    corners = random.integers(6, size=(200, 2))
    patches = photo_patches()[SCENES]
    return np.stack([one[:, y : y + 80, x : x + 80] for one, (y, x) in zip(patches, corners, strict=True)])


def moving_object(random):
    frames = photo_patches()[:4, :, ::4, ::4][SCENES]
    for frame, (y, x) in zip(frames, random.integers(26, size=(200, 2)), strict=True):
        frame[:, y : y + 6, x : x + 6] = random.random((3, 1, 1))
    return noisy(frames, random, 0.002)


def windows(signals, length, hop):
    return np.stack([signal[start * hop :][:length] for signal in signals for start in range(50)])


def normalised(rows):
    return (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)


FOUR_SCENES = {
    "copies": lambda _: FRAMES,
    "noise": lambda random: noisy(FRAMES, random),
    "more noise": lambda random: noisy(FRAMES, random, 0.04),
    "noisy rows": lambda random: noisy(FRAMES, random, 0.03).reshape(200, 64),
    "bytes": lambda random: (200 * noisy(FRAMES, random) + 20).astype(np.uint8),
    "drift": lambda random: FRAMES + 0.02 * random.normal(size=(4, 50, 64)).cumsum(1).reshape(FRAMES.shape),
    "brightness": lambda random: noisy(FRAMES * random.uniform(0.7, 1.3, (200, 1, 1, 1)), random),
    "shifts": lambda random: noisy(np.stack([np.roll(f, random.integers(-1, 2, 2), (1, 2)) for f in FRAMES]), random),
    "jittered photos": jittered_photos,
    "moving object": moving_object,
    "windows": lambda random: windows(random.normal(size=(4, 3000)), 100, 50),
    "normalised windows": lambda random: normalised(windows(random.normal(size=(4, 3000)), 100, 50)),
    "windows of six channels": lambda random: windows(random.normal(size=(4, 600, 6)), 40, 10).swapaxes(1, 2),
    "windows of tokens": lambda random: np.pad(windows(random.integers(50, size=(4, 900)), 30, 15), [(0, 0), (1, 1)]),
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", FOUR_SCENES)
def test_samples_of_four_scenes_are_four_groups(kind, shuffled, random):
    order = random.permutation(200) if shuffled else np.arange(200)
    groups = groups_of(FOUR_SCENES[kind](random)[order])
    assert len(set(groups)) == len(set(zip(groups, SCENES[order], strict=True))) == 4


def test_a_scene_that_changes_fast_is_known_by_its_order(random):
    frames = FRAMES + 0.04 * random.normal(size=(4, 50, 64)).cumsum(1).reshape(FRAMES.shape)
    assert len(set(groups_of(frames))) <= 4


@pytest.mark.parametrize("shape", [(1, 8, 8), (64,)])
@pytest.mark.parametrize("noise", [0, 0.02])
def test_samples_that_are_all_alike_are_one_group(shape, noise, random):
    assert not groups_of(noisy(FRAMES[:50], random, noise).reshape(50, *shape)).any()


def test_blank_pictures_with_grain_are_one_group(random):
    assert not groups_of(noisy(np.full((50, 3, 16, 16), 0.5), random)).any()


def glyphs(random, classes):
    patterns = random.integers(2, size=(classes, 1, 8, 8))[random.integers(classes, size=600)]
    return noisy(patterns * random.uniform(0.5, 1.5, (600, 1, 1, 1)), random, 0.1)


def letterboxed(_):
    photos = (Image.fromarray(np.uint8(255 * patch.transpose(1, 2, 0))) for patch in photo_patches()[:20])
    return np.stack([ImageOps.pad(photo, (64, 256), color=(114, 114, 114)) for photo in photos]) / 255


def stripes(random):
    angles = random.integers(4, size=(64, 1, 1, 1)) * np.pi / 4 + random.normal(0, 0.08, (64, 1, 1, 1))
    across = np.arange(64) * np.cos(angles) + np.arange(64)[:, None] * np.sin(angles)
    return noisy(np.sin(0.8 * across + random.uniform(0, 7, (64, 1, 1, 1))), random, 0.1)


INDEPENDENT = {
    "digits": lambda _: DIGITS[:800],
    "digits by class": lambda _: DIGITS[np.argsort(load_digits().target[:800], kind="stable")],
    "digits as rows": lambda _: DIGITS[:800].reshape(-1, 64),
    "glyphs of 2 classes": lambda random: glyphs(random, 2),
    "letterboxed photos": letterboxed,
    "padded tokens": lambda random: (
        random.integers(1, 999, (300, 64)) * (np.arange(64) < random.integers(4, 12, (300, 1)))
    ),
    "frames with a little context": lambda random: windows(random.normal(size=(1, 30_000)), 576, 512),
    "few tokens": lambda random: random.integers(4, size=(600, 16)),
    "a table in many units": lambda _: load_breast_cancer().data,
    "features with one large offset": lambda random: random.normal(size=(300, 49, 10)) - 90 * np.eye(10)[0],
    "a table with one wide column": lambda random: random.normal(size=(600, 5)) * [100, 1, 1, 1, 1],
    "noise": lambda random: random.normal(size=(300, 3, 8, 8)),
    "noise in two dimensions": lambda random: random.normal(size=(600, 2)),
}


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_samples_stay_apart(kind, random):
    samples = INDEPENDENT[kind](random)
    assert len(set(groups_of(samples))) > 0.995 * len(samples)


def test_stripes_at_other_angles_are_no_shifted_copies(random):
    assert len(set(groups_of(stripes(random)))) > 0.85 * 64


def test_rows_that_one_cause_decides_are_not_chained_together(random):
    rows = random.uniform(size=(600, 1)) * random.normal(size=64) + random.normal(size=64)
    assert len(set(groups_of(rows))) > 0.9 * 600


def test_members_of_a_class_are_no_copies(random):
    assert len(set(groups_of(glyphs(random, 60)))) == 600


def test_copies_are_found_among_more_samples_than_are_compared_at_once(random):
    originals = random.normal(size=(1500, 32))
    order = random.permutation(3000)
    groups = groups_of(noisy(np.tile(originals, (2, 1)), random)[order])[np.argsort(order)]
    assert len(set(groups[:1500])) == 1500 and np.mean(groups[:1500] == groups[1500:]) > 0.99


def test_a_large_input_that_never_changes_joins_nothing(random):
    inputs = (Input("grid", np.dtype(np.float32), (None, 99), 0), Input("x", np.dtype(np.float32), (None, 9), 0))
    data = {"grid": np.tile(np.arange(99.0), (40, 1)), "x": random.normal(size=(40, 9))}
    assert len(set(opened(data, Interface(inputs, (), {})).groups)) == 40
