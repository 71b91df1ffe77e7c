import gzip
import itertools
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import own_space
import pytest
import rigs
import torch

import compressnas
from compressnas import InputError
from compressnas.core.clock import Clock
from compressnas.core.goals import Goal
from compressnas.core.measuring import run_here
from compressnas.nas.dataset import SearchDataset
from compressnas.nas.latency import SpaceLatency
from compressnas.nas.train import train_winner
from compressnas.nas.winner import WinnerSelection
from compressnas.scoring.stages import stage_names, surest
from compressnas.scoring.training import held_out
from compressnas.scoring.workers import DIED, _RayTask
from compressnas.spaces.nb201 import Nb201
from compressnas.spaces.parts import conv_bn, relu_conv_bn

IMPORTABLE = os.pathsep.join(str(Path(module.__file__).parent.parent) for module in (rigs, compressnas))
SMALL = {"strategy": "evolution", "evaluations": 24, "steps": 60, "epochs": 0, "device": "cpu"}


def test_rmi_search_to_a_trained_verified_model(digits, command):
    line = "search --space nb201 --data samples.npz --teacher model.onnx --out found --evaluations 6 --steps 8"
    status, out, _ = command(f"{line} --budget 20ms --epochs 5 --min-fidelity 0.5 --time-limit 40s")
    report = json.loads(Path("found/report.json").read_text())
    assert status == 0 and report["status"] == "met" and report["latency_ms"] <= 20
    assert Nb201().parse(report["architecture"]).shape == (6,) and report["search"]["evaluations"] <= 6
    model, teacher, samples = onnx.load("found/model.onnx"), onnx.load("model.onnx"), np.load("samples.npz")
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == [
        value.name for value in (*teacher.graph.input, *teacher.graph.output)
    ]
    scores = run_here(model.SerializeToString())({"image": samples["image"]})[0]
    assert np.mean(scores.argmax(1) == samples["labels"]) > 0.6


def test_the_leaders_are_ranked_again_at_full_depth(digits, monkeypatch, tmp_path):
    """Shallow, the widest cell leads. At full depth, only one with a residual edge trains."""

    class Pool(list):
        """Workers that score by rule."""

        timeout = 1

        def score(self, plans, record):
            for plan in plans:
                residual = (plan[3] == 1) * (0.5 if self[0].shallow else 10)
                record(plan, {"score": float((plan == 3).sum() + residual), "seconds": 0.0})

    monkeypatch.setenv("COMPRESSNAS_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "compressnas.commands.search.open_workers", lambda evaluator, **_: nullcontext(Pool([evaluator]))
    )
    options = {"data": digits / "samples.npz", "teacher": digits / "model.onnx", "steps": 2, "epochs": 0}
    report = compressnas.search("nb201", strategy="evolution", evaluations=400, **options).report
    assert Nb201().parse(report["search"]["best_observed"]["architecture"]).tolist() == [3] * 6
    assert Nb201().parse(report["architecture"]).tolist() == [3, 3, 3, 1, 3, 3]


def test_leaders_that_miss_on_the_target_give_way(monkeypatch):
    """T flatters the first two plans, and learns from timing them."""
    space = own_space.sound
    latency, plans = SpaceLatency(space, None, None), np.array([[9, 3, 0], [8, 3, 0], [2, 1, 0], [0, 0, 0]])
    latency.learn(plans.tolist(), [0.9, 0.9, 0.5, 0.2])
    monkeypatch.setattr(WinnerSelection, "_ms", lambda self, plan: 0.2 + 0.15 * plan[0])
    finals = WinnerSelection(space, None, None, latency, Goal(budget_ms=1), Clock(60, False), None, None)
    plan, ms = finals.winner(plans[:3], plans[3])
    assert (plan.tolist(), ms) == ([2, 1, 0], 0.5) and latency(plans[:1]) > 1


