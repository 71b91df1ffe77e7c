import numpy as np
import pytest

from compressnas.samples.splits import renumbered, split


def groups_in(parts):
    return [set(parts.groups[indices]) for indices in parts[:3]]


@pytest.mark.parametrize(("count", "held"), [(8, 2), (32, 6), (400, 40), (20_000, 1000)])
def test_ungrouped_samples_are_split_by_the_seeds_permutation(count, held):
    parts = split(np.arange(count), 3, stream=False)
    np.testing.assert_array_equal(np.concatenate(parts[:3]), np.random.default_rng(3).permutation(count))
    assert len(parts.choose) == len(parts.verify) == held


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("verifying", [0, 20, 999])
def test_no_group_is_in_two_splits(stream, verifying, random):
    parts = split(renumbered(random.integers(50, size=400)), 0, stream, verifying)
    fit, choose, verify = groups_in(parts)
    assert not (fit & choose or fit & verify or choose & verify)
    everything = np.concatenate(parts[:3]).tolist()
    assert (everything if stream else sorted(everything)) == list(range(400))


def test_a_prefix_covers_as_many_groups_as_it_can():
    parts = split(np.arange(500) // 10, 0, stream=False)
    for indices in parts[:3]:
        assert len(set(parts.groups[indices[: len(indices) // 10]])) == len(indices) // 10


@pytest.mark.parametrize(
    ("count", "wanted", "sizes"),
    [(400, 5, [320, 40, 40]), (400, 100, [260, 40, 100]), (400, 999, [80, 40, 280]), (16, 99, [4, 2, 10])],
)
def test_more_can_verify_up_to_a_limit(count, wanted, sizes):
    usual, larger = (split(np.arange(count), 0, False, verifying) for verifying in (0, wanted))
    assert [len(indices) for indices in larger[:3]] == sizes
    assert set(usual.verify) <= set(larger.verify) and set(larger.choose) <= set(usual.choose)


def test_too_few_groups_are_split_as_samples_and_stay_known():
    parts = split(np.arange(400) // 100, 0, stream=False, verifying=200)
    assert len(parts.verify) == 40 and groups_in(parts)[2] == {0, 1, 2, 3}


@pytest.mark.parametrize("seed", range(8))
def test_a_group_that_dwarfs_the_rest_is_fitted_on(seed):
    assert 0 in groups_in(split(np.maximum(np.arange(-300, 20), 0), seed, stream=False))[0]
