"""What every runtime in the catalogue must do. Each has one case here."""

import platform
from pathlib import Path

import pytest
import rigs

import compressnas
from compressnas import TargetError
from compressnas.devices.catalogue import RUNTIMES, missing_here
from compressnas.devices.opening import open_device
from compressnas.graph.builder import Builder, filler


def on_old_jetson(board):
    board.trtexec("8.2.1")
    return board.address("jetson-xavier-nx")


# For each runtime, its address on the test board, and the precisions that it must offer there.
CASES = {
    "onnxruntime": (lambda board: board.address(), {"fp32", "int8"}),
    "tensorrt": (on_old_jetson, {"fp32", "fp16", "int8"}),
    "openvino": (lambda board: board.address("openvino"), {"fp32", "int8"}),
    "ncnn": (lambda board: board.address("ncnn"), {"fp32"}),
}


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_self_test_passes(board, runtime):
    rigs.need(RUNTIMES[runtime].needs_gpu or not missing_here(runtime), runtime)
    address, precisions = CASES[runtime]
    (found,) = compressnas.targets(address(board), self_test=True)
    assert runtime in found["description"]
    assert precisions <= {row["precision"] for row in found["self_test"]}
    assert all(row["latency_ms"] > 0 and row["error"] < 0.1 for row in found["self_test"])
    assert board.left_nothing()


@pytest.mark.skipif(platform.machine() != "x86_64" or platform.system() != "Linux", reason="reads x86 flags")
@pytest.mark.parametrize(("runtime", "target"), [("onnxruntime", "local"), ("openvino", "openvino")])
def test_int8_saturates_on_x86_without_vnni(runtime, target):
    rigs.need(not missing_here(runtime), runtime)
    with open_device(target) as device:
        assert device.capabilities.saturates == ("vnni" not in Path("/proc/cpuinfo").read_text())


@pytest.mark.parametrize("runtime", ["openvino", "ncnn"])
def test_an_operator_that_cannot_be_converted_is_named_in_one_line(runtime, tmp_path):
    rigs.need(not missing_here(runtime), runtime)
    add = Builder()
    model = add.model(add("Det", add.input(filler(1, 2, 2))))
    with pytest.raises(TargetError, match=r"^[^\n]* cannot convert the operator Det\b[^\n]*$"):
        compressnas.export(model, tmp_path / "out", target=runtime)
    assert not (tmp_path / "out").exists()