def test_a_winner_that_diverges_at_once_is_not_shipped_untrained(digits):
    dataset = SearchDataset(digits / "samples.npz", None, {}, None, None, 0, torch.device("cpu"))
    network = own_space.build(dataset.task, 8, 0, None)
    torch.nn.init.constant_(network[1].weight, float("nan"))
    with pytest.raises(InputError, match="diverged"):
        train_winner(dataset, network, 2)


def test_a_deep_winner_without_residual_edges_learns(digits):
    dataset = SearchDataset(digits / "samples.npz", None, {}, None, None, 0, torch.device("cpu"))
    torch.manual_seed(0)
    layers = [conv_bn(1, 16, 3), *(relu_conv_bn(16, 16, 3) for _ in range(20)), torch.nn.ReLU(), torch.nn.Flatten()]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(16 * 64, 10))
    train_winner(dataset, network, 2)
    assert held_out(network, dataset.labelled(dataset.samples.verify), dataset.device)[0] > 75


def test_a_disturbed_probe_barely_moves_the_fit():
    latency, plans = (
        SpaceLatency(space := compressnas.Widths(None, [8], [256]), None, None),
        np.arange(0, 32, 2)[:, None],
    )
    true = 1 + space.widths(plans)[:, 0] / 100
    latency.learn(plans.tolist(), (true * np.where(np.arange(16) % 5 == 2, 1.8, 1)).tolist())
    np.testing.assert_allclose(latency(plans), true, rtol=0.04)


def test_the_fastest_scored_plan_comes_before_the_fastest_of_the_space(monkeypatch):
    latency, plans = SpaceLatency(own_space.sound, None, None), np.array([[9, 3, 0], [2, 1, 0], [0, 0, 0]])
    latency.learn(plans.tolist(), [0.9, 0.8, 0.2])
    monkeypatch.setattr(WinnerSelection, "_ms", lambda self, plan: {9: 2, 2: 0.99, 0: 0.2}[plan[0]])
    finals = WinnerSelection(own_space.sound, None, None, latency, Goal(budget_ms=1), Clock(60, False), None, None)
    assert finals.winner(plans[:2], plans[2])[0].tolist() == [2, 1, 0]


@pytest.mark.parametrize("taught", [False, True])
def test_a_network_that_learns_nothing_is_no_success(digits, tmp_path, taught):
    def blind(task, width):
        layers = torch.nn.Flatten(), torch.nn.Hardtanh(-2, -1), torch.nn.Linear(64, task.classes)
        return torch.nn.Sequential(torch.nn.ReLU(), *layers)

    options = {"data": digits / "samples.npz", "teacher": digits / "model.onnx" if taught else None, "epochs": 1}
    result = compressnas.search(compressnas.Choices(blind, width=[1]), tmp_path, score=lambda _: 1, **options)
    assert result.status == "missed" and result.fidelity < 0.01 and "below --min-fidelity" in result.report["message"]
    assert (tmp_path / "closest.onnx").exists() and not (tmp_path / "model.onnx").exists()


def test_the_teachers_stages_and_surest_samples(digits):
    images = np.load(digits / "samples.npz")["image"]
    teacher = SearchDataset(images, digits / "model.onnx", {}, None, None, 0, torch.device("cpu")).teacher
    assert [teacher.seen.shapes[name][1:] for name in stage_names(teacher)] == [(48, 8, 8), (96, 4, 4)]
    confidence = (
        torch.from_numpy(run_here((digits / "model.onnx").read_bytes())({"image": images})[0]).softmax(1).amax(1)
    )
    chosen = surest(teacher, 8, 0)
    assert set(chosen) <= set(teacher.samples.fit) and confidence[chosen].min() > confidence.quantile(0.8)


def test_failed_candidates_are_recorded_and_the_search_goes_on(digits):
    options = {"data": digits / "samples.npz", "strategy": "random", "steps": 5, "epochs": 0, "workers": 2}
    errors = set()
    for space in (own_space.faulty, own_space.fatal):
        report = compressnas.search(space, candidate_timeout="5s", **options).report
        assert report["status"] == "predicted" and report["architecture"].endswith("fault=None")
        errors |= {trial.get("error") for trial in report["trials"]}
    assert errors == {None, "no such network", "it timed out", "its process died, perhaps for lack of memory"}


