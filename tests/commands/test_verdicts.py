"""Whole commands on inputs that tempt them into a false verdict, or into dropping something in silence."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import PATTERNS
from PIL import Image

import compressnas
from compressnas.graph.runtime import open_session


def report():
    return json.loads(Path("out/report.json").read_text())


@pytest.mark.parametrize("form", ["one-hot", "label", "arr_1"])
def test_labels_in_any_usual_form_give_the_accuracy(command, form):
    images, labels = (np.load("samples.npz")[name][:100] for name in ("image", "labels"))
    if form == "arr_1":
        np.savez("few.npz", images, labels)
    else:
        np.savez("few.npz", image=images, **{"label": labels} if form == "label" else {"labels": np.eye(10)[labels]})
    assert command("compress model.onnx --data few.npz --budget 1s --out out")[0] == 0
    assert report()["metric"]["original"] >= 90


def test_a_missing_class_folder_does_not_shift_the_labels(command):
    samples = np.load("samples.npz")
    for index, (image, label) in enumerate(zip(samples["image"][:100], samples["labels"], strict=False)):
        if label != 5:
            (folder := Path("images", "abcdefghij"[label])).mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * image[0]).astype(np.uint8)).save(folder / f"{index}.png")
    status, _, errors = command("compress model.onnx --data images --preprocess unit --budget 1s --out out")
    assert status == 0 and report()["metric"] is None and "9 folders for 10 classes" in errors


def test_labels_that_fit_no_output_are_named(command):
    np.savez("odd.npz", image=np.load("samples.npz")["image"][:40], labels=np.zeros((40, 3, 7)))
    assert (
        "The labels, of shape [3, 7], are not used"
        in command("compress model.onnx --data odd.npz --budget 1s --out out")[2]
    )


def test_an_output_of_class_names_is_kept_and_judged(command):
    model = onnx.load("model.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([*"abcdefghij"], object), "names"))
    model.graph.node.append(onnx.helper.make_node("ArgMax", [model.graph.output[0].name], ["best"], axis=1, keepdims=0))
    model.graph.node.append(onnx.helper.make_node("Gather", ["names", "best"], ["name"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("name", onnx.TensorProto.STRING, ["batch"]))
    onnx.save(model, "named.onnx")
    assert command("export named.onnx --precision int8 --data samples.npz --out out --confidence 0.95")[0] == 0
    assert [(output["kind"], output["bound"] > 0.9) for output in report()["outputs"]] == [("classes", True)] * 2
    assert report()["confidence"] == 0.95 and report()["samples"]["verify"] > 500  # Nothing was trained on them.
    samples = np.load("samples.npz")
    names = open_session(Path("out/model.onnx").read_bytes()).run(["name"], {"image": samples["image"]})[0]
    assert np.mean(names == np.array([*"abcdefghij"])[samples["labels"]]) > 0.95


def test_export_answers_to_the_same_verifier(command):
    np.save("few.npy", np.load("samples.npz")["image"][:20])
    status, _, errors = command("export model.onnx --precision int8 --data few.npy --out out")
    assert status == 3 and f"about {report()['samples_needed']} independent samples" in errors
    assert Path("out/closest.onnx").exists() and not Path("out/model.onnx").exists()


def test_export_calibrates_on_the_states_that_the_model_reaches(monkeypatch):
    proto, builder = PATTERNS["stateful_lstm"]()
    feeds = []
    monkeypatch.setattr("compressnas.compression.lowering.calibrate", lambda _, given, heads: feeds.extend(given))
    compressnas.export(proto, precision="int8", data=builder.samples(24)["frames"], min_fidelity=0)
    assert any(feed["a"].any() for feed in feeds)


def test_inspect_shows_each_outputs_kind_and_takes_another(command):
    name = onnx.load("model.onnx").graph.output[0].name
    assert f"'{name}' (classes)" in command("inspect model.onnx --data samples.npz")[1]
    found = json.loads(command(f"inspect model.onnx --outputs {name}=regression --json")[1])
    assert found["outputs"] == [{"name": name, "kind": "regression"}]


def test_running_out_of_memory_gets_one_line(command, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr("compressnas.core.model.open_session", exhausted)
    status, _, errors = command("measure model.onnx")
    assert status == 2 and errors.startswith("Error: there is not enough memory") and len(errors.splitlines()) == 1


def test_compare_judges_any_model_on_all_the_samples(command):
    model = onnx.load("model.onnx")
    last = next(tensor for tensor in model.graph.initializer if list(tensor.dims) == [10])
    last.CopyFrom(onnx.numpy_helper.from_array(np.float32([0] * 9 + [-1000]), last.name))
    onnx.save(model, "no_nines.onnx")
    status, out, _ = command("compare model.onnx no_nines.onnx --data samples.npz --json")
    found = json.loads(out)
    assert (status, found["status"], found["samples"]["verify"]) == (0, "missed", 797)
    assert 8 < found["metric"]["original"] - found["metric"]["result"] < 12 and found["speedup"] > 0
    assert command("compare model.onnx no_nines.onnx --data samples.npz --max-drop 1")[0] == 3
    onnx.save(PATTERNS["crnn"]()[0], "crnn.onnx")
    assert command("compare model.onnx crnn.onnx --data samples.npz")[0] == 2
