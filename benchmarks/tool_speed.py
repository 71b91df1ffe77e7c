"""The tool's own speed.

python benchmarks/tool_speed.py executor                 a training step beside native PyTorch's
python benchmarks/tool_speed.py commands FOLDER          each command, as the layers and the samples grow tenfold
python benchmarks/tool_speed.py second MODEL SAMPLES     how soon a second budget's plan is selected
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torchvision
import typer
from judging import run_command
from torch import nn

from compressnas.core.model import load_model
from compressnas.execution.network import Network
from compressnas.training.compute import reuse_freed_memory

app = typer.Typer()


class LanguageModel(nn.Module):
    """A language model predicts the next token with three LSTM layers."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(50, 64)
        self.lstm = nn.LSTM(64, 256, 3, batch_first=True)
        self.out = nn.Linear(256, 50)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.out(self.lstm(self.embed(tokens))[0])


def step_ratio(native: nn.Module, x: torch.Tensor) -> float:
    """A forward and backward pass of the executor over the native model's, both channels-last."""
    ours = Network(load_model(native.eval(), x.numpy()).model)
    if x.ndim == 4:
        native = native.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)

    def seconds(model: Callable[[torch.Tensor], torch.Tensor]) -> float:
        start = time.perf_counter()
        model(x).sum().backward()
        return time.perf_counter() - start

    return round(float(np.median([seconds(ours) / seconds(native) for _ in range(6)][1:])), 2)


def exported(model: nn.Module, side: int, path: Path) -> Path:
    example = (torch.zeros(1, 3, side, side),)
    torch.onnx.export(model.eval(), example, path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)
    return path


@app.command()
def executor() -> None:
    reuse_freed_memory()
    for name in ("resnet18", "mobilenet_v3_large"):
        print(name, step_ratio(torchvision.models.get_model(name), torch.randn(8, 3, 224, 224)))
    print("LSTM", step_ratio(LanguageModel(), torch.randint(50, (32, 64))))


def residual_network(layers: int) -> nn.Module:
    blocks = [torchvision.models.resnet.BasicBlock(32, 32) for _ in range(layers // 2 - 1)]
    for block in blocks:
        nn.init.constant_(block.bn2.weight, len(blocks) ** -0.5)
    return nn.Sequential(nn.Conv2d(3, 32, 8, 8), *blocks, nn.Conv2d(32, 4, 1))


@app.command()
def commands(folder: Path, only: str = "", cases: str = "20x100,200x100,20x1000,20x10000") -> None:
    """Cases are layers by samples. The results stay in the folder."""
    folder.mkdir(exist_ok=True)
    for case in cases.split(","):
        layers, count = map(int, case.split("x"))
        torch.manual_seed(0)
        model = exported(residual_network(layers), 96, folder / f"{layers}.onnx")
        data = folder / f"{count}.npz"
        np.savez(data, x=np.random.default_rng(0).random((count, 3, 96, 96), np.float32))
        out = ["--out", folder / case]
        goal = ["--speedup", 1.5, "--min-fidelity", 0, "--time-limit", "30s"]
        lines = {"measure": [], "inspect": [], "export": out, "compress": [*out, *goal], "predict": []}
        with tempfile.TemporaryDirectory() as cache:
            for name in only.split(",") if only else lines:
                found = run_command([name, model, "--data", data, *lines[name]], Path(cache), folder / f"{case}.log")
                print(case, name, found, flush=True)


@app.command()
def second(model: Path, samples: Path, time_limit: str = "10m") -> None:
    """Each run is stopped at the first stage after its selection."""
    with tempfile.TemporaryDirectory() as folder:
        for speedup in (3, 4):
            line = [sys.executable, "-m", "compressnas", "compress", model, "--data", samples, "--out", f"{folder}/out"]
            line = [*line, f"--speedup={speedup}", f"--time-limit={time_limit}"]
            start = time.perf_counter()
            with subprocess.Popen(
                line, stderr=subprocess.PIPE, text=True, env=os.environ | {"COMPRESSNAS_CACHE": folder}
            ) as run:
                next(message for message in run.stderr if "Selecting" in message)
                next(run.stderr)
                run.kill()
            print(f"{speedup}x: selected after {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    app()
