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
import torch
from graphs import PATTERNS, Builder, ints

import compressnas
from compressnas import InputError
from compressnas.devices.base import Identity
from compressnas.devices.targets import read_target, shipped_targets
from compressnas.files import shipped_folder, trim
from compressnas.graph import storage
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import Signature, TableFile, read_table, write_table
from compressnas.pipeline import result as results
from compressnas.pipeline.analysis import analyse
from compressnas.pipeline.plans import Plans, make_levers
from compressnas.pipeline.report import new_report
from compressnas.pipeline.subject import load_subject
from compressnas.recovery.distil import Distiller
from compressnas.recovery.teacher import Teacher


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


def test_an_analysis_serves_again_only_for_the_same_model_and_samples(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPRESSNAS_CACHE", str(tmp_path))
    proto, builder = PATTERNS["resnet"]()
    data = builder.samples(16)

    def stored_after_analysing():
        subject = load_subject(proto, data)
        teacher = Teacher(subject.model, subject.seen, subject.samples, torch.device("cpu"))
        analyse(Plans(subject, make_levers(subject, ["depth"], {}, None)), teacher, 0.1, 0, lambda share: None)
        return len(list(tmp_path.glob("stages/*")))

    assert [stored_after_analysing() for _ in range(2)] == [1, 1]
    data["image"][-1, 0, 0, 0] += 1
    assert stored_after_analysing() == 2
    weight = proto.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(weight), weight.name))
    assert stored_after_analysing() == 3


@pytest.mark.parametrize("change", [{"device": "b"}, {"runtime": "b"}, {"threads": 2}, {"power_mode": "MAXN"}])
def test_another_device_has_another_cached_table(change):
    identity = Identity(device="a", runtime="a", threads=1)
    assert TableFile(identity).path != TableFile(identity.model_copy(update=change)).path


def test_only_a_cached_table_forgets_its_oldest_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("compressnas.latency.table.MAX_CACHED_ENTRIES", 8)
    identity = Identity(device="crowded", runtime="a", threads=1)
    for path, kept in ((None, range(6, 10)), (tmp_path / "mine.json", range(1, 10))):
        with (file := TableFile(identity, path)) as table:
            table.add((Signature("Gemm", "float", 1, 1, 1, width), 1.0) for width in range(1, 10))
        assert [own.signature.outputs for own in read_table(file.path).entries] == list(kept)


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