@pytest.fixture(scope="module")
def undisturbed(digits):
    return compressnas.search(own_space.sound, data=digits / "samples.npz", **SMALL).report


def test_a_killed_search_resumes_and_ends_the_same(digits, undisturbed, tmp_path):
    line = [sys.executable, "-m", "compressnas", "search", "--space", "own_space:sound", "--out", tmp_path / "out"]
    line += ["--data", digits / "samples.npz", *(f"--{name}={value}" for name, value in SMALL.items())]
    environment = os.environ | {"COMPRESSNAS_CACHE": str(tmp_path), "PYTHONPATH": IMPORTABLE}

    def scored():
        return sum(path.read_text().count("architecture") for path in tmp_path.glob("journals/*"))

    with rigs.running(line, env=environment, start_new_session=True) as run:
        rigs.wait_for(lambda: scored() >= 5, 90)
        os.killpg(run.pid, 9)
    (journal,) = tmp_path.glob("journals/*")
    journal.write_bytes(journal.read_bytes()[:-9])  # As if it died while writing.
    subprocess.run(line, env=environment, check=True)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["trials"], report["architecture"]) == (undisturbed["trials"], undisturbed["architecture"])
    assert scored() <= 25 and sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "report.html",
        "report.json",
    ]
    assert report["latency_ms"] is report["fidelity"] is None


