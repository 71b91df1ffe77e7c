"""Which values are rounded to int8, and their ranges on the samples."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from compressnas.execution.network import Network
from compressnas.graph.activations import smooth_activations
from compressnas.graph.linear import linear
from compressnas.graph.runtime import Feed
from compressnas.precision.equalising import Link, links
from compressnas.precision.placement import activations, useful_ranges
from compressnas.precision.ranges import DRAWS, Spread
from compressnas.quality.heads import Head
from compressnas.recovery.patches import as_rows
from compressnas.recovery.probes import Moments, thin
from compressnas.recovery.relevance import gradients_at

MAX_ROUNDED_INPUTS = 4096
_SLOPES = torch.linspace(1.59, 1.8, 22)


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
    peaks: dict[str, list[Tensor]] = defaultdict(list)
    for feed in feeds if names else ():
        values = network.run(feed, keep=names)
        for name in names:
            peaks[name].append(values[name].abs().amax((0, *range(2, values[name].ndim))))
    return [
        (link, link.gains([torch.stack(peaks[name]).amax(0).cpu().numpy() for name in link.rounded])) for link in found
    ]


def _gate_slope(draws: Tensor) -> float:
    """The a for which x·sigmoid(ax) comes nearest to GELU on these inputs."""
    x = thin(draws, DRAWS)
    errors = (x * (_SLOPES[:, None] * x).sigmoid() - torch.nn.functional.gelu(x)).square().mean(1)
    return float(_SLOPES[errors.argmin()])


def _observed(
    network: Network, feed: Feed, names: set[str], heads: Sequence[Head], random: torch.Generator
) -> dict[str, tuple[Tensor, Tensor | None]]:
    """The values that hold real numbers, each with a probe's gradient if there are heads to probe."""
    with torch.set_grad_enabled(bool(heads)):
        values = network.run(feed, keep=names)
        found = {name: x for name in sorted(names) if isinstance(x := values.get(name), Tensor)}
        gradients = gradients_at(values, list(found), heads, random)
    return {name: (x.detach(), gradients.get(name)) for name, x in found.items() if x.is_floating_point() and x.numel()}


@torch.no_grad()
def calibrate(network: Network, feeds: Iterable[Feed], heads: Sequence[Head] = ()) -> Calibration:
    """With `heads`, ranges are chosen by their effect on the outputs, which takes a backward pass too."""
    feeds = list(feeds)
    gains = _gains(network, feeds)
    rounded = activations(network.model)
    layers = [layer for layer in map(linear, network.model.graph) if layer and layer.node.op_type != "ConvTranspose"]
    names = {*rounded, *(layer.node.inputs[0].name for layer in layers)}
    moments = {layer.node.name: Moments() for layer in layers if layer.kernel.shape[1] <= MAX_ROUNDED_INPUTS}
    by_value = {value.name: channel_gains for link, channel_gains in gains for value in link.values}
    useful = useful_ranges(network.model)
    random = torch.Generator().manual_seed(0)
    spreads: dict[str, Spread] = {}
    for feed in feeds:
        observed = _observed(network, feed, names, heads, random)
        for name, (x, gradient) in observed.items():
            if name in by_value:
                factors = x.new_tensor(by_value[name]).view(-1, *[1] * (x.ndim - 2))
                observed[name] = x, gradient = x * factors, None if gradient is None else gradient / factors
            if name not in spreads:
                spreads[name] = Spread(useful.get(name, (-np.inf, np.inf)))
            spreads[name].add(x, gradient)
        for layer in layers:
            if layer.node.name in moments and (source := layer.node.inputs[0].name) in observed:
                moments[layer.node.name].add(thin(as_rows(observed[source][0], layer), 2048))
    gathered = {name: seen for name, seen in moments.items() if seen.count}
    gelus = [found.source.name for found in smooth_activations(network.model) if found.name == "gelu"]
    return Calibration(
        {name: spread.best_range() for name, spread in spreads.items()},
        {name: (seen.mean[0].cpu().numpy(), seen.covariance().cpu().numpy()) for name, seen in gathered.items()},
        {link.name: channel_gains for link, channel_gains in gains},
        {name: _gate_slope(spreads[name].draws) for name in gelus if name in spreads},
    )
