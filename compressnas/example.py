"""Train a small CNN on scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI), to have something to compress.

python -m compressnas.example FOLDER
"""

from pathlib import Path

import numpy as np
import torch
import typer
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from compressnas.core.torch_export import TorchModel, export

TRAINING_IMAGES = 1000
EPOCHS = 4
BATCH = 25
WIDTH = 48


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    """A block adds two convolutions to its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_layer(width, width), nn.ReLU(), _layer(width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(x + self.branch(x))


def write_example(folder: Path, quick: bool = False) -> None:
    """Write model.onnx, and samples.npz with the labelled images that it was not trained on.

    A `quick` export traces the model, which saves seconds and gives its layers less readable names.
    """
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = (digits.images[order, None] / 16).astype(np.float32)
    labels = digits.target[order]
    torch.manual_seed(0)
    stages = [_layer(1, WIDTH), nn.ReLU(), _Block(WIDTH), _layer(WIDTH, 2 * WIDTH, 2), nn.ReLU(), _Block(2 * WIDTH)]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * WIDTH, 10))
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.005, total_steps=EPOCHS * TRAINING_IMAGES // BATCH)
    for _ in range(EPOCHS):
        for batch in torch.randperm(TRAINING_IMAGES).view(-1, BATCH).numpy():
            optimiser.zero_grad()
            F.cross_entropy(model(torch.from_numpy(images[batch])), torch.from_numpy(labels[batch])).backward()
            optimiser.step()
            schedule.step()
    content = export(TorchModel(model), [{"image": images[0]}], {}, None, quick)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(content)
    np.savez(folder / "samples.npz", image=images[TRAINING_IMAGES:], labels=labels[TRAINING_IMAGES:])


def main(folder: Path) -> None:
    """Write a trained model.onnx and its samples.npz into FOLDER."""
    if any((folder / name).exists() for name in ("model.onnx", "samples.npz")):
        typer.echo(f"{folder} already has a model or samples, which are left as they are.")
    else:
        write_example(folder)


if __name__ == "__main__":
    typer.run(main)
