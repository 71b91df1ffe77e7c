"""Whole tables through the commands. Nothing here depends on how fast this machine is."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import PATTERNS, Builder
from scripted import IDENTITY, conv

import compressnas
from compressnas import InputError
from compressnas.compression.profiling import _variant, plan_layers
from compressnas.core.model import load_model
from compressnas.core.prediction import _as_lowered
from compressnas.devices.opening import open_device
from compressnas.latency.estimates import estimated_ms
from compressnas.latency.predictor import Predictor
from compressnas.latency.sweep import network
from compressnas.latency.table import Table, TableFile, read_table, write_table

FIRST_RELEASE = """{"format": 1, "identity": {"device": "CPU", "runtime": "onnxruntime 1.32.0", "threads": 1},
"reference_ms": 0.2, "width_steps": {"convolution": 8, "matrix": 16}, "variants": {"781b": 46},
"entries": [[["Conv 3x3/1x1 +Add", "float", 64, 64, 48, 48], 0.027, 0.0007, 2]]}"""


@pytest.mark.parametrize(
    "content", [FIRST_RELEASE.encode(), b"\xef\xbb\xbf" + FIRST_RELEASE.replace("\n", "\r\n").encode()]
)
def test_a_table_of_the_first_release_opens_whole(tmp_path, content):
    (tmp_path / "old.json").write_bytes(content)
    write_table(read_table(tmp_path / "old.json"), tmp_path / "new.json")
    old, new = json.loads(FIRST_RELEASE), json.loads((tmp_path / "new.json").read_text())
    assert all(new[key] == value or value.items() <= new[key].items() for key, value in old.items())


def test_a_table_written_by_the_first_release_keeps_everything_and_gains_capabilities(tmp_path):
    path = Path(__file__).with_name("released") / "table.json"
    write_table(read_table(path), tmp_path / "new.json")
    new = json.loads((tmp_path / "new.json").read_text())
    implied = {"precisions": ["int8"], "int8_form": "asymmetric", "slow_builds": False}
    assert new == json.loads(path.read_text()) | {"capabilities": implied}
    assert read_table(tmp_path / "new.json").capabilities.saturates is None


@pytest.mark.parametrize(
    ("device", "runtime", "expected"),
    [
        ("Raspberry Pi 5 (aarch64, 1a2b3c)", "onnxruntime 1.20.0", (("int8", "fp16"), "asymmetric", False, False)),
        ("Xeon (x86_64, 1a2b3c)", "onnxruntime 1.20.0 CUDAExecutionProvider", (("fp16",), "asymmetric", None, False)),
        ("Orin in Jetson (aarch64, 1a2b3c)", "tensorrt 10.3.0", (("fp16", "int8"), "symmetric", False, True)),
    ],
)
def test_an_identity_implies_capabilities(device, runtime, expected):
    table = Table.model_validate({"identity": {"device": device, "runtime": runtime, "threads": 1}})
    assert tuple(table.capabilities.model_dump().values()) == expected


def test_a_table_keeps_its_devices_capabilities_also_through_a_merge(tmp_path):
    with open_device("local") as device:
        with TableFile.for_device(device, tmp_path / "new.json") as table:
            table.add([(conv(8, 8), 1.0)])
        write_table(Table(identity=device.identity, entries=table.entries), tmp_path / "old.json")
        merged = compressnas.profile(merge=[tmp_path / "old.json", tmp_path / "new.json"], out=tmp_path / "all.json")
        assert read_table(merged).capabilities == device.capabilities
        assert device.capabilities.saturates is not None


def test_measure_and_predict_load_neither_torch_nor_scipy(digits):
    script = f"""import sys, compressnas
compressnas.predict({str(digits / "model.onnx")!r}, table="amd-epyc-zen3"), compressnas.measure
import compressnas.devices.onnx_runtime
assert not sys.modules.keys() & {{"torch", "scipy", "openvino"}}"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_sweep_resumes_and_plots(command):
    assert command("profile --out table.json --time-limit 4s --plot stairs.svg")[0] == 0
    first = read_table(Path("table.json"))
    assert command("profile --out table.json --time-limit 1s")[0] == 0
    second = read_table(Path("table.json"))
    assert second.variants["sweep"] > first.variants["sweep"] and len(second.entries) > len(first.entries)
    assert "channels" in Path("stairs.svg").read_text()


@pytest.mark.parametrize("number", range(24))
def test_the_networks_of_the_sweep_run(number):
    loaded = load_model(network(number, batch=1 + (number % 4 == 0)))
    assert len(loaded.layers) > 3


def test_merging_pools_measurements_once(tmp_path):
    for name, reference, times in (("a", 1.0, [1.0, 3.0]), ("b", 2.0, [4.0, 12.0])):
        table = Table(identity=IDENTITY, reference_ms=reference)
        table.add((conv(8, 8), ms) for ms in times)
        write_table(table, tmp_path / f"{name}.json")
    merged = compressnas.profile(
        merge=[tmp_path / name for name in ("a.json", "a.json", "b.json")], out=tmp_path / "c.json"
    )
    assert read_table(merged).entries == [(conv(8, 8), 3, pytest.approx(np.std([1, 3, 2, 6]), abs=1e-5), 4)]
    write_table(Table(identity=IDENTITY.model_copy(update={"power_mode": "MAXN"})), tmp_path / "d.json")
    with pytest.raises(InputError, match="power mode MAXN"):
        compressnas.profile(merge=[tmp_path / "a.json", tmp_path / "d.json"], out=tmp_path / "c.json")


