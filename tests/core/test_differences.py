"""The samples on which a result differs most, with both models' answers."""

import io
import json

import numpy as np
import onnx
import pytest
from detectors import SIDE, anchored, squares
from graphs import Builder
from outputs import COUNT, EXAMPLES, Replay, logits, softmax
from PIL import Image

import compressnas
from compressnas.core.differences import SHOWN, DifferenceFinder
from compressnas.core.model import load_model
from compressnas.quality.judge import Judge
from compressnas.reporting.pictures import LONGEST_SIDE


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr("compressnas.core.differences.SECONDS", 60)


def worst(loaded, runner, held_out=None):
    held_out = np.arange(len(loaded.samples)) if held_out is None else held_out
    quality = Judge(loaded.reference, loaded.kinds).assess(runner, held_out)
    return DifferenceFinder(loaded, runner, held_out, held_out[:0]).worst(quality)


def records(replay, change, held_out=None):
    return [difference.record for difference in worst(replay.loaded, replay.runner(change), held_out)]


def red(picture):
    pixels = np.asarray(Image.open(io.BytesIO(picture)), int)
    return pixels[..., 0] - pixels[..., 1:].max(2) > 90


@pytest.mark.parametrize("kind", EXAMPLES)
def test_only_the_samples_that_differ_are_shown(kind, random):
    replay = EXAMPLES[kind](random)
    swapped = {7: 31, 90: 2}
    found = records(replay, lambda sample, y: replay.runs[swapped.get(sample, sample)])
    assert {record["name"] for record in found} == {"sample 7", "sample 90"}
    assert all(record["kind"] == kind and record["original"] != record["result"] for record in found)
    assert records(replay, lambda sample, y: y * np.float32(1 + 1e-6)) == []


@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_result_of_nan_is_shown(kind, random):
    found = records(EXAMPLES[kind](random), lambda sample, y: y * np.nan if sample == 7 else y)
    assert [record["index"] for record in found] == [7]


def test_the_worst_verifying_samples_come_first(random):
    replay = EXAMPLES["regression"](random)
    verify = replay.loaded.samples.verify
    found = records(replay, lambda sample, y: y + np.float32([0, sample, 0]), verify)
    assert [record["index"] for record in found] == sorted(verify, reverse=True)[:SHOWN]
    value = replay.runs[max(verify)][0][0, 1]
    assert found[0]["original"] == f"{value:.5g} at [0, 1]"
    assert found[0]["result"] == f"{value + np.float32(max(verify)):.5g} at [0, 1]"


def test_of_changed_classes_the_surest_come_first_and_have_their_names(random):
    replay = Replay({"y": logits(random, np.arange(COUNT) % 3, 3, lead=30)}, {"y": softmax})
    replay.loaded.original.metadata_props["names"] = "{0: 'cat', 1: 'dog'}"
    changed = {3: [0.4, 0.6, 0], 6: [0, 0.1, 0.9], 9: [0.6, 0.4, 0]}
    found = records(replay, lambda sample, y: np.float32([changed[sample]]) if sample in changed else y)
    assert [(record["index"], record["original"], record["result"]) for record in found] == [
        (6, "cat (100%)", "class 2 (90%)"),
        (3, "cat (100%)", "dog (60%)"),
    ]


@pytest.mark.parametrize(
    ("metadata", "texts"), [({"character": "\n".join("abcdefghij")}, ("ab c", "aj c")), ({}, ("1 2 11 3", "1 10 11 3"))]
)
def test_ctc_is_decoded(random, metadata, texts):
    choices = np.zeros((COUNT, 24), int)
    choices[:, 1::6] = random.integers(1, 12, (COUNT, 4))
    choices[5, 1::6] = 1, 2, 11, 3
    replay = Replay({"y": logits(random, choices, 12, lead=12)}, {"y": softmax})
    replay.loaded.original.metadata_props.update(metadata)

    def misread(sample, y):
        if sample == 5:
            y[0, 7] = np.eye(12)[10]
        return y

    (record,) = records(replay, misread)
    assert (record["original"], record["result"]) == texts


def test_masks_are_drawn_with_the_pixels_that_differ(random):
    replay = EXAMPLES["dense"](random)

    def spot(sample, y):
        if sample == 4:
            y[0, :, :2, 24:] = np.float32([0, 0, 1])[:, None, None]
        return y

    (difference,) = worst(replay.loaded, replay.runner(spot))
    assert list(difference.pictures) == ["Original", "Result", "Where they differ"]
    assert difference.record["result"].endswith("; 16 pixels differ")
    rows, columns = np.nonzero(red(difference.pictures["Where they differ"]))
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == pytest.approx((0, 24, 300, 399), abs=2)


