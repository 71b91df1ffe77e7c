import hashlib

import numpy as np
import pytest
from opening import everything, face, opened
from PIL import Image
from torchvision import transforms

from compressnas.errors import InputError
from compressnas.samples import images


def test_images_as_people_keep_them(tmp_path):
    picture = Image.new("RGB", (40, 40), (200, 200, 200))
    picture.paste((40, 40, 40), (0, 0, 40, 20))
    turned = Image.Exif()
    turned[0x0112] = 6
    for folder in ("train/chat/more", "train/été 猫", "train/.thumbnails"):
        (tmp_path / folder).mkdir(parents=True)
    cats, others = tmp_path / "train/chat", tmp_path / "train/été 猫"
    picture.save(cats / "A.JPG")
    picture.convert("L").save(cats / "grey.png")
    picture.convert("RGBA").save(cats / "more/alpha.PNG")
    picture.quantize().save(cats / "more/palette.gif")
    picture.convert("CMYK").save(others / "print.jpeg")
    picture.rotate(90).save(others / "phone.jpg", exif=turned)
    picture.resize((123, 77)).save(others / "größer.bmp")
    Image.fromarray(np.asarray(picture.convert("L")).astype(np.uint16) * 257).save(others / "deep.png")
    for stray in ("notes.txt", "Thumbs.db", "._A.JPG", "../.thumbnails/a.png"):
        (cats / stray).write_text("not a picture")
    batch = everything(opened(tmp_path, face(3, 8, 8), "raw"))
    assert batch.labels.tolist() == [0] * 4 + [1] * 4
    np.testing.assert_allclose(batch.feed["x"][:, :, 0], 40, atol=4)
    np.testing.assert_allclose(batch.feed["x"][:, :, -1], 200, atol=4)


@pytest.fixture
def photos(tmp_path, random):
    for index in range(8):
        (tmp_path / f"{index * 5}").mkdir()
        pixels = random.integers(256, size=(50 + 7 * index, 90 - 5 * index, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index * 5}" / "a.png")
    return tmp_path


def test_the_imagenet_preset_is_torchvisions_and_numbered_folders_are_class_indices(photos):
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(28), transforms.ToTensor(), normalise])
    batch = everything(opened(photos, face(3, 28, 28), "imagenet"))
    for array, label in zip(batch.feed["x"], batch.labels, strict=True):
        np.testing.assert_allclose(array, steps(Image.open(photos / str(label) / "a.png")), atol=1e-5)


def test_settings_reach_a_channels_last_input(photos):
    plain = everything(opened(photos, face(3, 10, 12), "raw")).feed["x"]
    settings = "size=10x12, scale=1, mean=1, 2, 3, std=2, order=BGR"
    turned = everything(opened(photos, face(None, None, 3), settings)).feed["x"]
    np.testing.assert_allclose(turned, (plain.transpose(0, 2, 3, 1)[..., ::-1] - [1, 2, 3]) / 2)


@pytest.mark.parametrize(
    ("preprocess", "cause"),
    [
        (None, "add --preprocess"),
        ("imagnet", "Cannot read 'imagnet'"),
        ("std=0", "Cannot read"),
        ("size=9", "does not fit"),
    ],
)
def test_preprocessing_is_never_guessed(photos, preprocess, cause):
    with pytest.raises(InputError, match=cause):
        opened(photos, face(3, 28, 28), preprocess)


def test_a_damaged_image_is_named_at_the_start(photos):
    (photos / "35/a.png").write_bytes((photos / "35/a.png").read_bytes()[:300])
    with pytest.raises(InputError, match="35"):
        opened(photos, face(3, 28, 28), "unit")


def saved(folder, pictures, suffix):
    for index, picture in enumerate(pictures):
        Image.fromarray(picture).save(folder / f"{index}{suffix}")
    return folder


SHADES = np.random.default_rng(0).integers(256, size=(12, 8, 8))


