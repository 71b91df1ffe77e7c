"""The main job on a trained model, through real ONNX Runtime, and the four promises."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from graphs import PATTERNS

import compressnas
from compressnas.compression.goal_runs import LatencyGoalRun
from compressnas.core.measuring import Measurer
from compressnas.core.verifier import Verifier
from compressnas.devices.onnx_runtime import OnnxRuntime
from compressnas.graph.runtime import open_session
from compressnas.latency.timing import Estimate
from compressnas.training.teacher import Teacher

QUICK = {"time_limit": "12s"}


def compress(digits, out=None, **options):
    return compressnas.compress(digits / "model.onnx", digits / "samples.npz", out, **QUICK | options)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def watched(digits, tmp_path_factory):
    """One run on a model with metadata, and every model that the target timed and ran during it."""
    folder = tmp_path_factory.mktemp("watched")
    model = onnx.load(digits / "model.onnx")
    onnx.helper.set_model_props(model, {"classes": "0123456789"})
    model.doc_string = "Reads digits."
    onnx.save(model, folder / "model.onnx")
    shutil.copy(digits / "samples.npz", folder)
    timed, ran, time, load = [], [], OnnxRuntime.time, OnnxRuntime.load
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            OnnxRuntime, "time", lambda self, jobs, s: timed.extend(m for m, _ in jobs) or time(self, jobs, s)
        )
        patch.setattr(OnnxRuntime, "load", lambda self, model, feed: ran.append(model) or load(self, model, feed))
        result = compress(folder, folder / "small", speedup=1.5, levers="width,depth,rank")
    assert (folder / "model.onnx").read_bytes() == model.SerializeToString()
    return result, model, timed, ran


def test_the_result_is_a_drop_in_replacement(watched, digits):
    result, before, *_ = watched
    after = onnx.load(result.path)
    onnx.checker.check_model(after, full_check=True)
    for field in ("ir_version", "metadata_props", "doc_string"):
        assert getattr(after, field) == getattr(before, field)
    opsets = [[(opset.domain, opset.version) for opset in model.opset_import] for model in (before, after)]
    assert opsets[0] == opsets[1]
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    assert {node.domain for node in after.graph.node} == {""}
    samples = np.load(digits / "samples.npz")
    scores = open_session(result.path.read_bytes()).run(None, {"image": samples["image"]})[0]
    assert np.mean(scores.argmax(1) == samples["labels"]) > 0.95


def test_met_means_that_this_very_file_was_timed_and_run_on_the_target(watched):
    result, _, timed, ran = watched
    assert result.status == "met"
    assert timed[-1] == ran[-1] == result.path.read_bytes()
    report = json.loads((result.folder / "report.json").read_text())
    assert report == result.report
    assert report["speedup"] >= 1.5 and report["fidelity"] >= 0.9 and report["predicted_ms"] > 0
    assert report["latency_interval_ms"][0] <= report["latency_ms"] <= report["latency_interval_ms"][1]
    assert report["metric"]["name"] == "top-1 accuracy" and report["changes"]


def test_the_result_is_a_trainable_module_that_exports_again(watched, digits):
    result, images = watched[0], np.load(digits / "samples.npz")["image"][:4]
    module = result.module()
    scores = module(torch.from_numpy(images))
    np.testing.assert_allclose(scores.detach(), open_session(result.content).run(None, {"image": images})[0], atol=1e-3)
    scores.square().mean().backward()
    torch.optim.SGD(module.parameters(), 1e-4).step()
    trained = module.eval()(torch.from_numpy(images)).detach()
    assert trained.square().mean() < scores.square().mean()
    exported = torch.onnx.export(module, (torch.from_numpy(images),), input_names=["image"], verbose=False)
    again = open_session(exported.model_proto.SerializeToString()).run(None, {"image": images})[0]
    np.testing.assert_allclose(again, trained, atol=1e-3)


def test_nothing_that_prices_fits_or_chooses_reads_a_verifying_sample(digits, monkeypatch):
    batches, read, teachers = Teacher.batches, set(), set()

    def noted(teacher, indices, size=None):
        teachers.add(teacher)
        read.update(indices := list(indices))
        return batches(teacher, indices, size)

    monkeypatch.setattr(Teacher, "batches", noted)
    compress(digits, speedup=2, levers="width,precision")
    (samples,) = {teacher.samples for teacher in teachers}
    assert read.issuperset(samples.fit[:32]) and read.isdisjoint(samples.verify)


def test_a_file_that_proves_slower_than_its_plan_is_trimmed_not_made_anew(digits, monkeypatch):
    compare, timed = Measurer.compare, []

    def slow_at_first(measurer, original, model, *rest):
        timed.append(model)
        times = compare(measurer, original, model, *rest)
        return replace(times, speedup=Estimate(1.4, 1.4, 1.4)) if len(timed) == 1 else times

    best, pursued = LatencyGoalRun.best, []
    monkeypatch.setattr(Measurer, "compare", slow_at_first)
    monkeypatch.setattr(LatencyGoalRun, "best", lambda *given: pursued.append(given) or best(*given))
    quality, judged = Verifier._quality, set()
    monkeypatch.setattr(Verifier, "_quality", lambda self, file: judged.add(file.content) or quality(self, file))
    result = compress(digits, speedup=1.5, levers="width")
    assert result.status == "met" and len(timed[-1]) < len(timed[0]) and len(pursued) == 1
    assert judged == {timed[-1]}  # The verifying samples are spent on the last file alone.


def test_with_a_table_and_no_device_everything_is_said_to_be_predicted(digits, tmp_path, monkeypatch):
    path = compressnas.profile(digits / "model.onnx", out=tmp_path / "table.json", levers="width")
    table = json.loads(path.read_text())
    table["identity"]["device"] = "a colleague's machine"
    path.write_text(json.dumps(table))
    monkeypatch.setattr(OnnxRuntime, "time", None)
    result = compress(digits, tmp_path / "out", speedup=1.5, table=path)
    assert (result.status, result.latency_ms) == ("predicted", None)
    assert "predicted" in result.report["message"] and "not measured" in result.report["message"]
    assert result.report["target"]["device"] == "a colleague's machine"
    assert compressnas.predict(result.path, table=path)[0]["latency_ms"] == pytest.approx(
        result.report["predicted_ms"], rel=0.1
    )


def test_a_budget_below_the_cheapest_plan_is_a_miss_that_names_the_reachable_latency(digits, tmp_path):
    result = compress(digits, tmp_path, budget="1us", min_fidelity=0)
    assert (result.status, result.path) == ("missed", None)
    assert names(tmp_path) == ["closest.onnx", "report.html", "report.json"]
    assert f"reachable latency is {result.latency_ms:.3g} ms" in result.report["message"]


def test_fast_but_broken_is_a_miss(tmp_path):
    proto, builder = PATTERNS["gated_signal"]()  # Random weights on noise leave nothing to spare.
    result = compressnas.compress(proto, builder.samples(32), tmp_path, speedup=3, levers="width", **QUICK)
    assert result.speedup >= 3 and result.fidelity < 0.9
    assert names(tmp_path) == ["closest.onnx", "report.html", "report.json"]
    assert "--min-fidelity 0.9" in result.report["message"]
    assert 1 <= result.report["allowed_speedup"] < 3 and "the floor allows" in result.report["message"]


def test_a_model_that_meets_its_goal_comes_back_unchanged_and_earlier_results_are_kept(digits, tmp_path):
    first = compress(digits, tmp_path, budget="5s")
    assert (first.status, first.speedup, first.fidelity) == ("met", 1, 1)
    assert first.path.read_bytes() == (digits / "model.onnx").read_bytes()
    compress(digits, tmp_path, budget="4s")
    assert names(tmp_path) == ["model.onnx", "previous", "report.html", "report.json"]
    assert json.loads((tmp_path / "previous/report.json").read_text()) == first.report


def test_a_failure_while_writing_leaves_the_earlier_result_whole(digits, tmp_path, monkeypatch):
    first = compress(digits, tmp_path, budget="5s")

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_text", full_disk)
    with pytest.raises(compressnas.InputError, match="No space left"):
        compress(digits, tmp_path, budget="4s")
    assert names(tmp_path) == ["model.onnx", "report.html", "report.json"]
    assert json.loads((tmp_path / "report.json").read_text()) == first.report


def test_several_goals_give_a_curve(digits, tmp_path):
    results = compress(digits, tmp_path, speedup="2,3", time_limit="25s")
    assert names(tmp_path) == ["2x", "3x", "report.html", "report.json"]
    assert [result.path for result in results] == [tmp_path / "2x/model.onnx", tmp_path / "3x/model.onnx"]
    curve = json.loads((tmp_path / "report.json").read_text())["curve"]
    assert [point["speedup"] for point in curve] == [result.speedup for result in results]


def test_max_drop_gives_a_smaller_model_within_the_loss(digits):
    samples = np.load(digits / "samples.npz")
    given = {name: array[:500] for name, array in samples.items()}
    result = compressnas.compress(digits / "model.onnx", given, max_drop=3, time_limit="20s")
    fresh = [
        100
        * np.mean(
            open_session(content).run(None, {"image": samples["image"][500:]})[0].argmax(1) == samples["labels"][500:]
        )
        for content in ((digits / "model.onnx").read_bytes(), result.content)
    ]
    assert fresh[0] - fresh[1] <= 3
    metric = result.report["metric"]
    assert result.status == "met" and result.report["changes"]
    assert metric["original"] - metric["result"] <= 3


def test_frozen_parts_that_put_the_goal_out_of_reach_are_named():
    _, b = PATTERNS["resnet"]()
    b.nodes, b.constants = [], []
    model = b.model(out=b.LRN(b.LRN(b.conv("image", 3, 64), size=3), size=5))
    result = compressnas.compress(model, b.samples(16), speedup=2, min_fidelity=0, **QUICK)
    assert result.status == "missed"
    assert "LRN has no channel rule" in result.report["message"]


def test_a_state_that_the_caller_holds_keeps_its_shape():
    proto, builder = PATTERNS["stateful_lstm"]()
    frames = builder.samples(64)["frames"]
    result = compressnas.compress(proto, frames, speedup=1.5, levers="width", min_fidelity=0, **QUICK)
    assert result.status == "met" and "keeps its shape" in result.report["interface_changes"][0]
    assert [x.shape for x in open_session(result.content).run(None, builder.feed())] == [
        (1, 8, 3),
        (1, 1, 160),
        (1, 1, 160),
    ]


def test_weights_in_a_side_file_come_back_as_one_file(digits, tmp_path):
    onnx.save(onnx.load(digits / "model.onnx"), tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    result = compressnas.compress(tmp_path / "m.onnx", digits / "samples.npz", tmp_path / "out", budget="5s")
    (tmp_path / "m.onnx.data").unlink()
    assert open_session(result.path.read_bytes()).run(None, {"image": np.zeros((1, 1, 8, 8), np.float32)})[0].shape == (
        1,
        10,
    )
    with pytest.raises(compressnas.InputError, match="with its weights"):
        compressnas.measure(tmp_path / "m.onnx")
