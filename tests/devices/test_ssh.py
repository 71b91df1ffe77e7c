import contextlib
import json
import os
import signal
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import rigs
from graphs import PATTERNS

import compressnas
from compressnas import InputError, TargetError
from compressnas.core.measuring import run_here
from compressnas.devices import board as boards
from compressnas.devices.native import build_runner
from compressnas.devices.opening import open_device
from compressnas.devices.targets import read_target, shipped_targets
from compressnas.latency import profiling
from compressnas.latency.table import read_table


def test_a_whole_compress_over_ssh(board, digits, tmp_path):
    rigs.script(board.bin / "nvpmodel", "printf 'NV Power Mode: MODE_15W\\n2\\n'")
    options = {"speedup": 1.5, "target": board.address(), "time_limit": "14s"}
    result = compressnas.compress(digits / "model.onnx", digits / "samples.npz", tmp_path / "out", **options)
    assert result.status == "met" and result.fidelity > 0.9
    assert result.report["target"]["power_mode"] == result.report["device_state"]["power_mode"] == "MODE_15W"
    assert board.left_nothing()


@pytest.mark.parametrize("name", ["crnn", "tied_language_model"])
def test_outputs_come_back_exactly(board, name):
    proto, builder = PATTERNS[name]()
    model, feed = proto.SerializeToString(), builder.feed()
    with open_device(board.address()) as device:
        (folder,) = board.tmp.iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700
        np.testing.assert_allclose(device.load(model, feed)(feed)[0], run_here(model)(feed)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": "stranger"}, "Permission denied.*ssh-copy-id"),
        ({"known": "nothing"}, "Host key verification failed"),
        ({"provider": "CUDAExecutionProvider"}, "has no CUDAExecutionProvider"),
        ({"python": "python9"}, "install Python 3"),
        ({"python": "/usr/bin/python3;touch${IFS}oops"}, "not found"),
        ({"runtime": "tensorrt"}, "libnvinfer-bin"),
    ],
)
def test_what_is_missing_is_named(board, options, cause):
    with pytest.raises(TargetError, match=cause):
        compressnas.targets(board.address(**options))
    assert board.left_nothing()


@pytest.mark.parametrize(
    ("program", "text", "cause"),
    [
        ("python3", "exec cat >/dev/null 3>&1", "did not answer in 1 s"),
        ("python3", "kill -9 $$", "lack of memory"),
        (
            "python3",
            f'exec {sys.executable} -S -I "$@"',
            r"-m venv ~/venv && ~/venv/bin/pip install onnxruntime.*\?python=~/venv/bin/python",
        ),
        ("mktemp", "echo x >/dev/full; /bin/cp /etc/passwd /dev/full", "No space left.*free some"),
    ],
)
def test_a_device_that_hangs_or_is_full(board, program, text, cause):
    rigs.script(board.bin / program, text.replace(">/dev/null 3>&1", "3>&1 >/dev/null"))
    with pytest.raises(TargetError, match=cause):
        compressnas.targets(board.address(timeout_s=1))
    assert board.left_nothing()


def test_a_lost_connection_is_exit_4_and_the_next_run_resumes(board, digits, tmp_path):
    table = tmp_path / "table.json"
    line = [sys.executable, "-m", "compressnas", "profile", digits / "model.onnx", "--levers", "width", "--out", table]
    with subprocess.Popen([*line, "--target", board.address()], stderr=subprocess.PIPE, text=True) as run:
        rigs.wait_for(lambda: table.exists() and sum(read_table(table).variants.values()) >= 2, 60)
        for child in psutil.Process(run.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):  # One may end of itself, or with another.
                child.kill()
        assert run.wait(30) == 4 and "run again" in run.stderr.read()
    before = read_table(table)
    compressnas.profile(digits / "model.onnx", levers="width", out=table, target=board.address())
    after = read_table(table)
    assert {entry.signature for entry in before.entries} < {entry.signature for entry in after.entries}
    assert board.left_nothing()


def test_throttling_is_waited_out_and_retaken(board, monkeypatch):
    monkeypatch.setattr(boards, "POLL_SECONDS", 0.01)
    readings = board.folder / "readings"
    readings.write_text("0x50000\n0x4\n0x0\n0x8\n0x0\n0x0\n")
    rigs.script(board.bin / "vcgencmd", f"echo throttled=$(head -n 1 {readings}); sed -i 1d {readings}")
    taken = []
    with open_device(board.address("raspberry-pi-4", cooling_timeout_s=5)) as device:
        assert device.board.steadily(lambda: taken.append(1) or len(taken)) == 2
    rigs.script(board.bin / "vcgencmd", "echo throttled=0x1")
    with open_device(board.address(cooling_timeout_s=0.1)) as device, pytest.raises(TargetError, match="under-voltage"):
        device.time([profiling.reference()], 0.01)


def test_over_current_is_counted_and_warned_of_once(caplog):
    counts = iter(range(0, 100, 3))
    transport = SimpleNamespace(name="orin", target=read_target("ssh://orin/jetson-orin"))
    transport.run = lambda script: f"over_current={next(counts)}\nover_current=7\n".encode()
    jetson = boards.Board(transport)
    takes = iter(["first", "second"])
    assert [jetson.steadily(takes.__next__) for _ in range(2)] == ["first", "second"]
    assert jetson.state.record() == {"over_current_events": 6}
    assert caplog.text.count("orin slows down against over-current") == 1


