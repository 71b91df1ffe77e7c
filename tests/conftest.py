import numpy as np
import pytest

from compressnas.example import write_example


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPRESSNAS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """A folder with a CNN trained on scikit-learn's digits, and labelled samples that it was not trained on."""
    folder = tmp_path_factory.mktemp("digits")
    write_example(folder)
    return folder


@pytest.fixture
def random():
    return np.random.default_rng(0)
