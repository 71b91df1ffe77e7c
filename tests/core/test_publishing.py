"""The output folder, when runs are killed, fail or collide."""

import contextlib
import errno
import json
import threading
from pathlib import Path

import pytest

from compressnas.core import result as results
from compressnas.core.report import new_report


def numbered(number):
    return results.Result(new_report("met", str(number)), str(number).encode(), None)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("moves", range(7))
def test_a_kill_between_any_two_renames_loses_nothing_and_mixes_nothing(tmp_path, monkeypatch, moves):
    for number in (1, 2):
        results.publish([numbered(number)], tmp_path)
    rename, left = Path.rename, iter(range(moves))

    def dying(path, target):
        if next(left, None) is None:
            raise Killed
        return rename(path, target)

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(Path, "rename", dying)
        results.publish([numbered(3)], tmp_path)
    if (tmp_path / "model.onnx").exists():
        assert json.loads((tmp_path / "report.json").read_text())["message"] == (tmp_path / "model.onnx").read_text()
    assert "2" in [path.read_text() for path in tmp_path.rglob("model.onnx")]
    results.publish([numbered(3)], results.checked_folder(tmp_path, []))
    assert [(tmp_path / own / "model.onnx").read_text() for own in ("", "previous")] == ["3", "2"]


def test_a_full_disk_leaves_the_earlier_result(command, monkeypatch):
    assert command("export model.onnx --out out")[0] == 0
    before = {path: path.read_bytes() for path in Path("out").iterdir()}

    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(Path, "write_bytes", full)
    for line in ("export model.onnx --out out", "profile model.onnx --out table.json"):
        status, _, errors = command(line)
        assert status == 2 and "No space left" in errors
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_two_runs_into_one_folder_take_turns(tmp_path):
    threads = [threading.Thread(target=results.publish, args=([numbered(own)], tmp_path)) for own in (1, 2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert sorted(path.read_text() for path in tmp_path.rglob("model.onnx")) == ["1", "2"]
