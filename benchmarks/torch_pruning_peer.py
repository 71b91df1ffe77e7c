"""Torch-Pruning at its best: inner widths by magnitude, fresh BatchNorm statistics, then distillation."""

import copy
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torch_pruning
from peers import tuned
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torchvision.models.resnet import BasicBlock

BATCH = 32


class _PaddedShortcut(nn.Module):
    """This shortcut halves the resolution and doubles the channels with zeros."""

    def forward(self, x):
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, x.shape[1] // 2, x.shape[1] // 2))


def _resnet56(weights: Path) -> nn.Module:
    parts = {"conv1": nn.Conv2d(3, 16, 3, 1, 1, bias=False), "bn1": nn.BatchNorm2d(16), "relu": nn.ReLU()}
    for stage, width in enumerate((16, 32, 64), 1):
        first = BasicBlock(width // 2, width, 2, _PaddedShortcut()) if stage > 1 else BasicBlock(width, width)
        parts[f"layer{stage}"] = nn.Sequential(first, *(BasicBlock(width, width) for _ in range(8)))
    model = nn.Sequential()
    for name, part in (parts | {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten()}).items():
        model.add_module(name, part)
    model.add_module("linear", nn.Linear(64, 10))
    model.load_state_dict(load_file(weights))
    return model


def _distil(student: nn.Module, teacher: nn.Module, samples: torch.Tensor, seconds: float) -> None:
    optimiser = torch.optim.AdamW(student.train().parameters())
    end = time.monotonic() + seconds
    side = samples.shape[-1]
    while (left := end - time.monotonic()) > 0:
        optimiser.param_groups[0]["lr"] = 1e-3 * left / seconds
        top, start = np.random.randint(side // 4, size=2)
        batch = F.pad(samples[torch.randint(len(samples), (BATCH,))], [side // 8] * 4, mode="reflect")
        batch = batch[..., top : top + side, start : start + side]
        if np.random.randint(2):
            batch = batch.flip(3)
        batch = batch.contiguous(memory_format=torch.channels_last)
        with torch.no_grad():
            wanted = (teacher(batch) / 2).softmax(1)
        optimiser.zero_grad()
        F.cross_entropy(student(batch) / 2, wanted).backward()
        optimiser.step()


def torch_pruned(workload: Path, out: Path, wanted: float, seconds: float, weights: Path | None) -> Path:
    torch.manual_seed(0)
    np.random.seed(0)
    cifar = workload.name == "resnet56"
    teacher = (_resnet56(weights) if cifar else timm.create_model(f"{workload.name}.a1_in1k", pretrained=True)).eval()
    samples = torch.from_numpy(np.load(workload / "samples.npz")["input"])

    def pruned(share: float) -> nn.Module:
        model = copy.deepcopy(teacher)
        for block in (part for part in model.modules() if hasattr(part, "conv2")):
            inner = nn.Sequential(block.conv1, block.bn1, block.conv2)
            torch_pruning.pruner.BasePruner(
                inner,
                torch.zeros(1, block.conv1.in_channels, 8, 8),
                torch_pruning.importance.GroupMagnitudeImportance(),
                pruning_ratio=share,
                ignored_layers=[block.conv2],
                round_to=8,
            ).step()
        return model

    def exported(model: nn.Module) -> Path:
        torch.onnx.export(model.eval(), (samples[:1],), out, input_names=["input"], dynamo=False)
        return out

    student = pruned(tuned(lambda share: exported(pruned(share)), workload, wanted))
    torch.optim.swa_utils.update_bn(samples[:256].split(BATCH), student)
    _distil(student, teacher, samples, seconds)
    return exported(student)
