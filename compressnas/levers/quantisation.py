"""Lower a float model's precision with ONNX Runtime's tools."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import TensorsData

from compressnas.execution.network import Network
from compressnas.graph import nodes
from compressnas.graph.linear import Linear, linear
from compressnas.graph.nodes import operator
from compressnas.graph.runtime import Feed
from compressnas.levers.indexed_quantiser import IndexedQuantiser
from compressnas.levers.rounding import round_weights
from compressnas.recovery.patches import as_rows
from compressnas.recovery.probes import Moments, thin

CALIBRATION_SAMPLES = 48
MAX_ROUNDED_INPUTS = 4096
DRAWS = 30_000
PER_CHANNEL_OPSET = 13
# Convolutions get fixed ranges. These join them when they follow one, so that the data stays in int8.
_FOLLOWERS = {"Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "MaxPool", "AveragePool"}
_FOLLOWERS |= {"GlobalAveragePool", "Reshape", "Flatten", "Slice", "Split", "Pad"}
_CLIP_SHARES = torch.linspace(0.3, 1, 15)


@dataclass(frozen=True)
class Calibration:
    ranges: dict[str, tuple[float, float]]  # For each value, what loses least to rounding and clipping together.
    moments: dict[str, tuple[np.ndarray, np.ndarray]]  # For each layer, its input channels' mean and covariance.


@contextmanager
def _quiet() -> Iterator[None]:
    """The tools advise the root logger to run steps that canonical graphs do not need."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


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


def _activations(chosen: Iterable[ir.Node]) -> list[str]:
    values = (value for node in chosen for value in (*nodes.reads(node), *node.outputs))
    return list(dict.fromkeys(value.name for value in values if value.const_value is None))


@torch.no_grad()
def calibrate(network: Network, feeds: Iterable[Feed]) -> Calibration:
    names = set(_activations(static_nodes(network.model, ())))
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
                bounds[name].append(torch.stack(flat.aminmax()).cpu())
                draws[name].append(flat[torch.randint(len(flat), (DRAWS,), generator=random)].cpu())
        for layer in layers:
            if layer.node.name in moments and isinstance(x := values.get(layer.node.inputs[0].name), torch.Tensor):
                moments[layer.node.name].add(thin(as_rows(x, layer), 2048))
    return Calibration(
        {name: _best_range(torch.stack(bounds[name]), torch.cat(draws[name])) for name in bounds},
        {
            name: (own.mean[0].cpu().numpy(), own.covariance().cpu().numpy())
            for name, own in moments.items()
            if own.count
        },
    )


def _best_range(bounds: torch.Tensor, draws: torch.Tensor) -> tuple[float, float]:
    low, high = _CLIP_SHARES * bounds[:, 0].min().clamp(max=0), _CLIP_SHARES * bounds[:, 1].max().clamp(min=0)
    tails = draws[(draws < low[0]) | (draws > high[0])]
    clipping = (tails - tails.clamp(low[:, None], high[:, None])).square().sum(1) / len(draws)
    # A clipped peak is a strong feature, and its error is a bias, so it counts for more than rounding noise.
    best = int((((high - low) / 255) ** 2 / 12 * (draws != 0).float().mean() + 8 * clipping).argmin())
    return float(low[best]), float(high[best])


def _may_saturate(layer: Linear, calibration: Calibration) -> bool:
    """Without VNNI, pairs of products are summed in 16 bits. A signed input's large zero point overflows that."""
    depthwise = layer.groups > 1 and layer.kernel.shape[1] == 1
    return not depthwise and (
        layer.node.op_type == "MatMul" or calibration.ranges.get(layer.node.inputs[0].name, (0,))[0] < 0
    )


def _shield(model: ir.Model, floats: Collection[str], rounded: set[str]) -> None:
    """ONNX Runtime quantises a float layer between two int8 values by itself, and coarsely. A copy hides the layer."""
    for node in list(model.graph):
        if node.name in floats and operator(node) in ("Conv", "Gemm") and node.inputs[0].name in rounded:
            node.replace_input_with(0, nodes.insert(node, "Sum", [node.inputs[0]]))


