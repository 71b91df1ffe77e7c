"""trtexec is a stand-in here. Parsing and building are real, by tensorrt-rtx, which needs no GPU."""

import json
import subprocess
from contextlib import nullcontext
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
import rigs
from graphs import PATTERNS, Builder, ints

import compressnas
from compressnas import TargetError
from compressnas.core.measuring import run_here
from compressnas.core.model import load_model
from compressnas.devices import tensorrt_package, trtexec
from compressnas.devices.base import relative_error
from compressnas.devices.dialect import for_tensorrt
from compressnas.devices.opening import open_device
from compressnas.devices.tensorrt import Build
from compressnas.devices.tensorrt_package import build_engine
from compressnas.execution.network import Network
from compressnas.files import cache_folder
from compressnas.graph.storage import from_bytes
from compressnas.latency import profiling
from compressnas.precision.calibration import calibrate
from compressnas.precision.lower import lowered


def modern():
    b = Builder(opset=20)
    x = b.HardSwish(b.conv(b.input("image", ["batch", 3, 8, 8]), 3, 8, relu=False))
    x = b.LayerNormalization(b.Mish(x), b.weights(8, 8), b.weights(8, 8), axis=2)
    x = b.Add(b.Gelu(x), b.Reciprocal(b.Exp(b.Gelu(x, approximate="tanh"))))
    pooled = b.ReduceMean(x, ints(2, 3), keepdims=0)
    return b.model(scores=b.Reshape(pooled, b.Concat(b.Shape(x, end=1), ints(-1), axis=0), allowzero=1)), b


@pytest.mark.parametrize(("version", "opset"), [((8, 2, 1), 13), ((8, 5, 2), 17), ((10, 3, 0), 20)])
def test_rewriting_for_a_version_keeps_the_function(version, opset):
    proto, builder = modern()
    content, feed = for_tensorrt(from_bytes(proto.SerializeToString()), builder.feed(), version), builder.feed()
    onnx.checker.check_model(rewritten := onnx.load_from_string(content), full_check=True)
    assert rewritten.opset_import[0].version == opset
    assert relative_error(run_here(content)(feed), run_here(proto.SerializeToString())(feed)) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("name", ["resnet", "crnn", "modern"])
def test_every_precision_is_parsed_and_built(name, precision, tmp_path, monkeypatch):
    rigs.need(find_spec("tensorrt_rtx"), "tensorrt-rtx")
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    proto, builder = modern() if name == "modern" else PATTERNS[name]()
    loaded = load_model(proto, builder.samples(8))
    feed = loaded.feed
    content = lowered(loaded.model, precision, set(), calibrate(Network(loaded.model), [feed]), symmetric=True)
    assert ("QuantizeLinear" in {node.op_type for node in from_bytes(content).graph}) == (precision == "int8")
    assert relative_error(run_here(content, optimise=False)(feed), run_here(loaded.content)(feed)) < 0.1
    profile = {name: (array.shape,) * 3 for name, array in feed.items()}
    build = Build(name, for_tensorrt(from_bytes(content), feed, (11, 0)), precision, profile, {})
    assert len(build_engine(build, tmp_path / "timing")) > 1000


def lowered_pattern(name, precision):
    proto, builder = PATTERNS[name]()
    loaded = load_model(proto, builder.samples(8))
    calibration = calibrate(Network(loaded.model), [loaded.feed])
    return lowered(loaded.model, precision, set(), calibration, symmetric=True), loaded.feed


@pytest.mark.parametrize("name", ["resnet", "crnn"])
def test_old_versions_get_float_weights_and_unshared_pairs(name, tmp_path, monkeypatch):
    content, feed = lowered_pattern(name, "int8")
    rewritten = for_tensorrt(from_bytes(content), feed, (8, 4, 1))
    for node in from_bytes(rewritten).graph:
        if node.op_type == "DequantizeLinear":
            assert node.inputs[0].producer().op_type == "QuantizeLinear" and len(node.outputs[0].uses()) == 1
    np.testing.assert_array_equal(*(run_here(model, optimise=False)(feed)[0] for model in (rewritten, content)))
    rigs.need(find_spec("tensorrt_rtx"), "tensorrt-rtx")
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    profile = {name: (array.shape,) * 3 for name, array in feed.items()}
    assert len(build_engine(Build(name, rewritten, "int8", profile, {}), tmp_path / "timing")) > 1000


