"""A detector, a folder of photos and YOLO text files, through the commands."""

import json

import onnx
import pytest
from detectors import SIDE, anchored, squares
from PIL import Image

import compressnas

SETTINGS = {"preprocess": "unit", "max_drop": 20}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squares")
    onnx.save(anchored(), folder / "detector.onnx")
    (folder / "photos").mkdir()
    for number, (image, (x, y)) in enumerate(zip(*squares(60), strict=True)):
        Image.fromarray((255 * image.transpose(1, 2, 0)).astype("uint8")).save(folder / "photos" / f"{number}.png")
        (folder / "photos" / f"{number}.txt").write_text(f"0 {x / SIDE} {y / SIDE} {20 / SIDE} {20 / SIDE}\n")
    return folder


def test_compare_reports_map(command, folder):
    model, photos = folder / "detector.onnx", folder / "photos"
    status, out, _ = command(f"compare {model} {model} --data {photos} --labels {photos} --preprocess unit --json")
    metric = json.loads(out)["metric"]
    assert status == 0 and metric["name"] == "mAP50-95" and metric["result"] == metric["original"] > 10


def test_compress_trains_without_the_boxes_and_judges_by_them(folder):
    photos = folder / "photos"
    result = compressnas.compress(
        folder / "detector.onnx", photos, labels=photos, speedup=1.2, levers="width", time_limit=4, **SETTINGS
    )
    assert "mAP50-95" in result.report["message"] and "a drop of at most" in result.report["message"]
