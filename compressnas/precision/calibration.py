"""Which values are rounded to int8, and their ranges on the samples."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from compressnas.execution.network import Network
from compressnas.graph import nodes
from compressnas.graph.linear import linear
from compressnas.graph.nodes import operator
from compressnas.graph.runtime import Feed
from compressnas.recovery.patches import as_rows
from compressnas.recovery.probes import Moments, thin

CALIBRATION_SAMPLES = 48
MAX_ROUNDED_INPUTS = 4096
DRAWS = 30_000
# Convolutions get fixed ranges. These join them when they follow one, so that the data stays in int8.
_FOLLOWERS = {"Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "MaxPool", "AveragePool"}
_FOLLOWERS |= {"GlobalAveragePool", "Reshape", "Flatten", "Slice", "Split", "Pad"}
_CLIPPED_SHARES = torch.linspace(0.7, 0, 15)


@dataclass(frozen=True)
class Calibration:
    """Holds what the samples showed of the values that int8 rounds."""

    ranges: dict[str, tuple[float, float]]  # For each value, what loses least to rounding and clipping together.
    moments: dict[str, tuple[np.ndarray, np.ndarray]]  # For each layer, its input channels' mean and covariance.


def static_nodes(model: ir.Model, floats: Collection[str]) -> list[ir.Node]:
    """Convolutions, Gemm, and what follows them on the way to another. Outputs are never rounded."""
    layers = [n for n in model.graph if operator(n) in ("Conv", "Gemm") and nodes.constant(n.inputs[1]) is not None]
    feeding = nodes.ancestors(node.inputs[0] for node in layers)
    chosen = dict.fromkeys(node for node in layers if node.name not in floats)
    for node in model.graph:
        fed = any(value.producer() in chosen for value in nodes.reads(node))
        if operator(node) in _FOLLOWERS and fed and node in feeding and node.name not in floats:
            chosen[node] = None
    return list(chosen)


def activations(chosen: Iterable[ir.Node]) -> list[str]:
    values = (value for node in chosen for value in (*nodes.reads(node), *node.outputs))
    return list(dict.fromkeys(value.name for value in values if value.const_value is None))


@torch.no_grad()
def calibrate(network: Network, feeds: Iterable[Feed]) -> Calibration:
    names = set(activations(static_nodes(network.model, ())))
    layers = [layer for layer in map(linear, network.model.graph) if layer and layer.node.op_type != "ConvTranspose"]
    names |= {layer.node.inputs[0].name for layer in layers}
    moments = {layer.node.name: Moments() for layer in layers if layer.kernel.shape[1] <= MAX_ROUNDED_INPUTS}
    random = torch.Generator().manual_seed(0)
    bounds: dict[str, list[torch.Tensor]] = defaultdict(list)
    draws: dict[str, list[torch.Tensor]] = defaultdict(list)
    for feed in feeds:
        values = network.run(feed, keep=names)
        for name, x in values.items():
            if name in names and isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel():
                flat = (x.movedim(1, -1) if x.ndim == 4 else x).flatten()
                by_sample = x.reshape(1, -1) if x.ndim < 2 else x
                within = tuple(range(1, by_sample.ndim))
                bounds[name].append(torch.stack([by_sample.amin(within), by_sample.amax(within)], 1).cpu())
                draws[name].append(flat[torch.randint(len(flat), (DRAWS,), generator=random)].cpu())
        for layer in layers:
            if layer.node.name in moments and isinstance(x := values.get(layer.node.inputs[0].name), torch.Tensor):
                moments[layer.node.name].add(thin(as_rows(x, layer), 2048))
    return Calibration(
        {name: _best_range(torch.cat(bounds[name]), torch.cat(draws[name])) for name in bounds},
        {
            name: (seen.mean[0].cpu().numpy(), seen.covariance().cpu().numpy())
            for name, seen in moments.items()
            if seen.count
        },
    )


def _limits(peaks: torch.Tensor) -> torch.Tensor:
    """Where to consider clipping, given each sample's peak.

    What comes off is a share of the usual peak, not of the highest: a sample that peaks far above the rest may be
    the only one of a rare class, and the draws seldom catch its few large values.
    """
    peaks = peaks.clamp(min=0)
    return peaks.max() - _CLIPPED_SHARES * peaks.median()


def _best_range(bounds: torch.Tensor, draws: torch.Tensor) -> tuple[float, float]:
    """`bounds` has each sample's least and greatest value."""
    low, high = -_limits(-bounds[:, 0]), _limits(bounds[:, 1])
    tails = draws[(draws < low[0]) | (draws > high[0])]
    clipping = (tails - tails.clamp(low[:, None], high[:, None])).square().sum(1) / len(draws)
    # A clipped peak is a strong feature, and its error is a bias, so it counts for more than rounding noise.
    best = int((((high - low) / 255) ** 2 / 12 * (draws != 0).float().mean() + 8 * clipping).argmin())
    return float(low[best]), float(high[best])
