"""ncnn and pnnx themselves run here. The files that we write are loaded without our device."""

import numpy as np
import pytest
import rigs
from graphs import PATTERNS

import compressnas
from compressnas import TargetError
from compressnas.core.measuring import run_here
from compressnas.core.model import load_model
from compressnas.devices.base import relative_error
from compressnas.devices.catalogue import missing_here
from compressnas.devices.ncnn import conversion
from compressnas.devices.opening import open_device
from compressnas.graph.builder import Builder, filler
from compressnas.latency import profiling


@pytest.fixture(autouse=True)
def _installed():
    rigs.need(not missing_here("ncnn"), "ncnn and pnnx")


def run_files(folder, image):
    import ncnn

    network = ncnn.Net()
    network.load_param(str(folder / "model.param"))
    network.load_model(str(folder / "model.bin"))
    extractor = network.create_extractor()
    extractor.input("in0", ncnn.Mat(image).clone())
    return np.array(extractor.extract("out0")[1])


def test_export_over_ssh_writes_files_that_give_the_outputs(board, tmp_path):
    """The network's shortcut has a slice with steps and a Pad, neither of which pnnx takes as it is."""
    proto, builder = PATTERNS["resnet"]()
    result = compressnas.export(proto, tmp_path, target=board.address(runtime="ncnn"))
    assert result.report["engine"]["inputs"] == {"image": {"blob": "in0", "batch_axis": 0}}
    feed = builder.feed()
    expected = run_here(proto.SerializeToString())(feed)[0][0]
    assert relative_error([run_files(tmp_path, feed["image"][0])], [expected]) < 0.01


def test_compress_ships_files_that_keep_the_classes(digits, tmp_path):
    options = {"speedup": 1.2, "levers": "width", "time_limit": "8s", "target": "ncnn"}
    result = compressnas.compress(digits / "model.onnx", digits / "samples.npz", tmp_path, **options)
    assert result.status == "met" and result.report["target"]["runtime"].startswith("ncnn")
    images = np.load(digits / "samples.npz")["image"]
    (original,) = run_here((digits / "model.onnx").read_bytes())({"image": images})
    assert np.mean([run_files(tmp_path, image).argmax() for image in images] == original.argmax(1)) > 0.9


def test_other_batch_sizes_and_lengths_give_the_outputs(random):
    add = Builder()
    x = add("Conv", add.input(filler(1, 4, 8, 8, fan=1), dynamic=[0, 3]), filler(8, 4, 3, 3))
    pooled = add("GlobalAveragePool", add("Mul", *add.several(2, "Split", x, axis=1)))
    model = add.model(x, pooled, add("Gemm", add("Flatten", pooled), filler(5, 4), transB=1)).SerializeToString()
    feed = {"x0": random.standard_normal((3, 4, 8, 11), np.float32)}
    with open_device("ncnn") as device:
        for found, expected in zip(device.load(model, add.feed)(feed), run_here(model)(feed), strict=True):
            assert found.shape == expected.shape and relative_error([found], [expected]) < 0.01


def test_each_kernel_is_traced_to_its_layer():
    proto, builder = PATTERNS["squeeze_excite"]()
    loaded = load_model(proto, builder.samples(8))
    with open_device("ncnn") as device:
        measured, _ = profiling.profile_model(device, loaded.model, loaded.layers, loaded.feed)
    assert len(measured) == len(loaded.layers) and all(ms > 0 for _, ms in measured)


def test_a_wrong_conversion_is_refused(monkeypatch):
    def model(operator):
        add = Builder()
        return add.model(add(operator, add.input(filler(1, 4, 8, 8, fan=1)))).SerializeToString(), add.feed

    content, feed = model("Relu")
    monkeypatch.setattr(conversion, "_in_known_forms", lambda *_: model("Sigmoid")[0])
    with open_device("ncnn") as device, pytest.raises(TargetError, match="converts the model wrongly"):
        device.load(content, feed)(feed)
