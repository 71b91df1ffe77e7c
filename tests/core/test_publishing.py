"""The output folder, when runs are killed, fail or collide."""

import contextlib
import errno
import json
import threading
from pathlib import Path

import pytest

from compressnas.core import result as results
from compressnas.core.report import new_report
from compressnas.devices.base import Engine


def numbered(number):
    return results.Result(new_report("met", str(number)), str(number).encode(), None)


def publish_run(folder, number, outcome):
    """`outcome` is "met", "missed" or "reports" for one goal, or a dictionary of those by goal."""
    several = isinstance(outcome, dict)
    made = []
    for label, kind in outcome.items() if several else [("2x", outcome)]:
        report = new_report("missed" if kind == "missed" else "met", str(number), goal={"label": label})
        made.append(results.Result(report, b"" if kind == "reports" else str(number).encode(), None))
    curve = None
    if several:
        points = [
            {"folder": label, "latency_ms": 1, "speedup": 2, "fidelity": 1, "status": kind}
            for label, kind in outcome.items()
        ]
        curve = new_report("missed" if "missed" in outcome.values() else "met", str(number), curve=points)
    results.publish(made, results.checked_folder(folder, []), curve)


def models(folder):
    """The number of the run that made each model, by its folder. Every model must stand beside its own report."""
    found = {}
    for path in folder.rglob("model.onnx"):
        assert json.loads(path.with_name("report.json").read_text())["message"] == path.read_text()
        found[path.parent.relative_to(folder).as_posix()] = int(path.read_text())
    return found


@pytest.fixture
def no_pages(monkeypatch):
    """Drawing the pages would take most of these tests' time."""
    monkeypatch.setattr(results, "render", lambda report, pictures: report["message"])


BOTH = {"2x": "met", "4x": "met"}
FIRST = {"2x": "met", "4x": "missed"}
NEITHER = {"2x": "missed", "4x": "missed"}


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (["met", "missed"], {"previous": 0}),
        (["met", "met", "missed", "missed", "missed"], {"previous": 1}),
        (["met", "missed", "missed", "met"], {".": 3, "previous": 0}),
        (["missed", "missed", "met", "missed"], {"previous": 2}),
        (["met", "reports", "reports", "missed"], {"previous": 0}),
        (["met", NEITHER, NEITHER], {"previous": 0}),
        ([BOTH, "missed", NEITHER, "reports"], {"previous/2x": 0, "previous/4x": 0}),
        ([BOTH, FIRST, FIRST, FIRST], {"2x": 3, "previous/2x": 2, "previous/4x": 0}),
        ([BOTH, FIRST, "missed", "missed"], {"previous/2x": 1, "previous/4x": 0}),
        (["met", FIRST, NEITHER, NEITHER], {"previous": 0, "previous/2x": 1}),
        ([BOTH, FIRST, "met", "met"], {".": 3, "previous": 2}),
        (["met", BOTH, BOTH], {"2x": 2, "4x": 2, "previous/2x": 1, "previous/4x": 1}),
    ],
)
def test_a_model_gives_way_only_to_a_later_model(tmp_path, no_pages, runs, expected):
    for number, outcome in enumerate(runs):
        publish_run(tmp_path, number, outcome)
    assert models(tmp_path) == expected
    assert json.loads((tmp_path / "report.json").read_text())["message"] == str(len(runs) - 1)


def test_an_engine_leaves_with_its_model(tmp_path, no_pages):
    built = numbered(1)
    built.built = Engine({"model.xml": b"graph", "model.bin": b"weights"}, {})
    results.publish([built], tmp_path)
    assert (tmp_path / "model.bin").read_bytes() == b"weights" and built.engine is None
    publish_run(tmp_path, 2, "met")
    assert sorted(path.name for path in tmp_path.glob("model.*")) == ["model.onnx"]
    assert (tmp_path / "previous/model.xml").read_bytes() == b"graph"


def test_a_file_that_arrives_during_a_run_is_not_deleted(tmp_path, no_pages):
    for number, outcome in enumerate(["met", NEITHER]):
        publish_run(tmp_path, number, outcome)
    for place in (".", "2x", "previous"):
        (tmp_path / place / "notes.txt").touch()
    results.publish([numbered(2)], tmp_path)
    assert len(list(tmp_path.rglob("notes.txt"))) == 3


class Killed(BaseException):
    """The process dies here."""


@contextlib.contextmanager
def killed_after(moves, monkeypatch):
    rename = Path.rename
    left = iter(range(moves))

    def dying(path, target):
        if next(left, None) is None:
            raise Killed
        return rename(path, target)

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(Path, "rename", dying)
        yield


@pytest.mark.parametrize("moves", range(13))
@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ("met", {"previous": 1}),
        ("missed", {"previous/2x": 0, "previous/4x": 0}),
        (BOTH, {"previous/2x": 1, "previous/4x": 1}),
        (FIRST, {"previous/2x": 1, "previous/4x": 0}),
    ],
)
def test_a_killed_miss_loses_no_model(tmp_path, no_pages, monkeypatch, second, expected, moves):
    publish_run(tmp_path, 0, BOTH)
    publish_run(tmp_path, 1, second)
    with killed_after(moves, monkeypatch):
        publish_run(tmp_path, 2, "missed")
    publish_run(tmp_path, 3, "missed")
    assert models(tmp_path) == expected


@pytest.mark.parametrize("moves", range(9))
def test_a_kill_between_any_two_renames_loses_nothing_and_mixes_nothing(tmp_path, no_pages, monkeypatch, moves):
    for number in (1, 2):
        results.publish([numbered(number)], tmp_path)
    with killed_after(moves, monkeypatch):
        results.publish([numbered(3)], tmp_path)
    if (tmp_path / "model.onnx").exists():
        assert json.loads((tmp_path / "report.json").read_text())["message"] == (tmp_path / "model.onnx").read_text()
    assert "2" in [path.read_text() for path in tmp_path.rglob("model.onnx")]
    results.publish([numbered(3)], results.checked_folder(tmp_path, []))
    assert [(tmp_path / place / "model.onnx").read_text() for place in ("", "previous")] == ["3", "2"]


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
    threads = [threading.Thread(target=results.publish, args=([numbered(run)], tmp_path)) for run in (1, 2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert sorted(path.read_text() for path in tmp_path.rglob("model.onnx")) == ["1", "2"]
