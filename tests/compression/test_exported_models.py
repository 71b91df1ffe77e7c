"""Real exports, from both of PyTorch's exporters, cut to half their widths or less."""

import io

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn

from compressnas.compression.damage import analyse
from compressnas.compression.plans import Plans
from compressnas.core.model import load_model
from compressnas.graph.runtime import open_session
from compressnas.graph.storage import to_bytes
from compressnas.levers.base import Hardware
from compressnas.recovery.refit import Refit
from compressnas.training.augment import Augmenter
from compressnas.training.teacher import Teacher


class TimeMajor(nn.Module):
    """Reads tokens with the time axis first."""

    def __init__(self, kind):
        super().__init__()
        self.embed = nn.Embedding(20, 32)
        self.layers = kind(32, 48, 2, bidirectional=True)
        self.out = nn.Linear(96, 7)

    def forward(self, tokens):
        return self.out(self.layers(self.embed(tokens))[0])


class Streaming(nn.Module):
    """Takes its states from the caller and hands them back."""

    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(8, 64, 2, batch_first=True)
        self.out = nn.Linear(64, 2)

    def forward(self, x, h, c):
        y, (h, c) = self.layers(x, (h, c))
        return self.out(y[:, -1]), h, c


class Thresholded(nn.Module):
    """Gives a mask of booleans."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 32, 3), nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 1, 1)
        )

    def forward(self, x):
        return self.layers(x) > 0


def tiny_vit():
    model = torchvision.models.VisionTransformer(32, 8, 2, 4, 64, 256, num_classes=10)
    nn.init.normal_(model.heads.head.weight)
    return model


IMAGE = (torch.randn(1, 3, 32, 32),)
MODELS = {
    "rnn": (lambda: TimeMajor(nn.RNN), (torch.randint(20, (6, 1)),), 11),
    "gru": (lambda: TimeMajor(nn.GRU), (torch.randint(20, (6, 1)),), 11),
    "lstm with states": (Streaming, (torch.randn(1, 5, 8), torch.randn(2, 1, 64), torch.randn(2, 1, 64)), 11),
    "mask": (Thresholded, IMAGE, 11),
    "vit": (tiny_vit, IMAGE, 14),
    "shufflenet": (lambda: torchvision.models.ShuffleNetV2([2, 2, 2], [24, 48, 96, 192, 256], 10), IMAGE, 11),
}


def parameters(model):
    return sum(value.const_value.size for value in model.graph.initializers.values())


def exported(module, inputs, opset):
    if opset > 20:
        return torch.onnx.export(module, inputs, opset_version=opset, verbose=False).model_proto
    file = io.BytesIO()
    torch.onnx.export(module, inputs, file, opset_version=opset, dynamo=False)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("newest", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_an_export_shrinks_and_still_runs(name, newest):
    torch.manual_seed(0)
    make, inputs, oldest = MODELS[name]
    proto = exported(make().eval(), inputs, 24 if newest else oldest)
    like = inputs[0].expand(24, *inputs[0].shape)
    loaded = load_model(proto, torch.randn_like(like) if like.is_floating_point() else torch.randint_like(like, 20))
    teacher = Teacher(loaded, torch.device("cpu"))
    assert not teacher.network.opaque_inputs()

    plans = Plans(loaded, ["width"], Hardware())
    student = plans.student(-(-plans.everything.last * 2 // 3), analyse(plans, teacher, 0.2, 0, lambda share: None))
    Refit(student, teacher, Augmenter(teacher, 0), 0).run(16)
    content = to_bytes(plans.finished(student))
    assert parameters(student.model) < 0.65 * parameters(loaded.model)
    before, after = (open_session(file).run(None, loaded.feed) for file in (loaded.content, content))
    assert [x.shape for x in after] == [x.shape for x in before]
    assert all(np.isfinite(x).all() for x in after)
