"""Stored stages."""

import os

import onnx
import torch
from graphs import PATTERNS

from compressnas.compression.damage import analyse
from compressnas.compression.plans import Plans, make_levers
from compressnas.core.model import load_model
from compressnas.files import trim
from compressnas.training.teacher import Teacher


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
        loaded = load_model(proto, data)
        teacher = Teacher(loaded, torch.device("cpu"))
        analyse(Plans(loaded, make_levers(loaded, ["depth"], {}, None)), teacher, 0.1, 0, lambda share: None)
        return len(list(tmp_path.glob("stages/*")))

    assert [stored_after_analysing() for _ in range(2)] == [1, 1]
    data["image"][-1, 0, 0, 0] += 1
    assert stored_after_analysing() == 2
    weight = proto.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(weight), weight.name))
    assert stored_after_analysing() == 3