@pytest.mark.parametrize(
    ("stored", "suffix", "preprocess"),
    [
        (SHADES.astype(np.int32), ".tif", "unit"),
        (SHADES.astype(np.float32), ".tif", "unit"),
        (SHADES.astype(np.float32) / 255, ".tif", "scale=1"),
        (SHADES.astype(np.uint16), ".png", "unit"),
        (SHADES.astype(np.uint16) * 257, ".png", "unit"),
        (SHADES.astype(np.uint16) * 257, ".tif", "scale=65535"),
        (SHADES.astype(np.uint16) * 16, ".png", "scale=4080"),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_deep_images_are_read_as_their_values(tmp_path, stored, suffix, preprocess, channels):
    feed = everything(opened(saved(tmp_path, stored, suffix), face(channels, 8, 8), preprocess)).feed["x"]
    np.testing.assert_allclose(feed, np.repeat(SHADES[:, None] / 255, channels, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (SHADES.astype(np.float32) / 255, "reach 1, .* scale=1"),
        (SHADES.astype(np.uint16) * 16, "reach 4080"),
        ((SHADES > 99).astype(np.uint8), "reach 1,"),
        (np.zeros((12, 8, 8), np.uint8), "one flat colour"),
        (np.full((12, 8, 8, 3), 200, np.uint8), "one flat colour"),
    ],
)
def test_images_that_would_load_blank_or_out_of_range_are_refused(tmp_path, stored, cause):
    with pytest.raises(InputError, match=cause):
        opened(saved(tmp_path, stored, ".tif"), face(1, 8, 8), "unit")


@pytest.mark.parametrize(("ink", "colours"), [(255, 3), (0, 3), (0, 1)])
def test_a_picture_in_the_alpha_channel_needs_a_background(tmp_path, ink, colours):
    saved(tmp_path, np.stack([*[np.full_like(SHADES, ink)] * colours, SHADES], -1).astype(np.uint8), ".png")
    with pytest.raises(InputError, match="alpha channel.*background="):
        opened(tmp_path, face(1, 8, 8), "raw")
    feed = everything(opened(tmp_path, face(1, 8, 8), f"raw background={255 - ink}")).feed["x"]
    np.testing.assert_allclose(feed[:, 0], SHADES if ink else 255 - SHADES, atol=1)


def test_large_photos_are_decoded_once_and_at_a_fraction_of_their_size(tmp_path, monkeypatch):
    saved(tmp_path, np.kron(SHADES, np.ones((96, 128))).astype(np.uint8), ".jpg")
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda image, *more: sizes.append(image.size) or resize(image, *more))
    feed = everything(opened(tmp_path, face(1, 8, 8), "raw interpolation=nearest")).feed["x"]
    assert sizes == [(128, 96)] * len(SHADES)
    np.testing.assert_allclose(feed[:, 0], SHADES, atol=2)


def test_images_beyond_the_spool_are_read_again(photos, monkeypatch):
    spooled = everything(opened(photos, face(3, 8, 8), "unit")).feed["x"]
    monkeypatch.setattr(images, "MAX_SPOOLED_BYTES", 500)
    np.testing.assert_array_equal(everything(opened(photos, face(3, 8, 8), "unit")).feed["x"], spooled)


def test_the_key_is_that_by_which_earlier_journals_are_named(tmp_path):
    paths = sorted(saved(tmp_path, SHADES.astype(np.uint8), ".png").iterdir())
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    settings = "size=(None, None), crop=None, scale=255.0, mean=(0.0,), std=(1.0,), order='rgb'"
    key = hashlib.sha256(f"(Preprocess({settings}, interpolation='bilinear'), {files})".encode()).hexdigest()
    assert opened(tmp_path, face(1, 8, 8), "unit").key == key != opened(tmp_path, face(1, 8, 8), "fit=corner").key


@pytest.mark.parametrize(
    ("preprocess", "top", "pad"), [("fit=letterbox", 2, 114), ("fit=corner", 0, 114), ("fit=letterbox pad=0", 2, 0)]
)
def test_a_picture_is_padded_to_keep_its_shape(tmp_path, preprocess, top, pad):
    saved(tmp_path, SHADES[:, :3].astype(np.uint8), ".png")
    wanted = np.full((12, 3, 8, 8), pad)
    wanted[:, :, top : top + 3] = SHADES[:, None, :3]
    np.testing.assert_array_equal(everything(opened(tmp_path, face(3, 8, 8), f"raw {preprocess}")).feed["x"], wanted)


def ultralytics(**entries):
    return {"task": "detect", "imgsz": "[32, 64]", "stride": "32", "names": "{0: 'person'}"} | entries


@pytest.mark.parametrize(
    ("metadata", "preprocess"),
    [
        (ultralytics(), "unit fit=letterbox pad=114"),
        (ultralytics(task="pose"), "unit fit=letterbox"),
        (ultralytics(task="classify"), "unit crop=1"),
        (ultralytics(description="Ultralytics rtdetr-l model"), "unit"),
        (ultralytics(preprocess="symmetric"), "symmetric"),
    ],
)
def test_an_ultralytics_export_says_how_to_prepare_its_images(photos, metadata, preprocess):
    stated = everything(opened(photos, face(3, None, None), metadata=metadata)).feed["x"]
    np.testing.assert_array_equal(stated, everything(opened(photos, face(3, 32, 64), preprocess)).feed["x"])


@pytest.mark.parametrize(
    ("folders", "names", "labels", "assumed", "note"),
    [
        ("cat dog", "", [0, 1], ["cat", "dog"], ""),
        ("train/dog val/cat", "", [1, 0], ["cat", "dog"], ""),
        ("Cat sea_lion", "{0: 'sea lion', 1: 'dog', 2: 'cat'}", [2, 0], None, ""),
        ("2 10", "{0: '1', 1: '10', 2: '2'}", [2, 1], None, ""),
        ("cat cow", "['dog', 'cat']", None, None, "no class 'cow'"),
        ("cat .", "", None, None, "is in none of them"),
        ("images masks", "", None, None, "masks/8.png, are not read"),
    ],
)
def test_subfolders_are_labels_or_are_noted(tmp_path, folders, names, labels, assumed, note):
    for index, picture in enumerate([*SHADES[:8], *SHADES[:8].swapaxes(1, 2)]):
        (folder := tmp_path / folders.split()[index // 8]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture.astype(np.uint8)).save(folder / f"{index}.png")
    samples = opened(tmp_path, face(1, 8, 8), "raw", metadata={"names": names})
    assert samples.class_names == assumed and samples.has_labels == bool(labels)
    assert note in " ".join(samples.notes) and len(samples.notes) == bool(note)
    if labels:
        batch = everything(samples)
        found = [batch.labels[(batch.feed["x"][:, 0] == one).all((1, 2))].item() for one in (SHADES[0], SHADES[0].T)]
        assert found == labels