@pytest.fixture(scope="module")
def on_ray(digits, tmp_path_factory):
    rigs.need(find_spec("ray"), "ray")
    rigs.need_isolation()
    cache = str(tmp_path_factory.mktemp("ray"))
    environment = os.environ | {"COMPRESSNAS_CACHE": cache, "PYTHONPATH": IMPORTABLE, "RAY_USAGE_STATS_ENABLED": "0"}
    line = [sys.executable, "-m", "rigs.ray_cluster", digits / "samples.npz", json.dumps(SMALL)]
    done = subprocess.run([*rigs.ISOLATED, *line], env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_two_ray_nodes_with_one_killed_give_the_same_result(on_ray, undisturbed):
    assert on_ray["trials"] == undisturbed["trials"]


def test_a_ray_client_outside_the_cluster_scores_on_a_gpu_worker_that_stays(on_ray):
    first, *later = on_ray["processes"]
    assert first and later == [first] * 2


def test_a_candidate_that_ray_kills_for_its_memory_fails_alone(monkeypatch):
    rigs.need(find_spec("ray"), "ray")
    import ray

    def killed(task, timeout):
        raise ray.exceptions.OutOfMemoryError("The node is low on memory.")

    monkeypatch.setattr(ray, "remote", lambda **_: lambda function: SimpleNamespace(remote=lambda *_: None))
    monkeypatch.setattr(ray, "get", killed)
    assert _RayTask(None, 1, 0)(np.zeros(3, int))["error"] == DIED


def test_widths_of_a_users_network_by_a_users_score():
    def build(widths):
        return torch.nn.Sequential(
            torch.nn.Linear(256, widths[0]), torch.nn.Linear(*widths), torch.nn.Linear(widths[1], 4)
        )

    def score(network):
        return np.log(network[1].in_features) + np.log(network[1].out_features)

    space, options = compressnas.Widths(build, [64, 64], [512, 512]), {"score": score, "shape": [8, 256], "workers": 1}
    report = compressnas.search(space, min_score=2 * np.log(128), **options).report
    widths = json.loads(report["architecture"])
    assert 128**2 <= np.prod(widths) <= 192**2 and "share_not_submodular" in report["search"]["quality_curvature"]
    missed = compressnas.search(space, budget="0.1us", **options)
    assert missed.status == "missed" and "least latency" in missed.report["message"]


def test_a_recurrent_cell_from_a_text_file(command, random):
    words = random.choice(["the ", "quick ", "brown ", "fox\r\n", "jumps ", "over ", "lazy ", "dog. "], 1400)
    Path("text.txt").write_bytes(b"\xef\xbb\xbf" + "".join(words).encode())
    line = (
        "search --space rnn-cell --data text.txt --out cell --strategy reinforce --evaluations 4 --steps 3 --epochs 4"
    )
    assert command(line)[0] == 0
    model = onnx.load("cell/model.onnx")
    assert {entry.key: entry.value for entry in model.metadata_props}["vocabulary"] == " .abcdefghijklmnopqrstuvwxyz"
    assert run_here(model.SerializeToString())({"input": np.ones((2, 7), np.int64)})[0].shape == (2, 7, 28)


@pytest.fixture
def table(command):
    """Made-up records for a part of NAS-Bench-201."""
    plans = np.array(list(itertools.product([0, 1, 3], repeat=6)))
    rows = [f"{Nb201().describe(plan)},{(plan == 3).sum() + plan[3] / 8},{1.5 + plan.sum()},secret" for plan in plans]
    text = "\n".join(["arch,score,ms,test", *rows]) + "\n"
    Path("table.csv.gz").write_bytes(gzip.compress(text.encode()))
    Path("saved.csv").write_bytes(
        b"\xef\xbb\xbf"
        + (text.replace(",", ";").replace(".", ",").title().lower() + ";;;\n").replace("\n", "\r\n").encode()
    )
    Path("odd.csv").write_text(text.replace("none", "nothing", 1))
    return "search --space nb201 --out found --score-column score --latency-column ms --evaluations 90 --benchmark"


def test_a_benchmark_needs_no_data_and_a_spreadsheets_copy_reads_the_same(command, table):
    reports = []
    for name in ("table.csv.gz", "saved.csv"):
        assert command(f"{table} {name} --budget 11ms")[0] == 0
        reports.append(json.loads(Path("found/report.json").read_text()))
    assert reports[0]["trials"] == reports[1]["trials"] and all(
        trial["latency_ms"] <= 11 for trial in reports[0]["trials"]
    )
    assert reports[0]["search"]["winner_score"] == 3.375 and reports[0]["predicted_ms"] <= 11
    change = {(swap["from"], swap["to"]): swap["change"] for swap in reports[0]["landscape"]["replacements"]}
    assert change["nor_conv_3x3", "none"] == pytest.approx(-1 - 3 / 8 / 6)
    status, _, errors = command(f"{table} saved.csv --budget 1ms")
    assert status == 3 and "least latency found is 1.5 ms" in errors


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("odd.csv", "Line 2 of odd.csv has the unknown architecture"),
        ("saved.csv --time-column hours", "no column 'hours'"),
        ("saved.csv --params-column test", "'secret' for test"),
        ("absent.csv", "Cannot read absent.csv"),
        ("saved.csv --strategy ratio-greedy", "is for widths"),
        ("saved.csv --epochs 1", "no samples"),
        ("saved.csv --evaluations 0", "1 or more"),
    ],
)
def test_bad_searches_are_named(command, table, rest, cause):
    status, _, errors = command(f"{table} {rest}")
    assert status == 2 and cause in errors and not Path("found").exists()


def test_a_space_says_what_it_cannot_take(digits):
    with pytest.raises(InputError, match="tokens"):
        compressnas.search("rnn-cell", data=digits / "samples.npz")


@pytest.mark.parametrize("strategy", ["rmi", "ratio-greedy", "double-greedy"])
def test_compress_by_another_strategy(digits, strategy):
    options = {"speedup": 1.5, "levers": "width,rank", "strategy": strategy, "time_limit": "14s"}
    result = compressnas.compress(digits / "model.onnx", digits / "samples.npz", **options)
    assert result.status == "met" and f"Searching by {strategy}" in result.report["seconds"]
