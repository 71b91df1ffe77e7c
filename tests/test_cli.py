import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import PATTERNS

from compressnas.core import goals
from compressnas.core.model import load_model
from compressnas.precision.int8 import to_int8


def test_compress_ends_with_a_summary_and_its_status(command, tmp_path):
    status, out, _ = command("compress model.onnx --data samples.npz --out small --speedup 1.3 --time-limit 12s")
    assert status == 0 and "The goal is met" in out and "small/model.onnx" in out
    status, _, errors = command("compress model.onnx --data samples.npz --out small --budget 1us --time-limit 10s")
    assert status == 3 and "out of reach" in errors
    assert not (tmp_path / "small/model.onnx").exists() and (tmp_path / "small/previous/model.onnx").exists()


def test_profile_predict_and_measure(command):
    assert command("profile model.onnx --out table.json --levers width")[0] == 0
    for line in ("predict model.onnx --table table.json --json", "measure model.onnx --json"):
        status, out, _ = command(line)
        (row,) = json.loads(out)
        assert status == 0 and row["model"] == "model.onnx" and row["latency_ms"] > 0
    onnx.save(PATTERNS["crnn"]()[0], "crnn.onnx")
    status, _, errors = command("predict crnn.onnx --table table.json")
    assert status == 2 and "does not cover" in errors
    assert "was measured on" in command("profile model.onnx --out table.json --threads 2")[2]


def test_inspect_gives_reasons_and_shares(command):
    onnx.save(PATTERNS["operator_without_a_rule"]()[0], "lrn.onnx")
    status, out, _ = command("inspect lrn.onnx")
    assert status == 0 and "Widths that can shrink: 3" in out and "has no channel rule" in out
    found = json.loads(command("inspect lrn.onnx --json")[1])
    assert all(0 < part["latency_share"] < 1 for part in found["frozen"])


@pytest.fixture
def bad_files(digits, tmp_path):
    content, samples = (digits / "model.onnx").read_bytes(), dict(np.load(digits / "samples.npz"))
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "cut.onnx").write_bytes(content[: len(content) // 2])
    (tmp_path / "weights.pth").write_bytes(b"\x80\x04.")
    (tmp_path / "int8.onnx").write_bytes(to_int8(load_model(digits / "model.onnx").model, (), None, False))
    np.savez(tmp_path / "named.npz", picture=samples["image"])
    np.savez(tmp_path / "shuffled.npz", image=samples["image"], labels=samples["labels"][::-1])
    for folder, name in (("theirs", "notes.txt"), ("deployed", "model.onnx")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text("mine")


GOOD = "model.onnx --data samples.npz --speedup 2 --out out"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("model.onnx", "absent.onnx", "no model file"),
        ("model.onnx", "empty.onnx", "is empty"),
        ("model.onnx", "cut.onnx", "truncated"),
        ("model.onnx", "samples.npz", "not ONNX"),
        ("model.onnx", "weights.pth", "package.module:factory"),
        ("model.onnx", "int8.onnx", "pass the float model"),
        ("model.onnx", "no.such.module:make", "No module named"),
        ("samples.npz", "named.npz", "not the input 'image'"),
        ("samples.npz", "shuffled.npz", "near chance"),
        ("--speedup 2", "--budget 8", "no unit"),
        ("--speedup 2", "--speedup 1,5", "with a point"),
        ("--speedup 2", "--speedup 2 --budget 1ms", "give one"),
        ("--speedup 2", "", "no goal"),
        ("--out out", "--out .", "holds the input"),
        ("--out out", "--out theirs", "notes.txt"),
        ("--out out", "--out deployed", "not a result of ours"),
        ("--out out", "--out empty.onnx/out", "is a file"),
        ("--out out", "--out out --levers widht", "no lever 'widht'"),
        ("--out out", "--out out --target toaster", "no target 'toaster'"),
        ("--out out", "--out out --table named.npz", "not a latency table"),
        ("--out out", "--out out --shape 1x3x8x8", "does not fit"),
        ("--out out", "--out out --min-fidelity 90", "from 0 to 1"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(command, bad_files, tmp_path, old, new, cause):
    before = sorted(tmp_path.rglob("*"))
    status, out, errors = command(f"compress {GOOD.replace(old, new)}")
    assert (status, out) == (2, "")
    assert len(errors.splitlines()) == 1 and cause in errors
    assert sorted(tmp_path.rglob("*")) == before


def test_a_token_outside_the_vocabulary_is_found_before_any_work(command):
    proto, builder = PATTERNS["tied_language_model"]()
    tokens = builder.samples(40)["tokens"]
    tokens[33, 0, 5] = 100
    onnx.save(proto, "lm.onnx")
    np.save("tokens.npy", tokens)
    status, _, errors = command("compress lm.onnx --data tokens.npy --speedup 2 --out out")
    assert status == 2 and "check the samples" in errors


@pytest.mark.parametrize("text", ["8ms", "8 ms", " 8MS ", "0.008s", "8000us", "125fps"])
def test_budgets_as_people_type_them(text):
    assert goals.parse_budget(text) == pytest.approx(8)


def test_timing_a_model_does_not_import_torch(digits):
    script = "import sys, compressnas; compressnas.measure(sys.argv[1]); compressnas.export(sys.argv[1]); "
    script += (
        "compressnas.predict(sys.argv[1], table='amd-epyc-zen3'); assert not {'torch', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, digits / "model.onnx"], check=True)
