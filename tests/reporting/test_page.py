"""The HTML report."""

import base64
import re
import shlex
from html.parser import HTMLParser

import onnx
import pytest

import compressnas
from compressnas.core.report import new_report
from compressnas.reporting.page import render


class Page(HTMLParser):
    """A page holds the tags and the text of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(html)

    @property
    def sources(self):
        return [attributes["src"] for _, attributes in self.tags if "src" in attributes]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(digits, tmp_path):
    hostile = "<script>alert(1)</script> $\\frac{ & {{ 7*7 }}"
    model = onnx.load(digits / "model.onnx")
    for index, node in enumerate(model.graph.node):
        node.name = f"{hostile}{index}"
    onnx.save(model, path := tmp_path / "it's <b>.onnx")
    options = {"speedup": 1.5, "levers": "width", "time_limit": "12s"}
    report = compressnas.compress(path, digits / "samples.npz", tmp_path / "out", **options).report
    page = Page((tmp_path / "out/report.html").read_text("utf-8"))
    assert hostile in page.text and report["message"] in page.text and report["command"] in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "b", "link"}
    assert sum("svg" in source[:20] for source in page.sources) == min(len(report["candidates"]), 2)
    assert sum("jpeg" in source[:20] for source in page.sources) == len(report["differences"])
    assert report["original_bytes"] == path.stat().st_size > report["result_bytes"]
    assert page.sources and all(source.startswith("data:") for source in page.sources)
    assert shlex.split(report["command"])[:5] == [
        "compressnas",
        "compress",
        str(path),
        "--data",
        str(digits / "samples.npz"),
    ]
    saved = sum(layer["from_ms"] - layer["to_ms"] for layer in report["layers"])
    assert saved == pytest.approx(
        sum(layer["from_ms"] for layer in report["layers"]) - report["predicted_ms"], rel=1e-3
    )


def test_outputs_notes_and_dropped_levers_are_shown_when_present():
    facts = {
        "outputs": [
            {"name": "<i>boxes", "kind": "boxes", "fidelity": 0.975, "bound": 0.9312},
            {"name": "next", "kind": "state", "fidelity": 0.5, "bound": None},
        ],
        "notes": ["The labels <b> were not used."],
        "confidence": 0.95,
        "dropped_levers": {"rank": "it <u> failed"},
    }
    shown = ["<i>boxes", "0.975", "0.9312", "state", "labels <b> were", "95% confidence", "rank", "it <u> failed"]
    full = Page(render(new_report("met", "Done.", **facts))).text
    assert all(text in full for text in shown) and "None" not in full
    bare = Page(render(new_report("met", "Done."))).text
    assert not any(heading in bare for heading in ("Outputs", "confidence", "dropped"))


def test_differences_stay_text_beside_their_embedded_pictures():
    texts = {
        "name": "<b>.png",
        "text": "a <i> sentence",
        "output": "<u>",
        "original": "<script>",
        "result": "{{ 7*7 }}",
    }
    report = new_report("missed", "Done.", differences=[texts, texts])
    page = Page(render(report, [{"Original": b"one", "Result": b"two"}, {}]))
    assert all(text in page.text for text in (*texts.values(), "your own samples"))
    assert not {tag for tag, _ in page.tags} & {"b", "i", "u", "script"}
    assert page.sources == ["data:image/jpeg;base64,b25l", "data:image/jpeg;base64,dHdv"]
    assert "<script>" in Page(render(report)).text


def test_sizes_and_plain_int8_are_shown_even_where_it_is_slower():
    facts = {"original_bytes": 7_900_000, "result_bytes": 1_200_000, "speedup": 2.5}
    plain = {"speedup": 0.8, "fidelity": 0.9712, "samples": 80, "bytes": 2_100_000}
    text = Page(render(new_report("met", "Done.", plain_int8=plain, **facts))).text
    assert all(part in text for part in ("7.9 MB", "Plain int82.1 MB0.8x0.9712", "1.2 MB2.5x", "slower", "80 samples"))
    text = Page(render(new_report("met", "Done.", plain_int8=None, **facts))).text
    assert "1.2 MB" in text and "int8" not in text


def curve(*fidelities):
    points = [
        {"folder": f"{ms}ms", "status": "met", "latency_ms": 10 * ms, "speedup": 2, "fidelity": fidelity}
        for ms, fidelity in enumerate(fidelities, 1)
    ]
    return new_report("met", "Done.", curve=points)


@pytest.mark.parametrize("fidelities", [(1, 1), (0.9999, 1), (0.1, 1)])
def test_no_fidelity_axis_runs_past_one(fidelities):
    (source,) = Page(render(curve(*fidelities))).sources
    svg = base64.b64decode(source.partition(",")[2]).decode()
    ticks = [float(tick) for tick in re.findall(r'id="ytick_.*?<text[^>]*>([^<]*)<', svg, re.DOTALL)]
    assert len(ticks) > 1 and max(ticks) == 1


def test_one_candidate_is_charted_beside_the_original_only():
    tried = {"latency_ms": 2, "predicted_ms": 2.1, "fidelity": 0.9}
    report = new_report("met", "Done.", original_ms=4, candidates=[tried, tried], **tried)
    assert len(Page(render(report)).sources) == 1


def test_a_single_point_gets_no_chart():
    search = new_report("met", "Done.", trials=[{"score": 0.5, "fits": True}, {"score": None, "fits": True}])
    for report in (curve(0.9), curve(0.9, None), search):
        assert not Page(render(report)).sources
