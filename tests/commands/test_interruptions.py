"""Runs that are cut short."""

import json
from pathlib import Path

import pytest

from compressnas.compression.stages import Stages
from compressnas.errors import TargetError
from compressnas.training.trainer import Trainer


def test_ctrl_c_keeps_the_best_so_far(command, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "fit", interrupt)
    status, out, _ = command(
        "compress model.onnx --data samples.npz --out out --speedup 1.5 --levers width --time-limit 20s"
    )
    assert status == 130 and "The goal is met" in out
    assert json.loads(Path("out/report.json").read_text())["interrupted"] and Path("out/model.onnx").exists()


@pytest.mark.parametrize(("failure", "expected"), [(KeyboardInterrupt(), 130), (TargetError("It was unplugged."), 4)])
def test_a_finished_goal_survives_what_stops_the_next(command, monkeypatch, failure, expected):
    def stop(*_):
        raise failure

    monkeypatch.setattr(Stages, "prepare", stop)
    assert command("compress model.onnx --data samples.npz --out out --budget 1000ms,0.01ms")[0] == expected
    assert Path("out/1000ms/model.onnx").read_bytes() == Path("model.onnx").read_bytes()
