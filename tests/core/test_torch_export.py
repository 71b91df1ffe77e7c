import io
import zipfile

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from compressnas.core.model import load_model
from compressnas.errors import InputError
from compressnas.graph.runtime import open_session

IMAGES = np.random.default_rng(0).normal(size=(8, 3, 8, 8)).astype(np.float32)


def small_cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))


def outputs(loaded, array):
    return open_session(loaded.content).run(None, {loaded.interface.inputs[0].name: array})[0]


def test_a_module_is_exported_in_evaluation_mode_and_left_as_it_was():
    module = small_cnn()
    loaded = load_model(module, IMAGES)
    assert module.training
    np.testing.assert_allclose(outputs(loaded, IMAGES), module.eval()(torch.from_numpy(IMAGES)).detach(), atol=1e-5)


def test_a_factory_and_a_saved_program_give_the_same_model(tmp_path):
    torch.export.save(torch.export.export(small_cnn().eval(), (torch.zeros(8, 3, 8, 8),)), tmp_path / "m.pt2")
    made, saved = (load_model(model, IMAGES) for model in (f"{__name__}:small_cnn", tmp_path / "m.pt2"))
    np.testing.assert_allclose(outputs(made, IMAGES), outputs(saved, IMAGES), atol=1e-5)


class Tagger(nn.Module):
    """A tagger scores each step of a sequence with two GRU layers."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 16, 2, batch_first=True, bidirectional=True)
        self.out = nn.Linear(32, 3)

    def forward(self, x):
        return self.out(self.gru(x)[0])


def test_a_recurrent_module_keeps_its_layers_and_its_dynamic_length():
    loaded = load_model(Tagger(), [np.zeros((5 + index, 4)) for index in range(8)])
    assert outputs(loaded, np.zeros((3, 40, 4), np.float32)).shape == (3, 40, 3)
    assert [len(group.units) for group in loaded.coupling.groups] == [16, 16]


class Trap:
    """Unpickling a trap creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_in_a_saved_program_is_never_run(tmp_path):
    clean = io.BytesIO()
    pickled = io.BytesIO()
    torch.export.save(torch.export.export(small_cnn().eval(), (torch.zeros(1, 3, 8, 8),)), clean)
    torch.save(Trap(tmp_path / "ran"), pickled)
    with zipfile.ZipFile(clean) as source, zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
        for name in source.namelist():
            archive.writestr(name, pickled.getvalue() if "sample_inputs" in name else source.read(name))
    with pytest.raises(InputError):
        load_model(tmp_path / "m.pt2")
    assert not (tmp_path / "ran").exists()


def test_preprocessing_comes_from_the_models_own_configuration(tmp_path, random):
    module = timm.create_model("test_resnet", pretrained=False)
    for index in range(8):
        Image.fromarray(random.integers(256, size=(200, 260, 3), dtype=np.uint8)).save(tmp_path / f"{index}.png")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    feed, _ = load_model(module, tmp_path).samples.one(0)
    np.testing.assert_allclose(feed["input"][0], transform(Image.open(tmp_path / "0.png")), atol=1e-5)


@pytest.mark.parametrize("name", ["timm:no_such_model", "torchvision:no_such_model"])
def test_an_unknown_zoo_name_is_bad_input(name):
    with pytest.raises(InputError, match="check the name"):
        load_model(name)
