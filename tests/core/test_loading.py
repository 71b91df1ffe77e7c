"""Damaged files, and input past the limits."""

import numpy as np
import onnx
import pytest
from graphs import PATTERNS, Builder

from compressnas import InputError
from compressnas.core.model import load_model
from compressnas.devices.targets import read_target, shipped_targets
from compressnas.files import shipped_folder
from compressnas.graph import limits
from compressnas.latency.predictor import Predictor
from compressnas.latency.table import read_table, write_table


def damaged(content, random):
    at = random.integers(len(content) if random.random() < 0.5 else min(len(content), 600))
    changed = bytearray(content)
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
        table = read_table(path)
        return [Predictor(table).layer_ms(entry.signature) for entry in table.entries]

    content, name, use = {
        "model": (proto.SerializeToString(), "bad.onnx", lambda path: load_model(path).layers),
        "samples": ((tmp_path / "samples.npz").read_bytes(), "bad.npz", lambda path: load_model(proto, path)),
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
    with pytest.raises(InputError, match="2\\^28 elements"):
        load_model(PATTERNS["resnet"]()[0], batch=10**6)
    monkeypatch.setattr(limits, "MAX_NODES", 5)
    with pytest.raises(InputError, match="nodes, over the limit"):
        load_model(PATTERNS["resnet"]()[0])


@pytest.mark.parametrize("place", ["../weights", "absolute", "link"])
def test_external_data_stays_inside_the_models_folder(tmp_path, place):
    (inner := tmp_path / "inner").mkdir()
    onnx.save(PATTERNS["resnet"]()[0], inner / "model.onnx", save_as_external_data=True, location="weights")
    (inner / "weights").rename(tmp_path / "weights")
    (inner / "link").symlink_to(tmp_path / "weights")
    proto = onnx.load(inner / "model.onnx", load_external_data=False)
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(tmp_path / "weights") if place == "absolute" else place
    (inner / "model.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="with its weights"):
        load_model(inner / "model.onnx")
