"""The manual's walk-throughs, on small models and a stand-in for the board."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from detectors import anchored, squares
from PIL import Image
from test_docs import DOCS, blocks


@pytest.fixture
def follow(command, board):
    """Runs a page's commands with the stand-in's address and a short time limit. Gives what each printed."""

    def run(page, **target_keys):
        printed = []
        for line in "".join(blocks(DOCS / page, "shell")).splitlines():
            line = re.sub(r"ssh://me@\w+\.lan/([\w-]+)[^\s\"]*", lambda old: board.address(old[1], **target_keys), line)
            status, out, errors = command(shlex.split(line.replace("--time-limit 5m", "--time-limit 15s"))[1:])
            assert status == 0, out + errors
            printed.append(out)
        return printed

    return run


def test_a_yolo_for_a_jetson(follow, board):
    board.trtexec("10.3.0")
    onnx.save(anchored(), "yolo.onnx")
    for seed, folder in enumerate(map(Path, ("photos", "fresh"))):
        folder.mkdir()
        for number, image in enumerate(squares(40, seed=seed)[0]):
            Image.fromarray((255 * image.transpose(1, 2, 0)).astype("uint8")).save(folder / f"{number}.png")
    _, inspected, _, compared = follow("yolo-on-jetson.md", checked_samples=4)
    assert "boxes" in inspected and "fidelity" in compared
    assert Path("small/model.engine").stat().st_size and Path("small/report.html").exists()


def test_a_keyword_spotter_for_a_raspberry_pi(follow):
    shutil.copy("model.onnx", "spotter.onnx")
    np.savez("clips.npz", *np.load("samples.npz").values())
    follow("keywords-on-raspberry-pi.md")
    report = json.loads(Path("small/report.json").read_text())
    assert report["status"] == "met" and report["speedup"] >= 2 and report["metric"]["result"] > 90


def test_a_pytorch_classifier_with_its_own_fine_tuning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    exec("".join(blocks(DOCS / "pytorch-fine-tuning.md", "python")), namespace)
    assert namespace["result"].status == "met" and Path("small/model.onnx").exists()
