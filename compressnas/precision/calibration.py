"""Which values are rounded to int8, and their ranges on the samples."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from compressnas.execution.network import Network
from compressnas.graph.activations import smooth_activations
from compressnas.graph.linear import linear
from compressnas.graph.runtime import Feed
from compressnas.precision.equalising import Link, links
from compressnas.precision.placement import activations, useful_ranges
from compressnas.recovery.patches import as_rows
from compressnas.recovery.probes import Moments, thin

CALIBRATION_SAMPLES = 48
MAX_ROUNDED_INPUTS = 4096
DRAWS = 30_000
_SLOPES = torch.linspace(1.59, 1.8, 22)
_CLIPPED_SHARES = torch.linspace(0.7, 0, 15)


@dataclass(frozen=True)
class Calibration:
    """Holds what the samples showed of the values that int8 rounds."""

    ranges: dict[str, tuple[float, float]]  # For each value, what loses least to rounding and clipping together.
    moments: dict[str, tuple[np.ndarray, np.ndarray]]  # For each layer, its input channels' mean and covariance.
    gains: dict[str, np.ndarray]  # That even out some values' channels. The ranges and moments already include them.
    slopes: dict[str, float]  # For each input of a GELU, that of the sigmoid gate which stands in for it.


def _gains(network: Network, feeds: Sequence[Feed]) -> list[tuple[Link, np.ndarray]]:
    found = [link for link in links(network.model) if all(value.name in network.position for value in link.values)]
    names = {name for link in found for name in link.rounded}
    peaks: dict[str, list[torch.Tensor]] = defaultdict(list)
    for feed in feeds if names else ():
        values = network.run(feed, keep=names)
        for name in names:
            peaks[name].append(values[name].abs().amax((0, *range(2, values[name].ndim))))
    return [
        (link, link.gains([torch.stack(peaks[name]).amax(0).cpu().numpy() for name in link.rounded])) for link in found
    ]


def _gate_slope(draws: torch.Tensor) -> float:
    """The a for which x·sigmoid(ax) comes nearest to GELU on these inputs."""
    x = thin(draws, DRAWS)
    errors = (x * (_SLOPES[:, None] * x).sigmoid() - torch.nn.functional.gelu(x)).square().mean(1)
    return float(_SLOPES[errors.argmin()])


@torch.no_grad()
def calibrate(network: Network, feeds: Iterable[Feed]) -> Calibration:
    feeds = list(feeds)
    gains = _gains(network, feeds)
    rounded = activations(network.model)
    layers = [layer for layer in map(linear, network.model.graph) if layer and layer.node.op_type != "ConvTranspose"]
    names = {*rounded, *(layer.node.inputs[0].name for layer in layers)}
    moments = {layer.node.name: Moments() for layer in layers if layer.kernel.shape[1] <= MAX_ROUNDED_INPUTS}
    by_value = {value.name: channel_gains for link, channel_gains in gains for value in link.values}
    useful = useful_ranges(network.model)
    random = torch.Generator().manual_seed(0)
    bounds: dict[str, list[torch.Tensor]] = defaultdict(list)
    draws: dict[str, list[torch.Tensor]] = defaultdict(list)
    for feed in feeds:
        values = network.run(feed, keep=names)
        for name in names.intersection(by_value):
            x = values[name]
            values[name] = x * x.new_tensor(by_value[name]).view(-1, *[1] * (x.ndim - 2))
        for name in sorted(names.intersection(values)):
            if not (isinstance(x := values[name], torch.Tensor) and x.is_floating_point() and x.numel()):
                continue
            low, high = useful.get(name, (-np.inf, np.inf))
            bounds[name].append(_sample_bounds(x).clamp(low, high))
            flat = (x.movedim(1, -1) if x.ndim == 4 else x).flatten()
            draws[name].append(flat[torch.randint(len(flat), (DRAWS,), generator=random)].cpu().clamp(low, high))
        for layer in layers:
            if layer.node.name in moments and isinstance(x := values.get(layer.node.inputs[0].name), torch.Tensor):
                moments[layer.node.name].add(thin(as_rows(x, layer), 2048))
    ranges = {name: _best_range(torch.cat(bounds[name]), torch.cat(draws[name])) for name in bounds}
    gathered = {name: seen for name, seen in moments.items() if seen.count}
    by_layer = {name: (seen.mean[0].cpu().numpy(), seen.covariance().cpu().numpy()) for name, seen in gathered.items()}
    gelus = [found.source.name for found in smooth_activations(network.model) if found.name == "gelu"]
    slopes = {name: _gate_slope(torch.cat(draws[name])) for name in gelus if name in draws}
    return Calibration(ranges, by_layer, {link.name: channel_gains for link, channel_gains in gains}, slopes)


def _sample_bounds(x: torch.Tensor) -> torch.Tensor:
    """[sample, (least, greatest)]"""
    x = x.reshape(1, -1) if x.ndim < 2 else x
    within = tuple(range(1, x.ndim))
    return torch.stack([x.amin(within), x.amax(within)], 1).cpu()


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