def test_ctrl_c_at_the_terminal_leaves_the_connection_working(board):
    """A terminal signals the whole process group. Here it does so in the middle of a timing."""
    script = f"""import os, signal, threading
from compressnas.devices.opening import open_device
from compressnas.latency.profiling import reference
signal.signal(signal.SIGINT, signal.default_int_handler)
model, feed = reference()
with open_device({board.address()!r}) as device:
    before = device.load(model, feed)(feed)[0]
    try:
        threading.Timer(0.2, os.killpg, (0, signal.SIGINT)).start()
        while True:
            device.time([(model, feed)], 0.4)
    except KeyboardInterrupt:
        print((device.load(model, feed)(feed)[0] == before).all(), device.time([(model, feed)], 0).wall_ms.shape)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, process_group=0, timeout=60)
    assert done.stdout == "True (3, 1)\n", done.stderr
    assert board.left_nothing()


def test_ctrl_c_at_the_terminal_still_gives_a_model(board, digits, tmp_path):
    line = [sys.executable, "-m", "compressnas", "compress", digits / "model.onnx", "--data", digits / "samples.npz"]
    line += ["--speedup", "1.3", "--levers", "width", "--time-limit", "20s", "--min-fidelity", "0", "--out", tmp_path]
    # A test runner in the background passes on that the signal is ignored.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"stderr": subprocess.PIPE, "text": True, "process_group": 0, "preexec_fn": heeding}
    with subprocess.Popen([*line, "--target", board.address()], **options) as run:
        assert any("Distilling" in progress for progress in run.stderr)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(60) == 130
    assert json.loads((tmp_path / "report.json").read_text())["interrupted"]
    assert list(tmp_path.glob("*.onnx")) and board.left_nothing()


@pytest.mark.parametrize("address", ["ssh://board", "adb://phone"])
def test_a_host_without_sh_is_pointed_to_wsl(address, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TargetError, match="inside WSL"):
        compressnas.targets(address)
    assert compressnas.targets("local")[0]["needs"] is None


def test_state_files_are_read():
    text = "cooling=pwm-fan 3\ncooling=cpufreq-cpu0 0\ntemperature=gpu-thermal 51500\n"
    text += "clock=/sys/class/devfreq/17000000.gpu 918000000\nclock=/sys/devices/system/cpu/cpufreq/policy0 1510400\n"
    state = boards.State.parse(text)
    assert state.senses_throttling and state.throttling is None
    assert state.record() == {"clocks_mhz": {"17000000.gpu": 918, "policy0": 1510.4}, "celsius": {"gpu-thermal": 51.5}}
    assert boards.State.parse("cooling=cpufreq-cpu0 2").throttling == "cooling by cpufreq-cpu0"


def test_outputs_on_aarch64_under_qemu(board, digits, tmp_path):
    libraries = sorted(Path(sys.prefix, "aarch64").glob("onnxruntime/capi/libonnxruntime.so.*"))
    rigs.need(libraries and Path("/usr/bin/qemu-aarch64-static").exists(), "qemu and aarch64 ONNX Runtime")
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(
        "processor\t: 0\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: 0xd08\n\n"
    )
    (tmp_path / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    (tmp_path / "libonnxruntime.so").symlink_to(libraries[0])
    (tmp_path / "runner").write_bytes(build_runner("aarch64", bionic=False))
    (tmp_path / "runner").chmod(0o755)
    rigs.script(
        board.bin / "python3", f"cd {tmp_path} && exec qemu-aarch64-static -L {tmp_path} -cpu cortex-a72 ./runner"
    )
    rigs.script(board.bin / "uname", "echo aarch64")
    (found,) = compressnas.targets(board.address(), self_test=True)
    assert [row["precision"] for row in found["self_test"]] == ["fp32", "int8", "fp16"]
    model, feed = (digits / "model.onnx").read_bytes(), {"image": np.load(digits / "samples.npz")["image"][:2]}
    with open_device(board.address()) as device:
        np.testing.assert_allclose(device.load(model, feed)(feed)[0], run_here(model)(feed)[0], atol=1e-4)


def test_addresses_and_shipped_targets(command):
    target = read_target("ssh://me@[::1]:2200/jetson-nano?python=~/venv/bin/python&precisions=fp16,int8")
    assert (target.host, target.port, target.runtime, target.python) == (
        "me@::1",
        2200,
        "tensorrt",
        "~/venv/bin/python",
    )
    assert (read_target("adb://R5C").serial, read_target("adb:///android-little").cores) == ("R5C", "little")
    for bad in ("ssh://-oProxyCommand=x", "ssh://me:secret@host", "ssh://host:port", "ssh://host?colour=red"):
        with pytest.raises(InputError) as refusal:
            read_target(bad)
        assert "secret" not in str(refusal.value)
    status, out, _ = command("targets --json")
    assert status == 0 and [row["name"] for row in json.loads(out)] == list(shipped_targets())
    assert command("measure model.onnx --target jetson-orin")[0] == 2
    assert "int8 works" in command("targets local --self-test")[1]


def test_a_target_file_as_a_windows_editor_saves_it(tmp_path):
    (tmp_path / "mine.toml").write_bytes(
        b'\xef\xbb\xbfdescription = "Mine"\r\nruntime = "onnxruntime"\r\nthreads = 2\r\n'
    )
    assert read_target(tmp_path / "mine.toml").threads == 2


def test_a_target_file_with_every_key_of_the_first_release_opens_whole():
    path = Path(__file__).with_name("released") / "target.toml"
    written = tomllib.loads(path.read_text())
    assert written.items() <= read_target(path).model_dump().items() and len(written) == 21
