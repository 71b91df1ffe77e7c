import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

from compressnas.errors import InputError
from compressnas.graph.interface import Input, Interface
from compressnas.samples.dataset import Samples, open_source
from compressnas.samples.images import parse_preprocess
from compressnas.samples.sources import stored_arrays


def face(*dims, dtype=np.float32):
    return Interface((Input("x", np.dtype(dtype), (None, *dims), 0),), ("y",), {})


def opened(data, interface, preprocess=None):
    return Samples(open_source(data, interface, preprocess and parse_preprocess(preprocess)), interface)


def everything(samples):
    return next(samples.batches(range(len(samples.fit) + len(samples.choose) + len(samples.verify)), 999))


X, Y = np.arange(120, dtype=np.float32).reshape(20, 2, 3), np.arange(20) % 4


def saved(save, name):
    def write(folder):
        save(folder / name)
        return folder / name

    return write


def one_file_each(folder):
    for index in range(20):
        np.savez(folder / f"{index:02}.npz", x=X[index], labels=Y[index])
    return folder


FORMS = {
    "npz": saved(lambda path: np.savez(path, x=X, labels=Y, ids=Y), "a.npz"),
    "compressed": saved(lambda path: np.savez_compressed(path, x=X, labels=Y), "a.npz"),
    "unnamed": saved(lambda path: np.savez(path, X), "a.npz"),
    "npy in Fortran order": saved(lambda path: np.save(path, np.asfortranarray(X)), "a.npy"),
    "big-endian float64": saved(lambda path: np.save(path, X.astype(">f8")), "a.npy"),
    "batches of one": lambda _: {"x": X[:, None]},
    "folder": one_file_each,
    "array": lambda _: X,
    "tensor": lambda _: torch.from_numpy(X),
    "pair": lambda _: (X, Y),
    "list": lambda _: list(X),
    "dataset": lambda _: TensorDataset(torch.from_numpy(X), torch.from_numpy(Y)),
    "loader": lambda _: DataLoader(TensorDataset(torch.from_numpy(X), torch.from_numpy(Y)), batch_size=6),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_feed(form, tmp_path):
    batch = everything(opened(FORMS[form](tmp_path), face(2, 3)))
    assert batch.feed["x"].dtype == np.float32
    np.testing.assert_array_equal(batch.feed["x"], X)
    labelled = form in ("npz", "compressed", "folder", "pair", "dataset", "loader")
    np.testing.assert_array_equal(batch.labels, Y if labelled else None)


@pytest.mark.parametrize("count", [8, 32, 1000])
def test_the_three_splits_share_no_sample(count):
    samples = opened(np.random.default_rng(0).normal(size=(count, 2, 3)), face(2, 3))
    assert sorted([*samples.fit, *samples.choose, *samples.verify]) == list(range(count))
    assert len(samples.fit) > len(samples.choose) == len(samples.verify) >= 2


def test_samples_of_different_lengths_are_batched_by_length():
    samples = opened([np.zeros((4 + index % 3, 3)) for index in range(12)], face(None, 3))
    assert sorted(batch.feed["x"].shape for batch in samples.batches(range(12), 8)) == [(4, 4, 3), (4, 5, 3), (4, 6, 3)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"image": X}, "have 'image' but not the input 'x'"),
        (X.transpose(0, 2, 1), r"shape \[3, 2\]"),
        (X.astype(np.uint8), "uint8"),
        (np.where(X == 115, np.nan, X), "Sample 19 .* NaN"),
        (X.astype(np.float64) * 1e300, "infinite"),
        (X[:3], "too few"),
        ({"x": X, "labels": Y[:7]}, "differ in their number"),
        ({"x": X, "labels": np.array(["cat"] * 20)}, "give numbers"),
        ("nowhere.npz", "no samples at"),
    ],
)
def test_bad_samples_are_named(data, cause):
    with pytest.raises(InputError, match=cause):
        opened(data, face(2, 3))


def test_a_file_cut_short_during_a_run_gives_no_made_up_samples(tmp_path):
    np.save(path := tmp_path / "samples.npy", np.ones((8, 100_000), np.float32))
    (array,) = stored_arrays(path).values()
    path.write_bytes(b"")
    with pytest.raises(InputError, match="cut short"):
        array[7]


def test_pickled_and_truncated_files_are_refused(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([X[0], X[1, :1]], object))
    with pytest.raises(InputError, match="never loaded"):
        opened(tmp_path / "pickled.npz", face(2, 3))
    for name, save in (("a.npy", np.save), ("a.npz", np.savez)):
        save(tmp_path / name, X)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
        with pytest.raises(InputError, match="save it again"):
            opened(tmp_path / name, face(2, 3))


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