def to_int8(model: ir.Model, floats: Collection[str], calibration: Calibration | None, saturating: bool) -> bytes:
    """`floats` names the nodes to leave alone. Without a calibration, the model is only good for timing.

    For a `saturating` processor, the weights at risk keep to 7 bits.
    """
    model, narrow = nodes.copy(model), []
    for layer in filter(None, map(linear, model.graph)):
        if calibration and layer.node.name in calibration.moments and layer.node.name not in floats:
            reduced = saturating and _may_saturate(layer, calibration)
            round_weights(layer, *calibration.moments[layer.node.name], levels=64 if reduced else 127)
            narrow += [layer] * (reduced and layer.node.op_type != "MatMul")
    chosen = static_nodes(model, floats)
    _shield(model, floats, set(_activations(chosen)))
    dynamic = [
        node.name
        for node in model.graph
        if operator(node) in ("MatMul", "LSTM")
        and nodes.constant(node.inputs[1]) is not None
        and node.name not in floats
    ]
    proto = ir.to_proto(model)
    with _quiet(), tempfile.TemporaryDirectory() as folder:
        if chosen:
            proto = _static(proto, chosen, calibration.ranges if calibration else None, narrow)
        if dynamic:
            path = Path(folder, "dynamic.onnx")
            quantization.quantize_dynamic(
                proto,
                path,
                ["MatMul", "LSTM"],
                True,
                saturating,
                nodes_to_quantize=dynamic,
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
            proto = onnx.load(path)
    return _with_interface_of(model, proto)


def _static(
    proto: onnx.ModelProto,
    chosen: list[ir.Node],
    ranges: dict[str, tuple[float, float]] | None,
    narrow: list[Linear],
    symmetric: bool = False,
) -> onnx.ModelProto:
    if nodes.opset(chosen[0].graph) < PER_CHANNEL_OPSET:
        proto = onnx.version_converter.convert_version(proto, PER_CHANNEL_OPSET)
        proto.ir_version = max(proto.ir_version, 7)
    proto = onnx.shape_inference.infer_shapes(proto)
    known = {}
    for name in _activations(chosen):
        if ranges is None or name in ranges:
            known[name] = tuple(np.array(bound, np.float32) for bound in ((0, 6) if ranges is None else ranges[name]))
    for node in reversed(chosen):  # A range that ends where the activation clips lets the runtime drop the activation.
        if node.op_type in ("Relu", "Clip") and nodes.sole_user(node.inputs[0]) and node.outputs[0].name in known:
            known[node.inputs[0].name] = known[node.outputs[0].name]
    overrides = {
        layer.node.inputs[1].name: [{"axis": layer.stored_output_axis, "symmetric": True, "reduce_range": True}]
        for layer in narrow
    }
    quantizer = IndexedQuantiser(
        proto,
        per_channel=True,
        reduce_range=False,
        weight_qType=quantization.QuantType.QInt8,
        activation_qType=quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
        tensors_range=TensorsData(quantization.CalibrationMethod.MinMax, known),
        nodes_to_quantize=[node.name for node in chosen],
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in chosen}),
        extra_options={
            "OpTypesToExcludeOutputQuantization": ["Gemm", *["Conv", "MatMul"] * symmetric],
            "TensorQuantOverrides": overrides,
            "ActivationSymmetric": symmetric,
            "QuantizeBias": not symmetric,
        },
    )
    return quantizer.quantize_model()


def to_symmetric_int8(model: ir.Model, floats: Collection[str], calibration: Calibration | None) -> bytes:
    """The form that TensorRT takes: no zero points, float biases, and only the layers' inputs rounded."""
    model = nodes.copy(model)
    layers = [own for own in map(linear, model.graph) if own and own.node.op_type != "ConvTranspose"]
    layers = [own for own in layers if own.node.name not in floats]
    ranges = calibration.ranges if calibration else None
    layers = [own for own in layers if ranges is None or own.node.inputs[0].name in ranges]
    for layer in layers:
        if calibration and layer.node.name in calibration.moments:
            round_weights(layer, *calibration.moments[layer.node.name], levels=127)
    proto = ir.to_proto(model)
    if layers:
        with _quiet():
            proto = _static(proto, [layer.node for layer in layers], ranges, [], symmetric=True)
    return _with_interface_of(model, proto)


def to_fp16(model: ir.Model, floats: Collection[str]) -> bytes:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with _quiet():
        proto = convert_float_to_float16(ir.to_proto(model), keep_io_types=True, node_block_list=list(floats))
    return _with_interface_of(model, proto)


def _with_interface_of(model: ir.Model, proto: onnx.ModelProto) -> bytes:
    """The tools sign the model and infer its outputs' shapes anew; a drop-in replacement keeps the original's."""
    lowered = ir.from_proto(proto)
    lowered.graph.sort()
    lowered.producer_name, lowered.producer_version = model.producer_name, model.producer_version
    lowered.metadata_props.clear()
    lowered.metadata_props.update(model.metadata_props)
    for ours, theirs in zip(lowered.graph.outputs, model.graph.outputs, strict=True):
        ours.shape = theirs.shape
    used = {node.domain for node in lowered.graph.all_nodes()} | set(model.opset_imports)
    for domain in set(lowered.opset_imports) - used:
        del lowered.opset_imports[domain]
    return ir.to_proto(lowered).SerializeToString()
