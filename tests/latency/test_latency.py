"""Timing statistics, tables and the predictor."""

import numpy as np
import pytest
from scipy.optimize import nnls
from scripted import IDENTITY, Scripted, conv

from compressnas.devices.agent import Sessions
from compressnas.devices.base import Kernel
from compressnas.devices.opening import open_device
from compressnas.devices.tensorrt import kernel_of
from compressnas.latency import profiling, timing
from compressnas.latency.predictor import TERMS, Predictor, non_negative_fit
from compressnas.latency.table import Table, TableFile, read_table


def staircase(signature):
    return 0.01 + 1e-7 * signature.positions * np.prod(np.ceil(np.array(signature[4:]) / 16) * 16)


def test_unmeasured_widths_follow_the_staircase_and_distant_layers_are_not_guessed(random):
    table = Table(identity=IDENTITY, width_steps={"convolution": 16})
    table.add(
        (layer, staircase(layer)) for layer in (conv(*(16 * random.integers(1, 12, 2)).tolist()) for _ in range(20))
    )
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
    kernels = [
        Kernel("x", 1, conversion=True),
        Kernel("@0@a", 2),
        Kernel("@0@a_dequantised", 4, conversion=True),
        Kernel("reorder", 8, conversion=True, serves_next=True),
        Kernel("Cast_@1@b_nchwc", 16),
        Kernel("transpose", 32),
        Kernel("@2@c", 64),
        Kernel("copy", 128),
    ]
    assert profiling.layer_times(kernels, [False, True, False]).tolist() == [1 + 2, 4 + 8 + 16 + 32, 64 + 128]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([("{ForeignNode[@0@a...@3@d]}", 4)], [1, 1, 1, 1]),
        ([("__myl_MulAdd_myl0_1", 1), ("__myl_Tra_myl0_2", 3)], [1, 1, 1, 1]),
        ([("@0@a", 5), ("__myl_MulAdd_myl2_1", 4), ("@3@d", 1)], [5, 2, 2, 1]),
        ([("@0@a", 5), ("{ForeignNode[weights...@2@c]}", 4), ("@3@d", 1)], [5, 2, 2, 1]),
        ([("{ForeignNode[@0@a...@2@c]}", 4), ("@1@b", 3), ("@3@d", 1)], [2, 3, 2, 1]),
        ([("@0@a + @0@relu + @1@pool", 4), ("@2@c", 3), ("@3@d", 1)], [2, 2, 3, 1]),
        ([("@0@a", 1), ("Reformatting CopyNode for Input Tensor 0 to @1@b", 2), ("@1@b", 3)], [1, 5, 0, 0]),
    ],
)
def test_a_fused_kernel_is_shared_among_its_layers(lines, expected):
    assert profiling.layer_times([kernel_of(*line) for line in lines], [False] * 4).tolist() == expected


def test_a_fused_kernel_is_shared_by_work():
    device = Scripted(lambda jobs: np.array([[10.0]]))
    device.profile = lambda *jobs: ([kernel_of("__myl_Conv_myl0_0", 7)], [device.time([job], 0) for job in jobs])
    signatures = [conv(8, 8), conv(8, 8)._replace(kind="Conv 1x1/1x1")]
    measured, _ = profiling.profile_variant(device, (b"", {}), signatures, [False] * 2)
    assert [ms for _, ms in measured] == pytest.approx([9, 1])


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


@pytest.mark.parametrize(("share", "slow_ms"), [(0.04, [9, 9]), (0.04, [9, 1]), (0.2, [9, 1.2])])
def test_a_tail_keeps_the_slow_runs_and_a_median_does_not(monkeypatch, random, share, slow_ms):
    """A run is slow by the clock, and by the processor too unless it was waiting for a neighbour."""
    monkeypatch.setattr(Sessions, "rounds", lambda *_: 1e6 * np.where(random.random((500, 1)) < share, slow_ms, 1.0))
    model, feed = profiling.reference()
    with open_device("local") as device:
        assert timing.tail(device, model, feed, 99).value == 9
        assert timing.measure(device, model, feed).value == 1
