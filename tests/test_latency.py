"""Tables and their arithmetic. The times here are test inputs, not measurements."""

import numpy as np
import pytest
from scipy.optimize import nnls

from compressnas.devices.agent import Sessions
from compressnas.devices.base import Identity, Kernel
from compressnas.devices.onnx_runtime import OnnxRuntime
from compressnas.devices.opening import open_device
from compressnas.latency import profiling, timing
from compressnas.latency.predictor import TERMS, Predictor, non_negative_fit
from compressnas.latency.table import Signature, Table, TableFile, read_table
from compressnas.pipeline.bench import Bench
from compressnas.pipeline.coverage import cover
from compressnas.pipeline.goals import Goal
from compressnas.pipeline.plan_latency import PlanLatency, PlanLayers
from compressnas.pipeline.planner import HIGHEST_LOAD, Planner
from compressnas.pipeline.plans import Plans, make_levers
from compressnas.pipeline.subject import load_subject

IDENTITY = Identity(device="test", runtime="none", threads=1)


def conv(inputs, outputs, positions=196):
    return Signature("Conv 3x3/1x1", "float", positions, positions, inputs, outputs)


def staircase(signature):
    return 0.01 + 1e-7 * signature.positions * np.prod(np.ceil(np.array(signature[4:]) / 16) * 16)


def test_unmeasured_widths_follow_the_staircase_and_distant_layers_are_not_guessed(random):
    table = Table(identity=IDENTITY, width_steps={"convolution": 16})
    table.add((own, staircase(own)) for own in (conv(*(16 * random.integers(1, 12, 2)).tolist()) for _ in range(20)))
    predictor = Predictor(table)
    for signature in (conv(33, 96), conv(48, 96), conv(49, 100), conv(128, 128, 400)):
        assert predictor.layer_ms(signature) == pytest.approx(staircase(signature), rel=0.03)
    assert predictor.layer_ms(conv(4096, 4096)) is None
    assert predictor.layer_ms(conv(64, 64)._replace(precision="int8")) is None


def test_the_non_negative_fit_agrees_with_scipy(random):
    for _ in range(50):
        design, target = random.normal(size=(12, TERMS)), random.normal(size=12)
        np.testing.assert_allclose(non_negative_fit(design, target), nnls(design, target)[0], atol=1e-8)


def test_two_runs_extend_one_table_and_repeats_give_a_spread(tmp_path):
    files = [TableFile(IDENTITY, tmp_path / "table.json") for _ in range(2)]
    for file, ms in zip(files * 2, (1.0, 2.0, 3.0, 6.0), strict=True):
        with file as table:
            table.add([(conv(8, 8), ms)])
    (entry,) = read_table(tmp_path / "table.json").entries
    assert entry == (conv(8, 8), 3.0, pytest.approx(np.std([1, 2, 3, 6]), abs=1e-5), 4)


def test_entries_are_scaled_against_drift():
    table = Table(identity=IDENTITY)
    profiling.record(table, [(conv(8, 8), 1.0)], reference_ms=0.5)
    profiling.record(table, [(conv(8, 16), 4.0)], reference_ms=1.0)
    assert [entry.ms for entry in table.entries] == [1, 2]
    profiling.record(table, [(conv(8, 24), 1.5)], reference_ms=0.25)
    assert [entry.ms for entry in table.entries] == [0.5, 1, 1.5]


def test_a_measurement_is_retaken_until_the_reference_is_quick_again():
    takes = iter([([], 1.4), ([], 1.3), ([], 1.05), ([], 0.9)])
    assert profiling.undisturbed(takes.__next__, Table(identity=IDENTITY, reference_ms=1))[1] == 1.05


def test_conversions_are_charged_to_the_layer_that_needs_them():
    names = ["x", "@0@a", "@0@a_dequantised", "r", "Cast_@1@b_nchwc", "t", "@2@c", "m"]
    operators = [
        "QuantizeLinear",
        "QLinearConv",
        "DequantizeLinear",
        "ReorderInput",
        "Conv",
        "Transpose",
        "QGemm",
        "Memcpy",
    ]
    kernels = [Kernel(*own, 2.0**index) for index, own in enumerate(zip(names, operators, strict=True))]
    assert profiling.layer_times(kernels, [False, True, False]).tolist() == [1 + 2, 4 + 8 + 16 + 32, 64 + 128]


