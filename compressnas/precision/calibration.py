"""Which values are rounded to int8, and their ranges on the samples."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from compressnas.execution.network import Network
from compressnas.graph.linear import linear
from compressnas.graph.runtime import Feed
from compressnas.precision.equalising import even_gains, links
from compressnas.precision.placement import activations, useful_ranges
from compressnas.recovery.patches import as_rows
from compressnas.recovery.probes import Moments, thin

CALIBRATION_SAMPLES = 48
MAX_ROUNDED_INPUTS = 4096
DRAWS = 30_000
_CLIPPED_SHARES = torch.linspace(0.7, 0, 15)


@dataclass(frozen=True)
class Calibration:
    """Holds what the samples showed of the values that int8 rounds."""

    ranges: dict[str, tuple[float, float]]  # For each value, what loses least to rounding and clipping together.
    moments: dict[str, tuple[np.ndarray, np.ndarray]]  # For each layer, its input channels' mean and covariance.
    gains: dict[str, np.ndarray]  # That even out some values' channels. The ranges and moments already include them.


def _gains(network: Network, feeds: Sequence[Feed]) -> dict[str, np.ndarray]:
    names = {link.value for link in links(network.model)}.intersection(network.position)
    peaks: dict[str, list[torch.Tensor]] = defaultdict(list)
    for feed in feeds if names else ():
        values = network.run(feed, keep=names)
        for name in names:
            peaks[name].append(values[name].abs().transpose(0, 1).flatten(1).amax(1))
    return {name: even_gains(torch.stack(seen).amax(0).cpu().numpy()) for name, seen in peaks.items()}


@torch.no_grad()
def calibrate(network: Network, feeds: Iterable[Feed]) -> Calibration:
    feeds = list(feeds)
    gains = _gains(network, feeds)
    rounded = activations(network.model)
    layers = [layer for layer in map(linear, network.model.graph) if layer and layer.node.op_type != "ConvTranspose"]
    names = {*rounded, *(layer.node.inputs[0].name for layer in layers)}
    moments = {layer.node.name: Moments() for layer in layers if layer.kernel.shape[1] <= MAX_ROUNDED_INPUTS}
    by_value = {name: gains[link.value] for link in links(network.model) if link.value in gains for name in link.values}
    useful = useful_ranges(network.model)
    random = torch.Generator().manual_seed(0)
    bounds: dict[str, list[torch.Tensor]] = defaultdict(list)
    draws: dict[str, list[torch.Tensor]] = defaultdict(list)
    for feed in feeds:
        values = network.run(feed, keep=names)
        for name, channel_gains in by_value.items():
            x = values[name]
            values[name] = x * x.new_tensor(channel_gains).view(-1, *[1] * (x.ndim - 2))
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
    return Calibration(ranges, by_layer, gains)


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
