"""OpenVINO itself runs here. The files that we write are loaded without our device."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import rigs
from graphs import PATTERNS

import compressnas
from compressnas.core.measuring import run_here
from compressnas.core.model import load_model
from compressnas.devices.base import relative_error
from compressnas.devices.catalogue import missing_here
from compressnas.devices.opening import open_device
from compressnas.devices.openvino.agent import import_openvino
from compressnas.execution.network import Network
from compressnas.graph.builder import Builder, filler
from compressnas.latency import profiling
from compressnas.precision.calibration import calibrate
from compressnas.precision.lower import lowered


@pytest.fixture(autouse=True)
def _installed():
    rigs.need(not missing_here("openvino"), "openvino")


def run_files(folder, feed):
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    return list(import_openvino().Core().compile_model(folder / "model.xml", "CPU", settings)(feed).values())


@pytest.mark.parametrize(("name", "over_ssh"), [("resnet", True), ("dynamic_axes", False), ("stateful_lstm", False)])
def test_export_keeps_float32(board, name, over_ssh, tmp_path):
    proto, builder = PATTERNS[name]()
    target = board.address(runtime="openvino") if over_ssh else "openvino"
    assert compressnas.export(proto, tmp_path, target=target, data=builder.samples(8)).status == "met"
    feed = builder.feed()
    assert relative_error(run_files(tmp_path, feed), run_here(proto.SerializeToString())(feed)) < 1e-5
    assert json.loads((tmp_path / "report.json").read_text())["engine"]["precision"] == "fp32"


def test_compress_ships_files_that_keep_the_classes(digits, tmp_path):
    options = {"speedup": 1.2, "levers": "width,precision", "time_limit": "12s", "target": "openvino"}
    result = compressnas.compress(digits / "model.onnx", digits / "samples.npz", tmp_path, **options)
    assert result.status == "met" and result.report["target"]["runtime"].startswith("openvino")
    feed = {"image": np.load(digits / "samples.npz")["image"]}
    (ours,), (original,) = run_files(tmp_path, feed), run_here((digits / "model.onnx").read_bytes())(feed)
    assert (ours.argmax(1) == original.argmax(1)).mean() > 0.9


def test_an_int8_detector_ships_though_rounding_changes_its_boxes():
    proto, builder = PATTERNS["detector"]()
    loaded = load_model(proto, builder.samples(8))
    content = lowered(loaded.model, "int8", set(), calibrate(Network(loaded.model), [loaded.feed]), saturating=True)
    with open_device("openvino") as device:
        engine = device.engine(content, loaded.feed)
    assert engine.files.keys() == {"model.xml", "model.bin"} and engine.record["precision"] == "int8"


def test_the_profile_gives_each_layer_its_time():
    """The last kernel takes the name of the output, and so loses its tag."""
    add = Builder()
    x = add.input(filler(1, 16, 32, 32, fan=1))
    for outputs, inputs in ((16, 16), (128, 16), (128, 128)):
        x = add("Relu", add("Conv", x, filler(outputs, inputs, 3, 3), pads=[1] * 4))
    loaded = load_model(add.model(x))
    with open_device("openvino") as device:
        measured, _ = profiling.profile_model(device, loaded.model, loaded.layers, loaded.feed)
    assert len(measured) == 3 and all(ms > 0 for _, ms in measured)


def test_an_input_that_nothing_reads_is_taken():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        spare (float[2] unread, float[2] x) => (float[2] y) { y = Neg(x) }""")
    feed = {"unread": np.zeros(2, np.float32), "x": np.ones(2, np.float32)}
    with open_device("openvino") as device:
        assert device.load(model.SerializeToString(), feed)(feed)[0].tolist() == [-1, -1]


def test_its_telemetry_is_never_loaded(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('The telemetry was imported.')")
    script = f"import sys, compressnas; sys.path.insert(0, {str(tmp_path)!r}); compressnas.targets('openvino')"
    subprocess.run([sys.executable, "-c", script], check=True)
