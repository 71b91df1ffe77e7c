import numpy as np
import pytest
import torch
from opening import everything, face, opened
from torch.utils.data import DataLoader, TensorDataset

from compressnas.errors import InputError
from compressnas.samples.array_files import stored_arrays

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


@pytest.mark.parametrize("form", [lambda x: x, lambda x: TensorDataset(x), lambda x: DataLoader(x, 6)])
def test_bfloat16_tensors_are_read_as_their_values(form):
    np.testing.assert_array_equal(everything(opened(form(torch.from_numpy(X).bfloat16()), face(2, 3))).feed["x"], X)


def test_files_are_in_natural_order(tmp_path):
    for index in range(20):
        np.savez(tmp_path / f"frame_{index}.npz", x=X[index], labels=Y[index])
    np.testing.assert_array_equal(everything(opened(tmp_path, face(2, 3))).feed["x"], X)


def test_keys_are_those_by_which_earlier_journals_are_named(tmp_path):
    for index in range(20):
        np.savez(tmp_path / f"frame_{index}.npz", x=X[index], labels=np.eye(4)[Y[index]])
    (tmp_path / "prose.txt").write_text("To be, or not to be. " * 40)
    keys = [opened(data, face(2, 3)).key for data in (X, (X, Y), tmp_path)]
    keys.append(opened(tmp_path / "prose.txt", face(None, dtype=np.int64)).key)
    assert [key[:12] for key in keys] == ["3b7d525bca5b", "a7a3a5c430ce", "5bea313bffdf", "11b515b3cc2d"]


def test_holding_out_more_takes_from_the_fit_and_never_gives_back(random):
    samples = opened(random.normal(size=(200, 2, 3)), face(2, 3))
    choose = samples.choose
    samples.hold_out(100)
    samples.hold_out(50)
    assert (len(samples.fit), len(samples.verify)) == (68, 100)
    np.testing.assert_array_equal(samples.choose, choose)
