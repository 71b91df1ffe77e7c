"""Fixtures that every test may use, and how the tests are spread over the cores."""

import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import rigs
from filelock import FileLock

import compressnas
from compressnas import cli
from compressnas.files import content_key

WORKERS = 2
THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS")
CAN_PIN = hasattr(os, "sched_setaffinity")


def usable_cores():
    return sorted(os.sched_getaffinity(0)) if CAN_PIN else list(range(os.cpu_count()))


def pytest_xdist_auto_num_workers(config):
    """Workers pay only with a core each and more than one file to run."""
    files = {argument.partition("::")[0] for argument in config.args}
    one_file = len(files) == 1 and files.pop().endswith(".py")
    return 0 if one_file or len(usable_cores()) < WORKERS else WORKERS


def pytest_configure(config):
    """Tests time real models, so each worker keeps to one thread and to a core that no other uses."""
    os.environ.update(dict.fromkeys(THREAD_LIMITS, "1"))
    if CAN_PIN and hasattr(config, "workerinput"):
        cores = usable_cores()
        number = int(config.workerinput["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, {cores[number % len(cores)]})


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPRESSNAS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def digits(pytestconfig, tmp_path_factory):
    """A folder with a CNN trained on scikit-learn's digits, and labelled samples that it was not trained on."""
    package = Path(compressnas.__file__).parent
    sources = [(package / name).read_bytes() for name in ("example.py", "core/torch_export.py")]
    cache = pytestconfig.cache.mkdir("digits")
    kept = cache / content_key(*sources, version("torch"), version("scikit-learn"))
    with FileLock(cache / "lock"):
        if not kept.exists():
            from compressnas.example import write_example

            write_example(cache / "draft", quick=True)
            (cache / "draft").rename(kept)
    # Tests get a copy, so that none can spoil a later run.
    return shutil.copytree(kept, tmp_path_factory.mktemp("digits"), dirs_exist_ok=True)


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
    """Runs a command line, or its words, beside model.onnx and samples.npz. Gives the status, output and errors."""
    shutil.copytree(digits, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["compressnas", *(line.split() if isinstance(line, str) else line)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
