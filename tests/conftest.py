import shutil
import sys

import numpy as np
import pytest
import rigs

from compressnas import cli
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


@pytest.fixture(scope="session")
def _sshd(tmp_path_factory):
    with rigs.sshd(tmp_path_factory.mktemp("sshd")) as rig:
        yield rig


@pytest.fixture
def board(_sshd):
    """A device behind a real sshd on loopback."""
    _sshd.reset()
    return _sshd


@pytest.fixture
def command(digits, tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that has model.onnx and samples.npz. Gives the status, output and errors."""
    shutil.copytree(digits, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["compressnas", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
