"""The contract that every format in the catalogue keeps, and what is particular to video, sound and sentences."""

import json
import re
import zipfile
from collections.abc import Callable
from typing import NamedTuple

import av
import numpy as np
import pytest
import soundfile
from opening import everything, face, opened
from PIL import Image

from compressnas.errors import InputError
from compressnas.graph.interface import Input, Interface
from compressnas.samples import video
from compressnas.samples.catalogue import FORMATS, open_arrays


def write_video(path, frames):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=32, options={"qmax": "2"})
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.astype(np.uint8))))
        container.mux(stream.encode())


def blocks(random):
    return np.kron(random.integers(256, size=(4, 4, 1)), np.ones((8, 8, 3))).astype(np.uint8)


class Case(NamedTuple):
    """How to write one file of a format, and the model's input that it fills."""

    suffix: str
    write: Callable
    interface: Interface
    preprocess: str | None = None


CASES = {
    "images": Case(".png", lambda path, random: Image.fromarray(blocks(random)).save(path), face(3, 8, 8), "unit"),
    "arrays": Case(".npy", lambda path, random: np.save(path, random.normal(size=(2, 3))), face(2, 3)),
    "video": Case(".mp4", lambda path, random: write_video(path, [blocks(random)] * 3), face(3, 8, 8), "unit"),
    "sound": Case(".flac", lambda path, random: soundfile.write(path, random.uniform(-1, 1, 900), 16000), face(300)),
    "text": Case(
        ".txt",
        lambda path, random: path.write_text("".join(random.choice([*"abcdefgh"], 700))),
        face(64, dtype=np.int64),
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_fits_the_input_has_a_key_and_names_a_bad_file(name, tmp_path, random):
    case = CASES[name]
    for index in range(10):
        case.write(last := tmp_path / f"{index}{case.suffix}", random)

    def read(interface=case.interface):
        return opened(tmp_path if FORMATS[name].in_folders else last, interface, case.preprocess)

    samples, (spec,) = read(), case.interface.inputs
    feed = everything(samples).feed["x"]
    assert feed.shape == (len(samples), *spec.dims[1:]) and feed.dtype == spec.dtype
    assert len(set(samples.groups)) == 10
    assert read().key == samples.key
    case.write(last, random)
    assert read().key != samples.key
    with pytest.raises(InputError, match=r"'x' float32\[\?, 5, 6, 7, 2\]"):
        read(face(5, 6, 7, 2))
    last.write_bytes(b"\xff\x00" * 50)
    with pytest.raises(InputError, match=re.escape(last.name)) as refusal:
        read()
    assert "\n" not in str(refusal.value)


def test_a_file_in_no_format_gets_one_line(tmp_path):
    (tmp_path / "rows.csv").write_text("1,2\n")
    with pytest.raises(InputError, match="rows.csv is in no format"):
        opened(tmp_path / "rows.csv", face(2))


@pytest.mark.parametrize(("states", "taken"), [({}, range(0, 40, 4)), ({"h": "next_h"}, range(10))])
def test_a_video_is_one_recording_whose_frames_are_spread_or_successive(tmp_path, monkeypatch, states, taken):
    monkeypatch.setattr(video, "MAX_FRAMES", 10)
    write_video(tmp_path / "a.mp4", [np.full((32, 32, 3), (6 * time, 100, 200)) for time in range(40)])
    inputs = (*face(3, 8, 8).inputs, *(Input(name, np.dtype(np.float32), (None, 4), 0) for name in states))
    samples = opened(tmp_path / "a.mp4", Interface(inputs, (), states), "raw")
    colours = everything(samples).feed["x"].mean((2, 3))
    np.testing.assert_allclose(colours, [(6 * time, 100, 200) for time in taken], atol=5)
    assert not samples.groups.any() and "10 samples count as 1" in samples.notes[0]


def tone(hertz, seconds, rate):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


@pytest.mark.parametrize(
    ("options", "rate"),
    [({}, 16000), ({"preprocess": "rate=8000"}, 8000), ({"metadata": {"sample_rate": "8000"}}, 8000)],
)
def test_sound_is_mixed_resampled_and_cut_into_frames(tmp_path, options, rate):
    wave = tone(440, 1, 44100)
    soundfile.write(tmp_path / "a.wav", np.stack([1.5 * wave, 0.5 * wave], 1), 44100)
    samples = opened(tmp_path, face(1, 500), **options)
    np.testing.assert_allclose(everything(samples).feed["x"].ravel()[99:-99], tone(440, 1, rate)[99:-99], atol=2e-3)
    assert ("16000 Hz" in samples.notes[0]) == (not options)


def test_a_streaming_model_gets_overlapping_frames_and_its_rate(tmp_path, random):
    waves = random.uniform(-1, 1, (10, 2112))
    for index, wave in enumerate(waves):
        soundfile.write(tmp_path / f"take{index + 5}.wav", wave, 16000, "FLOAT")
    state, rate = Input("h", np.dtype(np.float32), (None, 4), 0), Input("sr", np.dtype(np.int64), (), None)
    interface = Interface((*face(None).inputs, state, rate), (), {"h": "next_h"})
    samples = opened(tmp_path, interface, "hop=512", shapes={"x": (1, 576)})
    feed = everything(samples).feed
    np.testing.assert_allclose(feed["x"][5], waves[1, 512:1088], atol=1e-6)
    assert feed["sr"] == 16000 and samples.groups.tolist() == [index // 4 for index in range(40)]
    assert samples.verify.tolist() == list(range(32, 40))


def test_recordings_are_one_if_they_are_copies_but_not_for_shared_silence(tmp_path, random):
    waves = np.pad(random.uniform(-1, 1, (9, 900)), [(0, 0), (300, 0)])
    for index, wave in enumerate([*waves, waves[0]]):
        (folder := tmp_path / ["no", "yes"][index // 5]).mkdir(exist_ok=True)
        soundfile.write(folder / f"{index}.wav", wave, 16000)
    samples = opened(tmp_path, face(300))
    assert samples.groups[::4].tolist() == [*range(9), 0] and samples.class_names == ["no", "yes"]
    assert everything(samples).labels.tolist() == [0] * 20 + [1] * 20


@pytest.fixture
def sentences(tmp_path):
    words = ["[UNK]", "<pad>", *"abcdefghij"]
    vocabulary = {word: number for number, word in enumerate(words)}
    model = {"type": "WordLevel", "unk_token": "[UNK]", "vocab": vocabulary}
    description = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    lines = [" ".join(words[2:][:count]) for count in range(1, 11)]
    (tmp_path / "lines.txt").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    return tmp_path / "lines.txt"


def encoder(length):
    names = ("attention_mask", "input_ids", "token_type_ids")
    return Interface(tuple(Input(name, np.dtype(np.int32), (None, length), 0) for name in names), (), {})


@pytest.mark.parametrize(
    ("length", "short", "long"), [(4, [2, 3, 1, 1], [2, 3, 4, 5]), (None, [2, 3], [*range(2, 12)])]
)
def test_sentences_are_tokenised_for_each_input(sentences, length, short, long):
    samples = opened(sentences, encoder(length), tokenizer=sentences.with_name("tokenizer.json"))
    feed = samples.one(1)[0]
    assert len(samples) == 10 and samples.one(9)[0]["input_ids"].tolist() == [long]
    assert feed["input_ids"].tolist() == [short] and not feed["token_type_ids"].any()
    np.testing.assert_array_equal(feed["attention_mask"], feed["input_ids"] != 1)


def test_sentences_can_be_read_before_a_module_is_exported(sentences):
    sample = open_arrays(sentences, 2, sentences.parent)[1]
    assert {name: row.tolist() for name, row in sample.items()} == {"input_ids": [2, 3], "attention_mask": [1, 1]}


def test_a_missing_wrong_or_needless_tokenizer_is_named(sentences):
    with pytest.raises(InputError, match="add --tokenizer"):
        opened(sentences, encoder(4))
    with pytest.raises(InputError, match="lines.txt as a tokenizer"):
        opened(sentences, encoder(4), tokenizer=sentences)
    with pytest.raises(InputError, match="leave it out"):
        opened(np.zeros((9, 4)), face(4), tokenizer=sentences)


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("photos.zip", "photos.zip", "unpack it"),
        ("batch.pt", "batch.pt", "pickles are never loaded"),
        ("data.yaml", "data.yaml", "folder of images as --data"),
        ("val.txt", "val.txt", "if it lists files"),
        ("1.HEIC", "", "files such as 1.HEIC are not read"),
        ("link.jpg", "", "link to a file that does not exist"),
    ],
)
def test_a_file_that_is_no_input_gets_its_reason(tmp_path, name, given, cause):
    if name.startswith("link"):
        (tmp_path / name).symlink_to("nowhere")
    else:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("1.jpg", "")
    with pytest.raises(InputError, match=cause):
        opened(tmp_path / given, face(3, 8, 8), "unit")
