"""Stored stages."""

import os
from unittest.mock import Mock

import onnx
from graphs import PATTERNS
from planning import analysed, planned

from compressnas.compression import damage
from compressnas.files import trim


def test_a_cache_folder_is_trimmed_oldest_first(tmp_path):
    for age, name in enumerate("abc"):
        (tmp_path / name).write_bytes(b"1234")
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    trim(tmp_path, 9)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_an_analysis_serves_again_only_for_the_same_model_samples_split_and_kinds(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPRESSNAS_CACHE", str(tmp_path))
    proto, builder = PATTERNS["resnet"]()
    data = builder.samples(16)
    passes = Mock(wraps=damage.probes)
    monkeypatch.setattr(damage, "probes", passes)

    def analyses_so_far(fit=slice(None), outputs="regression"):
        _, teacher, plans = planned(proto, data, ["depth"], outputs=outputs)
        teacher.samples.fit = teacher.samples.fit[fit]
        analysed(plans, teacher)
        return passes.call_count

    assert [analyses_so_far() for _ in range(2)] == [1, 1]
    data["image"][-1, 0, 0, 0] += 1
    assert analyses_so_far() == 2
    weight = proto.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(weight), weight.name))
    assert analyses_so_far() == 3
    assert analyses_so_far(fit=slice(2, None)) == 4
    assert analyses_so_far(outputs="embedding") == 5
