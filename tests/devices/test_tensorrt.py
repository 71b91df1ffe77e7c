"""trtexec is a stand-in here. Parsing and building are real, by tensorrt-rtx, which needs no GPU."""

import json
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import rigs
from graphs import PATTERNS, Builder, ints

import compressnas
from compressnas import TargetError
from compressnas.core.measuring import run_here
from compressnas.core.model import load_model
from compressnas.devices import trtexec
from compressnas.devices.base import relative_error
from compressnas.devices.dialect import for_tensorrt
from compressnas.devices.tensorrt import Build
from compressnas.devices.tensorrt_package import build_engine
from compressnas.execution.network import Network
from compressnas.files import cache_folder
from compressnas.graph.storage import from_bytes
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


@pytest.mark.parametrize("version", ["8.2.1", "8.5.2", "8.6.2", "10.3.0", "11.1.0"])
def test_export_brings_back_a_checked_engine(board, version, tmp_path):
    board.trtexec(version)
    proto, builder = modern()
    options = {"precision": "int8", "data": builder.samples(10), "min_fidelity": 0} if version[0] == "1" else {}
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
