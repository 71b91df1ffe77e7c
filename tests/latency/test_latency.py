"""Timing statistics, tables and the predictor."""

import numpy as np
import pytest
from scipy.optimize import nnls
from scripted import IDENTITY, Scripted, conv

from compressnas.devices.agent import Sessions
from compressnas.devices.base import Kernel
from compressnas.devices.opening import open_device
from compressnas.latency import profiling, timing
from compressnas.latency.predictor import TERMS, Predictor, non_negative_fit
from compressnas.latency.table import Table, TableFile, read_table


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
