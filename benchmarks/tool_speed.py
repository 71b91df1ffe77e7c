"""The tool's own speed: the executor beside native PyTorch, `inspect` as graphs grow, and memory as samples grow.

python benchmarks/tool_speed.py
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torchvision
from judging import run_command
from torch import nn

from compressnas.execution.network import Network
from compressnas.pipeline.subject import load_subject
from compressnas.recovery.compute import reuse_freed_memory


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.lstm, self.out = (
            nn.Embedding(50, 64),
            nn.LSTM(64, 256, 3, batch_first=True),
            nn.Linear(256, 50),
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.out(self.lstm(self.embed(tokens))[0])


def step_ratio(native: nn.Module, x: torch.Tensor) -> float:
    """A forward and backward pass of the executor over the native model's, both channels-last."""
    ours = Network(load_subject(native.eval(), x.numpy()).model)
    if x.ndim == 4:
        native, x = native.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)

    def seconds(model: Callable[[torch.Tensor], torch.Tensor]) -> float:
        start = time.perf_counter()
        model(x).sum().backward()
        return time.perf_counter() - start

    return round(float(np.median([seconds(ours) / seconds(native) for _ in range(6)][1:])), 2)


def exported(model: nn.Module, side: int, path: Path) -> Path:
    example = (torch.zeros(1, 3, side, side),)
    torch.onnx.export(model.eval(), example, path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)
    return path


def main(folder: Path) -> None:
    reuse_freed_memory()
    for name in ("resnet18", "mobilenet_v3_large"):
        print("executor / native,", name, step_ratio(torchvision.models.get_model(name), torch.randn(8, 3, 224, 224)))
    print("executor / native, LSTM", step_ratio(LanguageModel(), torch.randint(50, (32, 64))))

    def run(*arguments: object) -> dict[str, float]:
        return run_command(arguments, folder / "cache", folder / "log")

    print("inspect densenet121", run("inspect", exported(torchvision.models.densenet121(), 224, folder / "m.onnx")))
    for blocks in (60, 600):
        chain = nn.Sequential(
            nn.Conv2d(3, 32, 3), *(torchvision.models.resnet.BasicBlock(32, 32) for _ in range(blocks))
        )
        print(f"inspect {5 * blocks} nodes", run("inspect", exported(chain, 16, folder / "m.onnx")))
    small = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 4, 1))
    model = exported(small, 96, folder / "m.onnx")
    for count in (5_000, 20_000):
        np.savez(folder / "s.npz", x=np.random.default_rng(0).random((count, 3, 96, 96), np.float32))
        options = ["--speedup", 1.3, "--levers", "width", "--min-fidelity", 0, "--time-limit", "25s"]
        print(
            f"compress {count} samples",
            run("compress", model, "--data", folder / "s.npz", "--out", folder / "out", *options),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
