"""The HTML report."""

import shlex
from html.parser import HTMLParser

import onnx
import pytest

import compressnas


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
