"""Damaged input, limits, and runs that are cut short."""

import contextlib
import errno
import json
import os
import shlex
import threading
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import PATTERNS, Builder, ints

import compressnas
from compressnas import InputError
from compressnas.devices.targets import read_target, shipped_targets
from compressnas.files import shipped_folder, trim
from compressnas.graph import storage
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import read_table, write_table
from compressnas.pipeline import result as results
from compressnas.pipeline.report import new_report
from compressnas.pipeline.subject import load_subject
from compressnas.recovery.distil import Distiller


def damaged(content, random):
    at, changed = random.integers(len(content) if random.random() < 0.5 else min(len(content), 600)), bytearray(content)
    kind = random.integers(4)
    if kind == 0:
        return content[:at]
    if kind == 1:
        return content[:at] + content[at + random.integers(1, 30) :]
    for place in [at, *random.integers(len(content), size=3 * (kind == 2))]:
        changed[place] = random.integers(256) if kind == 2 else random.choice(list(b'0123456789-e."[]'))
    return bytes(changed)


@pytest.mark.parametrize("kind", ["model", "samples", "table", "target"])
def test_corruptions_are_read_or_refused_by_name(kind, tmp_path):
    b = Builder()
    proto = b.model(y=b.head(b.conv(b.conv(b.input("x", ["batch", 1, 4, 4]), 1, 2), 2, 2), 2))
    np.savez(tmp_path / "samples.npz", **b.samples(8), labels=np.arange(8))
    table = read_table(shipped_folder("latency_tables") / "amd-epyc-zen3.json")
    table.entries = table.entries[:12]
    write_table(table, tmp_path / "table.json")

    def use_table(path):
        own = read_table(path)
        return [Predictor(own).layer_ms(entry.signature) for entry in own.entries]

    content, name, use = {
        "model": (proto.SerializeToString(), "bad.onnx", lambda path: load_subject(path).layers),
        "samples": ((tmp_path / "samples.npz").read_bytes(), "bad.npz", lambda path: load_subject(proto, path)),
        "table": ((tmp_path / "table.json").read_bytes(), "bad.json", use_table),
        "target": (shipped_targets()["jetson-nano"].read_bytes(), "bad.toml", read_target),
    }[kind]
    refused = 0
    for seed in range(250):
        (tmp_path / name).write_bytes(damaged(content, np.random.default_rng(seed)))
        try:
            use(tmp_path / name)
        except InputError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 100


def test_limits(monkeypatch):
    b = Builder()
    huge = b.model(y=b.Add(b.input("x", [1]), b.ReduceSum(b.ConstantOfShape(ints(2**20, 2**20)), keepdims=0)))
    with pytest.raises(InputError, match="limit of 4 GB"):
        load_subject(huge)
    with pytest.raises(InputError, match="2\\^28 elements"):
        load_subject(PATTERNS["resnet"]()[0], batch=10**6)
    monkeypatch.setattr(storage, "MAX_NODES", 5)
    with pytest.raises(InputError, match="nodes, over the limit"):
        load_subject(PATTERNS["resnet"]()[0])


@pytest.mark.parametrize("place", ["../weights", "absolute", "link"])
def test_external_data_stays_inside_the_models_folder(tmp_path, place):
    (inner := tmp_path / "inner").mkdir()
    onnx.save(PATTERNS["resnet"]()[0], inner / "model.onnx", save_as_external_data=True, location="weights")
    (inner / "weights").rename(tmp_path / "weights")
    (inner / "link").symlink_to(tmp_path / "weights")
    proto = onnx.load(inner / "model.onnx", load_external_data=False)
    for entry in (own for tensor in proto.graph.initializer for own in tensor.external_data if own.key == "location"):
        entry.value = str(tmp_path / "weights") if place == "absolute" else place
    (inner / "model.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="with its weights"):
        load_subject(inner / "model.onnx")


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


def test_ctrl_c_keeps_the_best_so_far(command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Distiller, "_step", interrupt)
    status, out, _ = command(
        "compress model.onnx --data samples.npz --out out --speedup 1.5 --levers width --time-limit 20s"
    )
    assert status == 130 and "The goal is met" in out
    assert json.loads(Path("out/report.json").read_text())["interrupted"] and Path("out/model.onnx").exists()


def test_a_cache_folder_is_trimmed_oldest_first(tmp_path):
    for age, name in enumerate("abc"):
        (tmp_path / name).write_bytes(b"1234")
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    trim(tmp_path, 9)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(digits, tmp_path):
    hostile, model = "<script>alert(1)</script> $\\frac{ & {{ 7*7 }}", onnx.load(digits / "model.onnx")
    for index, node in enumerate(model.graph.node):
        node.name = f"{hostile}{index}"
    onnx.save(model, path := tmp_path / "it's <b>.onnx")
    options = {"speedup": 1.5, "levers": "width", "time_limit": "12s"}
    report = compressnas.compress(path, digits / "samples.npz", tmp_path / "out", **options).report
    page = Page(tmp_path / "out/report.html")
    assert hostile in page.text and report["message"] in page.text and report["command"] in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "b", "link"}
    sources = [own["src"] for _, own in page.tags if "src" in own]
    assert len(sources) == 2 and all(own.startswith("data:") for own in sources)
    assert shlex.split(report["command"])[:5] == [
        "compressnas",
        "compress",
        str(path),
        "--data",
        str(digits / "samples.npz"),
    ]
    saved = sum(own["from_ms"] - own["to_ms"] for own in report["layers"])
    assert saved == pytest.approx(sum(own["from_ms"] for own in report["layers"]) - report["predicted_ms"], rel=1e-3)
