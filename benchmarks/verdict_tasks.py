"""Small trained models, one for each kind of output, with generators of as many fresh samples as are wanted."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

FEATURES, SYMBOLS = 32, 12
PROTOTYPES = torch.randn(16, FEATURES, generator=torch.Generator().manual_seed(0))
GLYPHS = torch.rand(4, 8, 8, generator=torch.Generator().manual_seed(0)).round()


class Ending(nn.Module):
    """A network followed by what turns its last layer into the deployed output."""

    def __init__(self, network: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network = network
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.network(x))


class Streaming(nn.Module):
    """A recurrent cell whose state the caller feeds back."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.Linear(FEATURES + 48, 48)
        self.head = nn.Linear(48, 2)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = 0.5 * state + 0.5 * torch.tanh(self.cell(torch.cat([x, state], 1)))
        return self.head(state), state


@dataclass(frozen=True)
class Task:
    """A network, how its samples and their targets are drawn, and its training loss."""

    network: Callable[[], nn.Module]
    draw: Callable[[int], tuple[Tensor, Tensor]]
    loss: Callable[[Tensor, Tensor], Tensor] | None
    ending: Callable[[Tensor], Tensor] | None = None

    def trained(self) -> onnx.ModelProto:
        network = self.network()
        optimiser = torch.optim.Adam(network.parameters(), 0.01)
        for _ in range(300 if self.loss else 0):
            inputs, targets = self.draw(32)
            optimiser.zero_grad()
            self.loss(network(inputs), targets).backward()
            optimiser.step()
        example, names = (self.draw(1)[0],), {"input_names": ["x"], "output_names": ["y"]}
        if isinstance(network, Streaming):
            example, names = (
                (*example, torch.zeros(1, 48)),
                {"input_names": ["x", "state"], "output_names": ["y", "next_state"]},
            )
        file = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                Ending(network, self.ending) if self.ending else network, example, file, dynamo=False, **names
            )
        return onnx.load_from_string(file.getvalue())


def perceptron(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def clusters(count: int, classes: int, noise: float) -> tuple[Tensor, Tensor]:
    labels = torch.randint(classes, (count,))
    return PROTOTYPES[labels] + noise * torch.randn(count, FEATURES), labels


def quantities(count: int, outputs: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(count, FEATURES)
    return inputs, torch.tanh(inputs @ PROTOTYPES[:outputs].T / 5)


def fields(count: int) -> tuple[Tensor, Tensor]:
    smooth = F.interpolate(torch.randn(count, 1, 4, 4), (16, 16), mode="bicubic")
    return smooth + 0.5 * torch.randn(smooth.shape), ((smooth > 0.8) + 2 * (smooth < -1.2))[:, 0]


def scenes(count: int) -> tuple[Tensor, Tensor]:
    """A grid of four by four cells, some of which hold a glyph. Its contrast sets the size of its box."""
    classes, present = torch.randint(4, (count, 4, 4)), torch.rand(count, 4, 4) < 0.15
    contrast = 0.7 + 0.6 * torch.rand(count, 4, 4)
    tiles = GLYPHS[classes] * (present * contrast)[..., None, None]
    images = tiles.transpose(2, 3).reshape(count, 1, 32, 32) + 0.4 * torch.randn(count, 1, 32, 32)
    scores = F.one_hot(classes, 4).movedim(3, 1) * present[:, None]
    return images, torch.cat([contrast[:, None].expand(-1, 4, -1, -1) - 1, scores], 1)


def detection_loss(maps: Tensor, targets: Tensor) -> Tensor:
    placement = ((maps[:, :4] - targets[:, :4]).square() * targets[:, 4:].amax(1, keepdim=True)).mean()
    return 10 * placement + 4 * F.binary_cross_entropy_with_logits(maps[:, 4:], targets[:, 4:])


def decoded(maps: Tensor) -> Tensor:
    cells = 8 * torch.stack(torch.meshgrid(torch.arange(4.0), torch.arange(4.0), indexing="xy")) + 4
    return torch.cat([cells + 2 * maps[:, :2], 8 * maps[:, 2:4].exp(), maps[:, 4:].sigmoid()], 1).flatten(2)


def utterances(count: int) -> tuple[Tensor, Tensor]:
    frames = torch.zeros(count, 24, dtype=torch.long)
    frames[:, 1::3] = torch.randint(SYMBOLS, (count, 8))
    return PROTOTYPES[frames] + 1.3 * torch.randn(count, 24, FEATURES), frames


def segmenter() -> nn.Module:
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(8, 3, 1))


def detector() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 32, 8, 8), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, 8, 1))


def probabilities(scores: Tensor) -> Tensor:
    return scores.softmax(-1)


TASKS = {
    "two classes": Task(lambda: perceptron(2), lambda n: clusters(n, 2, 2.5), F.cross_entropy, probabilities),
    "ten classes": Task(lambda: perceptron(10), lambda n: clusters(n, 10, 1.7), F.cross_entropy, probabilities),
    "regression": Task(lambda: perceptron(3), lambda n: quantities(n, 3), F.mse_loss),
    "embedding": Task(lambda: perceptron(16), lambda n: quantities(n, 16), F.mse_loss, F.normalize),
    "dense": Task(segmenter, fields, F.cross_entropy, lambda scores: scores.softmax(1)),
    "boxes": Task(detector, scenes, detection_loss, decoded),
    "ctc": Task(lambda: perceptron(SYMBOLS), utterances, lambda y, t: F.cross_entropy(y.mT, t), probabilities),
    "state": Task(Streaming, lambda n: quantities(n, 1), None),
}