class Scripted:
    """A device whose times are a function of the jobs."""

    def __init__(self, times):
        self.times, self.identity = times, IDENTITY

    def time(self, jobs, seconds):
        return self.times(jobs)


@pytest.mark.parametrize("step", [1, 8, 16])
def test_the_width_step_comes_from_the_measurements(step):
    def times(jobs):
        return np.array(
            [
                [
                    (-(-feed["@0@x0"].shape[1] // step) * step) ** 2 * (1.5 if feed["@0@x0"].shape[1] % step else 1)
                    for _, feed in jobs
                ]
            ]
            * 5
        )

    assert profiling.measure_width_step(Scripted(times), "convolution") == step


def test_disturbed_rounds_do_not_move_the_figure(random):
    def times(jobs):
        rounds = np.array([4.0, 2.0]) * random.normal(1, 0.01, (40, 2))
        rounds[:22, 1] += 9
        return rounds

    found = timing.compare(Scripted(times), b"", b"", {}, seconds=1, loads=3)
    assert found.speedup.low <= found.speedup.value <= found.speedup.high
    assert (found.speedup.value, found.latency_ms.value) == pytest.approx((2, 2), rel=0.01)


def test_a_neighbour_that_interrupts_the_long_runs_does_not_inflate_a_ratio(monkeypatch):
    """The original takes 4 ms. Mostly it waits for 4 more, and then refills its caches."""
    rounds = [[[8.4, 4.4], [1, 1]]] * 8 + [[[4, 4], [1, 1]]] * 2
    monkeypatch.setattr(Sessions, "rounds", lambda *_: 1e6 * np.array(rounds))
    model, feed = profiling.reference()
    with open_device("local") as device:
        assert timing.compare(device, model, model, feed, 0.1, loads=1).speedup.value == pytest.approx(4)


def test_an_unsteady_pass_gets_a_longer_look():
    ratios = iter([1.6, 2.05, 2.5, *[1.9] * 5])
    device = Scripted(lambda jobs: np.array([[next(ratios), 1.0]] * 9))
    assert Bench(device).compare(b"", b"", {}, Goal(speedup=2), 1).speedup.value == 1.9


@pytest.fixture(scope="module")
def latency(digits):
    subject, bench = load_subject(digits / "model.onnx"), Bench(open_device("local"))
    layers = PlanLayers(Plans(subject, make_levers(subject, ["width", "rank", "depth"], {"convolution": 8}, None)))
    cover(layers, bench.device, bench.file, seconds=60)
    return PlanLatency(layers, Predictor(bench.table)), bench


def test_a_covered_model_is_not_timed_again(latency, monkeypatch):
    function, bench = latency
    monkeypatch.delattr(OnnxRuntime, "profile")
    cover(function.layers, bench.device, TableFile(bench.device.identity), seconds=60)
    plans = function.layers.plans
    assert 0 < function.one(plans.everything.last) < function.one(plans.original)


@pytest.mark.parametrize("overhead", [-0.15, 0.25])
def test_the_correction_loop_reaches_a_budget_that_the_table_misjudges(latency, overhead):
    """This target takes as long as its model's file is large, which the table knows nothing of."""
    function, _ = latency
    plans = function.layers.plans
    device = Scripted(
        lambda jobs: np.array([[len(model) / len(plans.subject.content) + overhead for model, _ in jobs]] * 5)
    )
    planner, goal = Planner(function, np.indices(plans.amounts.shape)[1] ** 2.0, device, 1 + overhead), Goal(speedup=2)
    found = planner.corrected(planner.proposals(goal, 1)[0], goal, attempts=8)
    assert 0.85 <= goal.load(found.timing) <= HIGHEST_LOAD