def test_fused_operators_are_priced_from_other_layers_but_never_guessed():
    table = Table(identity=IDENTITY)
    for width in (16, 32, 64):
        plain, wide = conv(width, width), conv(width, width)._replace(kind="Conv 5x5/1x1")
        table.add([(plain, 1e-3 * width**2), (wide, 3e-3 * width**2)])
        table.add([(plain._replace(kind=f"{plain.kind} +Tanh"), 1e-3 * width**2 + 0.02 * width)])
    predictor, wanted = Predictor(table), conv(32, 32)._replace(kind="Conv 5x5/1x1 +Tanh*2")
    assert predictor.layer_ms(wanted) == pytest.approx(3e-3 * 32**2 + 0.04 * 32, rel=0.03)
    assert predictor.layer_ms(wanted._replace(kind="Conv 5x5/1x1 +Erf")) is None


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", ["resnet", "crnn"])
@pytest.mark.parametrize("number", [1, 3])
def test_a_file_in_a_low_precision_has_the_layers_of_its_plan(name, precision, number):
    proto, builder = PATTERNS[name]()
    loaded = load_model(proto, builder.samples(8))
    layers = plan_layers(loaded, ["width", "precision"], Table(identity=IDENTITY), precision)
    plan = _variant(layers.plans, number)
    lowered = load_model(onnx.load_from_string(layers.plans.skeleton(plan)), shapes=loaded.shapes)
    assert sorted(signature for _, signature in _as_lowered(lowered)) == sorted(
        signature for _, signature in layers.listing(plan)
    )


def test_a_file_has_the_layers_of_its_plan_though_int8_spells_them_anew():
    b = Builder(opset=20)
    x = b.Gelu(b.Conv(b.input("x", [1, 3, 16, 16]), b.weights(8, 3, 4, 4), strides=[2, 2], pads=[2] * 4))
    x = b.HardSwish(b.conv(x, 8, 8, relu=False))
    x = b.Mul(x, b.HardSigmoid(b.conv(b.GlobalAveragePool(x), 8, 8, k=1, relu=False)))
    words = b.Gather(b.weights(5000, 64), b.ArgMax(b.head(x, 8), axis=1))
    y = b.LayerNormalization(b.Add(words, b.dense(words, 64, 64)), np.ones(64, np.float32))
    layers = plan_layers(load_model(b.model(y=y)), ["precision"], Table(identity=IDENTITY), "int8")
    plan = layers.plans.everything.last
    lowered = load_model(onnx.load_from_string(layers.plans.skeleton(plan)))
    assert {"SpaceToDepth", "Sigmoid", "Sum"} <= {node.op_type for node in lowered.original.graph}
    assert sorted(signature for _, signature in _as_lowered(lowered)) == sorted(
        signature for _, signature in layers.listing(plan)
    )


def test_batch_and_percentile(command):
    (row,) = json.loads(command("measure model.onnx --batch 4 --percentile p99 --json")[1])
    assert (row["shapes"], row["percentile"]) == ({"image": [4, 1, 8, 8]}, 99)
    assert command("measure model.onnx --percentile 0.99")[0] == 2
    line = "compress model.onnx --data samples.npz --out out --budget 1s --batch 4 --percentile 99"
    assert command(line)[0] == 0
    report = json.loads(Path("out/report.json").read_text())
    assert (report["percentile"], report["target"]["batch"]) == (99, 4) and "99th percentile" in report["message"]


def test_export_on_this_machine(command):
    assert command("export model.onnx --out plain")[0] == 0
    assert Path("plain/model.onnx").read_bytes() == Path("model.onnx").read_bytes()
    assert command("export model.onnx --out small --precision int8")[0] == 2
    assert command("export model.onnx --out small --precision int8 --data samples.npz")[0] == 0
    assert Path("small/model.onnx").stat().st_size < 0.4 * Path("model.onnx").stat().st_size


def _with_a_layer_that_the_shipped_table_lacks(width, operator):
    b = Builder()
    x = b.conv(b.conv(b.input("x", [1, 64, 28, 28]), 64, 128), 128, width, k=1)
    return b.model(y=b.conv(x, width, width, k=9) if operator == "Conv" else getattr(b, operator)(x))


@pytest.mark.parametrize("operator", ["Conv", "ReduceL1"])
def test_a_small_layer_outside_the_table_is_estimated_and_named(command, operator):
    onnx.save(_with_a_layer_that_the_shipped_table_lacks(8, operator), "odd.onnx")
    (row,) = compressnas.predict("odd.onnx", table="amd-epyc-zen3")
    ((name, ms),) = row["estimated_ms"].items()
    assert 0 < ms < 0.1 * row["latency_ms"] and name in command("predict odd.onnx --table amd-epyc-zen3")[1]


@pytest.mark.parametrize(("width", "operator"), [(64, "Conv"), (8, "Det")])
def test_a_large_layer_or_one_without_relatives_is_still_refused(width, operator):
    with pytest.raises(InputError, match=f"does not cover 1 of the layers.*{operator}"):
        compressnas.predict(_with_a_layer_that_the_shipped_table_lacks(width, operator), table="amd-epyc-zen3")


def test_a_kind_that_is_left_out_of_a_measured_table_is_mostly_estimated_within_a_factor_of_two():
    table = read_table(Path("amd-epyc-zen3"))
    for window in ("Conv 5x5/1x1", "Conv 3x1/1x1", "Conv 5x5/2x2"):
        left_out = [entry for entry in table.entries if entry.signature.kind.startswith(window)]
        rest = table.model_copy(update={"entries": list(set(table.entries) - set(left_out))})
        chosen = left_out[:: len(left_out) // 12]
        ratios = [estimated_ms(rest, entry.signature) / entry.ms for entry in chosen]
        assert np.median(np.abs(np.log2(ratios))) < 1