def test_old_versions_run_recurrent_layers_in_float32():
    content, feed = lowered_pattern("crnn", "fp16")
    rewritten = for_tensorrt(from_bytes(content), feed, (8, 2, 1))
    recurrent = [node for node in from_bytes(rewritten).graph if node.op_type in ("LSTM", "GRU")]
    assert {node.inputs[1].dtype.name for node in recurrent} == {"FLOAT"}
    assert relative_error(*(run_here(model, optimise=False)(feed) for model in (rewritten, content))) < 0.01


def test_tf32_is_left_on(tmp_path, monkeypatch):
    rigs.need(find_spec("tensorrt_rtx"), "tensorrt-rtx")
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    configs = []
    monkeypatch.setattr(
        "polygraphy.backend.trt.engine_bytes_from_network", lambda network, config, **_: configs.append(config) or b""
    )
    build_engine(Build("empty", b"", "fp32", {}, {}), tmp_path / "timing")
    assert configs[0].tf32


def test_the_gpu_is_the_one_that_cuda_uses(tmp_path, monkeypatch):
    (tmp_path / "driver.c").write_text("""#include <stdlib.h>
#include <string.h>
static int visible(void) { return atoi(getenv("CUDA_VISIBLE_DEVICES")); }
int cuInit(unsigned flags) { return visible() < 2 ? 0 : 100; }
int cuDeviceGet(int *device, int ordinal) { *device = visible() + ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, device ? "Second" : "First"); return 0; }
int cuDeviceGetAttribute(int *value, int key, int device) { *value = (key == 75 ? 7 : 5) + device; return 0; }""")
    subprocess.run(["cc", "-shared", "-fPIC", "driver.c", "-o", "driver.so"], cwd=tmp_path, check=True)
    monkeypatch.setattr(tensorrt_package, "CUDA_DRIVER", str(tmp_path / "driver.so"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert tensorrt_package.current_gpu() == ("Second", (8, 6))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with pytest.raises(TargetError, match="CUDA_VISIBLE_DEVICES"):
        tensorrt_package.current_gpu()


def test_only_the_copies_and_the_run_are_timed(monkeypatch):
    """On a scripted clock, Polygraphy's set-up takes 50 ms, a copy 1 and the run 4."""
    rigs.need(find_spec("polygraphy"), "polygraphy")
    spent_ms = []
    feed = {"x": np.zeros(4, np.float32)}
    runner = SimpleNamespace(
        infer=lambda feed: spent_ms.append(50) or {"y": np.zeros(2, np.float32)},
        device_input_buffers={"x": SimpleNamespace(ptr=1)},
        output_allocator=SimpleNamespace(buffers={"y": SimpleNamespace(ptr=2)}),
        context=SimpleNamespace(execute_async_v3=lambda stream: spent_ms.append(4) or True),
        stream=SimpleNamespace(ptr=3, synchronize=lambda: None),
    )
    monkeypatch.setattr("polygraphy.cuda.wrapper", lambda: SimpleNamespace(memcpy=lambda *_: spent_ms.append(1)))
    monkeypatch.setattr(tensorrt_package, "time", SimpleNamespace(perf_counter=lambda: sum(spent_ms) / 1000))
    package = SimpleNamespace(_runner=lambda build: nullcontext(runner))
    np.testing.assert_allclose(tensorrt_package.TensorRtPackage.times(package, None, feed, 0.1), 6)


@pytest.mark.parametrize("version", ["8.6.2", "10.16.0"])
def test_uint8_outputs_come_back_exactly(board, version):
    board.trtexec(version)
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        pixels (float[1, 256] x) => (float[1, 256] same, uint8[1, 256] y) { same = Relu(x) y = Cast<to=2>(x) }""")
    feed = {"x": np.arange(256, dtype=np.float32)[None]}
    with open_device(board.address("jetson-orin")) as device:
        same, narrowed = device.load(model.SerializeToString(), feed)(feed)
    assert narrowed.dtype == np.uint8 and narrowed.tolist() == same.tolist() == feed["x"].tolist()


def test_a_build_that_timed_out_does_not_run_on(board):
    board.trtexec("10.3.0", "hang")
    address = board.address("jetson-orin", build_timeout_s=4)
    with open_device(address) as device, pytest.raises(TargetError, match="did not answer"):
        device.time([profiling.reference()], 0)
    builder = int((board.folder / "builder.pid").read_text())
    rigs.wait_for(lambda: not psutil.pid_exists(builder))
    assert board.left_nothing()


@pytest.mark.parametrize("version", ["8.2.1", "8.5.2", "8.6.2", "10.3.0", "11.1.0"])
def test_export_brings_back_a_checked_engine(board, version, tmp_path):
    board.trtexec(version)
    proto, builder = modern()
    options = {"precision": "int8", "data": builder.samples(10), "min_fidelity": 0}
    options = options if version in ("8.2.1", "11.1.0") else {}
    result = compressnas.export(proto, tmp_path, target=board.address("jetson-orin"), **options)
    record = json.loads((tmp_path / "report.json").read_text())["engine"]
    assert result.status == "met" and result.latency_ms < 1000  # The warm-up rows of old versions are left out.
    assert (record["tensorrt"], record["compute_capability"]) == (version, "8.7")
    assert record["precision"] == options.get("precision", "fp32")
    assert (tmp_path / "model.engine").stat().st_size and board.left_nothing()


def test_compress_builds_few_engines_and_ships_one(board, digits, tmp_path):
    board.trtexec("8.4.1")
    options = {"speedup": 1.4, "levers": "width", "time_limit": "20s", "min_fidelity": 0}
    address = board.address("jetson-nano", checked_samples=4)
    result = compressnas.compress(digits / "model.onnx", digits / "samples.npz", tmp_path, target=address, **options)
    assert result.status == "met" and result.report["samples"]["verify"] == 4
    assert (tmp_path / "model.engine").read_bytes() == result.engine
    newest = max(cache_folder("timing").iterdir(), key=lambda path: path.stat().st_mtime)
    assert 5 <= newest.read_text().count("build") <= 16


def test_the_profile_spans_the_samples_and_tokens_are_narrowed(board):
    board.trtexec("8.5.2")
    b = Builder()
    proto = b.model(y=b.Gather(b.weights(9, 4), b.input("tokens:0", [1, "steps"], dtype=np.int64)))
    samples = {"tokens:0": [np.arange(length) for length in range(2, 10)]}
    record = compressnas.export(proto, target=board.address("jetson-xavier-nx"), data=samples).report["engine"]
    assert (record["shapes"]["tokens:0"]["min"], record["shapes"]["tokens:0"]["max"]) == ((1, 2), (1, 9))


@pytest.mark.parametrize(
    ("version", "fault", "cause"),
    [("10.3.0", "memory", "out of memory"), ("10.3.0", "outputs", "off the ONNX"), ("8.0.1", "", "older than 8.2")],
)
def test_faults_leave_no_engine(board, digits, tmp_path, version, fault, cause):
    board.trtexec(version, fault)
    with pytest.raises(TargetError, match=cause):
        compressnas.export(digits / "model.onnx", tmp_path / "out", target=board.address("jetson-orin"))
    assert not (tmp_path / "out").exists() and board.left_nothing()


def test_an_operator_that_the_version_lacks_is_named():
    b = Builder()
    model = from_bytes(b.model(y=b.Det(b.input("x", [1, 2, 2]))).SerializeToString())
    with pytest.raises(TargetError, match="TensorRT 10.3 lacks the operator Det"):
        for_tensorrt(model, b.feed(), (10, 3))


def test_names_and_numbers_that_are_not_json():
    line = ', { "name" : "say "hi" + \\Relu", "timeMs" : 2, "averageMs" : 1e-02, "medianMs" : 1, "percentage" : 5 }'
    assert trtexec.parse_layers(line) == [('say "hi" + \\Relu', 0.01)]
    text = '[\n  { "name" : "y"\n  , "dimensions" : "1x2"\n  , "values" : [ -nan, 3 ]\n  }\n]'
    np.testing.assert_array_equal(trtexec.parse_outputs(text)["y"], [[np.nan, 3]])
    assert trtexec.parse_version("&&&& RUNNING [TensorRT v101602] #") == (10, 16, 2)
