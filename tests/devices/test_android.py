import hashlib
import os
import struct
import subprocess
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import rigs
from graphs import PATTERNS

import compressnas
from compressnas import InputError, TargetError
from compressnas.core.measuring import run_here
from compressnas.devices import native
from compressnas.devices.board import Board, State
from compressnas.devices.opening import open_device
from compressnas.devices.targets import Target
from compressnas.latency import profiling
from compressnas.latency.table import read_table

LIBRARY = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"), None)


@pytest.fixture(scope="module")
def _adbd(tmp_path_factory):
    with rigs.adbd(tmp_path_factory.mktemp("adbd")) as rig:
        yield rig


@pytest.fixture
def phone(_adbd, monkeypatch):
    monkeypatch.setenv("PATH", f"{_adbd.client}:{os.environ['PATH']}")
    _adbd.reset()
    rigs.script(_adbd.bin / "getprop", "echo Pixel of the tests")
    readings = "Thermal Status: 0\\n\\tTemperature{mValue=37.5, mType=3, mName=SKIN, mStatus=0}"
    rigs.script(_adbd.bin / "dumpsys", f"printf '{readings}\\n'")
    return _adbd


def test_the_runner_gives_outputs_times_and_a_table(phone, digits, tmp_path):
    address = f"adb://{phone.serial}"
    with open_device(address, ort_library=LIBRARY) as device:
        folder = device.board.transport.folder
        assert device.identity.device.startswith("Pixel of the tests")
        assert device.board.state.record()["celsius"] == {"SKIN": 37.5}
        for name in ("crnn", "tied_language_model", "resnet"):
            proto, builder = PATTERNS[name]()
            model, feed = proto.SerializeToString(), builder.feed()
            np.testing.assert_allclose(device.load(model, feed)(feed)[0], run_here(model)(feed)[0], atol=1e-5)
        with pytest.raises(TargetError, match="could not load"):
            device.load(b"nonsense", feed)(feed)
        rounds = device.time([(model, feed)] * 2, 0.05).wall_ms
        assert rounds.shape[1] == 2 and (rounds > 0).all()
    table = compressnas.profile(
        digits / "model.onnx", target=address, ort_library=LIBRARY, levers="depth", out=tmp_path / "table.json"
    )
    assert sum(entry.ms > 0 for entry in read_table(table).entries) >= 5
    assert not Path(folder).exists()


def test_the_library_may_come_in_an_archive(phone, tmp_path):
    with zipfile.ZipFile(tmp_path / "runtime.aar", "w") as archive:
        archive.write(LIBRARY, f"jni/{native._ABIS[os.uname().machine]}/libonnxruntime.so")
    assert compressnas.targets("adb://", ort_library=tmp_path / "runtime.aar")[0]["needs"] is None
    with pytest.raises(InputError, match="is not a library"):
        compressnas.targets("adb://", ort_library=__file__)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("adb://nosuch", "not found.*adb devices"),
        ("adb://?provider=XnnpackExecutionProvider", "XNNPACK"),
        ("adb://?provider=NnapiExecutionProvider", "without NNAPI; use the CPU"),
    ],
)
def test_a_missing_phone_or_provider_is_named(phone, digits, address, cause):
    with pytest.raises(TargetError, match=cause):
        compressnas.measure(digits / "model.onnx", target=address, ort_library=LIBRARY)


def test_nnapi_is_added_by_its_function(phone, tmp_path):
    """The library is ONNX Runtime with that function added, which leaves a mark."""
    source = "int creat(const char *, int); void *OrtSessionOptionsAppendExecutionProvider_Nnapi(void *options) "
    (tmp_path / "nnapi.c").write_text(f'{source}{{ if (options) creat("{tmp_path}/called", 0600); return 0; }}')
    (tmp_path / "libonnxruntime.so.1").symlink_to(LIBRARY)
    linked = ["-Wl,--no-as-needed", LIBRARY, f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(["cc", "-shared", "-fPIC", "nnapi.c", *linked, "-o", "nnapi.so"], cwd=tmp_path, check=True)
    model, feed = profiling.reference()
    with open_device("adb://?provider=NnapiExecutionProvider", ort_library=tmp_path / "nnapi.so") as device:
        np.testing.assert_allclose(device.load(model, feed)(feed)[0], run_here(model)(feed)[0], atol=1e-4)
    assert (tmp_path / "called").exists()


def test_an_unauthorised_phone_says_what_to_do(tmp_path, monkeypatch):
    rigs.script(tmp_path / "adb", "echo 'adb: device unauthorized.' >&2; exit 1")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(TargetError, match="USB debugging prompt"):
        compressnas.targets("android-big")


def test_a_download_is_checked_against_its_checksum(tmp_path, monkeypatch):
    (tmp_path / "archive").write_bytes(b"content")
    monkeypatch.setattr(native, "ARCHIVE", (tmp_path / "archive").as_uri())
    with pytest.raises(TargetError, match="checksum"):
        native.official_archive()
    monkeypatch.setattr(native, "ARCHIVE_SHA256", hashlib.sha256(b"content").hexdigest())
    assert native.official_archive() == b"content"


def test_the_runner_links_for_android():
    content = native.build_runner("aarch64", bionic=True)
    assert struct.unpack_from("<HH", content, 16) == (3, 183)  # Position-independent, for aarch64.
    assert all(name in content for name in (b"/system/bin/linker64", b"libc.so", b"libdl.so", b"__libc_init"))


@pytest.mark.parametrize(("cores", "threads", "mask"), [("big", 1, "80"), ("big", 3, "f0"), ("little", 2, "f")])
def test_cores_are_chosen_by_their_top_speed(cores, threads, mask):
    text = b"cluster=1800000 0 1 2 3\ncluster=2400000 4 5 6\ncluster=2900000 7\n"
    board = Board(SimpleNamespace(target=Target(transport="adb", cores=cores, threads=threads), run=lambda _: text))
    assert board.pinning == f"taskset {mask} " and board.name.endswith(f"{cores} cores")
    assert State.parse("thermal_status=2").throttling