@pytest.mark.parametrize(("scale", "channels_last"), [(1, False), (255, False), (4, True)])
def test_a_lost_box_is_red_where_it_lies_whatever_the_samples_scale_and_layout(scale, channels_last):
    model, (images, centres) = anchored(), squares(24)
    b = Builder()
    given = b.input("given", [1, SIDE, SIDE, 3] if channels_last else [1, 3, SIDE, SIDE])
    planes = b.Transpose(given, perm=[0, 3, 1, 2]) if channels_last else given
    front = onnx.compose.add_prefix(b.model(out=b.Div(b.Add(planes, np.float32(2)), np.float32(scale))), "front.")
    model = onnx.compose.merge_models(front, model, [("front.out", "image")])
    onnx.helper.set_model_props(model, {"names": "['square', 'disc']"})
    images = (images.transpose(0, 2, 3, 1) if channels_last else images) * scale - 2
    loaded = load_model(model, images)

    def blind_to_one(feed):
        (rows,) = loaded.run(feed)
        rows[..., 4] *= not np.array_equal(feed["front.given"][0], images[3])
        return [rows]

    (difference,) = worst(loaded, blind_to_one)
    assert difference.record["result"] == "no boxes" and "without a full match: square" in difference.record["original"]
    assert not red(difference.pictures["Result"]).any()
    rows, columns = np.nonzero(red(difference.pictures["Original"]))
    middle = np.array([columns.min() + columns.max(), rows.min() + rows.max()]) / 2 * SIDE / LONGEST_SIDE
    assert middle == pytest.approx(centres[3], abs=5)
    grey = np.asarray(Image.open(io.BytesIO(difference.pictures["Result"])).convert("L").resize((SIDE, SIDE)))
    assert grey[centres[3, 1], centres[3, 0]] > 220 and np.median(grey) < 20


def test_a_group_of_near_duplicates_is_shown_once_by_its_worst(random):
    b = Builder()
    scenes = np.repeat(random.normal(size=(20, 30)), 8, 0) + random.normal(0, 1e-3, (160, 30))
    loaded = load_model(b.model(y=b.Neg(b.input("x", [1, 30]))), scenes := scenes.astype(np.float32))
    errors = {scenes[index].tobytes(): error for index, error in {40: 1, 46: 3, 47: 2, 103: 0.5}.items()}
    found = worst(loaded, lambda feed: [errors.get(feed["x"].tobytes(), 0) - feed["x"]])
    assert len(set(loaded.samples.groups)) == 20
    assert [difference.record["index"] for difference in found] == [46, 103]


def test_a_stream_is_run_with_its_state(random):
    b = Builder()
    total = b.Add(b.input("x", [1, 2]), b.input("state", [1, 2]))
    steps = random.normal(size=(40, 2)).astype(np.float32)
    loaded = load_model(b.model(y=b.Neg(total), next=total), {"x": steps}, outputs="next=state")

    def wrong_once(feed):
        y, state = loaded.run(feed)
        return [y + np.float32([0, 5]) * np.array_equal(feed["x"][0], steps[30]), state]

    (difference,) = worst(loaded, wrong_once)
    assert difference.record["index"] == 30 and not difference.pictures
    assert float(difference.record["original"].split()[0]) == pytest.approx(-steps[:31, 1].sum(), rel=1e-3)


def test_compare_writes_a_page_that_names_the_files(random, tmp_path):
    def model(most):
        b = Builder()
        return b.model(y=b.ReduceMax(b.Min(b.input("x", [1, 3, 8, 8]), np.float32(most)), keepdims=0))

    (tmp_path / "photos").mkdir()
    for number in range(12):
        pixels = random.integers(100 + number, size=(8, 8, 3), dtype=np.uint8)
        pixels[0, 0] = 255 if number == 10 else 100 + number
        Image.fromarray(pixels).save(tmp_path / f"photos/<b>{number}.png")
    report = compressnas.compare(model(1), model(0.5), tmp_path / "photos", tmp_path / "out", preprocess="unit")
    assert [(found["name"], found["original"], found["result"]) for found in report["differences"]] == [
        ("<b>10.png", "1", "0.5")
    ]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"report.html", "report.json"}
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "&lt;b&gt;10.png" in page and page.count("data:image/jpeg") == 1


def test_a_sentence_is_quoted(tmp_path):
    pytest.importorskip("tokenizers")
    words = {"type": "WordLevel", "unk_token": "a", "vocab": {word: number for number, word in enumerate("abcdefghij")}}
    description = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    (tmp_path / "lines.txt").write_text("\n\n".join(f"{first} {second}" for first in "abcd" for second in "ghij"))
    b = Builder()
    model = b.model(y=b.Gather(np.arange(10, dtype=np.float32), b.input("ids", [1, 2], dtype=np.int64)))
    loaded = load_model(model, tmp_path / "lines.txt", tokenizer=tmp_path)
    (difference,) = worst(loaded, lambda feed: [loaded.run(feed)[0] + (feed["ids"].tolist() == [[2, 8]])])
    assert difference.record["text"] == "c i"


def test_compare_reports_the_differences_and_the_sizes(random):
    def model(least):
        b = Builder()
        return b.model(y=b.Max(b.input("x", [1, 3]), np.float32(least)))

    samples = random.normal(size=(40, 3)).astype(np.float32)
    samples[17, 2] = -50
    original, clipped = model(-99), model([-10] * 3)
    report = compressnas.compare(original, clipped, samples)
    assert (report["original_bytes"], report["result_bytes"]) == (original.ByteSize(), clipped.ByteSize())
    assert report["differences"] == [
        {
            "index": 17,
            "name": "sample 17",
            "text": None,
            "output": "y",
            "kind": "regression",
            "original": "-50 at [0, 2]",
            "result": "-10 at [0, 2]",
        }
    ]
