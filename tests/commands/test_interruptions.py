"""Runs that are cut short."""

import json
from pathlib import Path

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
