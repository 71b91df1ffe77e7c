"""Lower a float model's precision with ONNX Runtime's tools."""

import logging
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import TensorsData

from compressnas.execution.network import Network
from compressnas.graph import nodes
from compressnas.graph.nodes import operator
from compressnas.graph.runtime import Feed

Ranges = dict[str, tuple[float, float]]

PER_CHANNEL_OPSET = 13
# Convolutions get fixed ranges. These join them when they follow one, so that the data stays in int8.
_FOLLOWERS = {"Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "MaxPool", "AveragePool"}
_FOLLOWERS |= {"GlobalAveragePool", "Reshape", "Flatten", "Slice", "Split", "Pad"}
_CLIP_SHARES = torch.linspace(0.3, 1, 15)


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
def calibrate(network: Network, feeds: Iterable[Feed]) -> Ranges:
    """For each value, the range that loses least to rounding and clipping together."""
    names = set(_activations(static_nodes(network.model, ())))
    bounds: dict[str, list[torch.Tensor]] = {}
    draws: dict[str, list[torch.Tensor]] = {}
    for feed in feeds:
        for name, x in network.run(feed, keep=names).items():
            if name in names and isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel():
                flat = (x.movedim(1, -1) if x.ndim == 4 else x).flatten()
                bounds.setdefault(name, []).append(torch.stack(flat.aminmax()).cpu())
                draws.setdefault(name, []).append(
                    flat[
                        torch.randint(len(flat), (20_000,), generator=torch.Generator().manual_seed(len(bounds[name])))
                    ].cpu()
                )
    return {name: _best_range(torch.stack(bounds[name]), torch.cat(draws[name])) for name in bounds}


def _best_range(bounds: torch.Tensor, draws: torch.Tensor) -> tuple[float, float]:
    low, high = _CLIP_SHARES * bounds[:, 0].min().clamp(max=0), _CLIP_SHARES * bounds[:, 1].max().clamp(min=0)
    tails = draws[(draws < low[0]) | (draws > high[0])]
    clipping = (tails - tails.clamp(low[:, None], high[:, None])).square().sum(1) / len(draws)
    # A clipped peak is a strong feature, and its error is a bias, so it counts for more than rounding noise.
    best = int((((high - low) / 255) ** 2 / 12 * (draws != 0).float().mean() + 8 * clipping).argmin())
    return float(low[best]), float(high[best])


def to_int8(model: ir.Model, floats: Collection[str], ranges: Ranges | None, reduce_range: bool) -> bytes:
    """`floats` names the nodes to leave alone. Without ranges, the model is only good for timing.

    Processors without VNNI saturate on 8-bit weights; `reduce_range` keeps to 7.
    """
    chosen = static_nodes(model, floats)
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
            proto = _static(proto, chosen, ranges, reduce_range)
        if dynamic:
            path = Path(folder, "dynamic.onnx")
            quantization.quantize_dynamic(
                proto,
                path,
                ["MatMul", "LSTM"],
                True,
                reduce_range,
                nodes_to_quantize=dynamic,
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
            proto = onnx.load(path)
    return _with_interface_of(model, proto)


def _static(
    proto: onnx.ModelProto, chosen: list[ir.Node], ranges: Ranges | None, reduce_range: bool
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
    quantizer = quantization.QDQQuantizer(
        proto,
        per_channel=True,
        reduce_range=reduce_range,
        weight_qType=quantization.QuantType.QInt8,
        activation_qType=quantization.QuantType.QUInt8,
        tensors_range=TensorsData(quantization.CalibrationMethod.MinMax, known),
        nodes_to_quantize=[node.name for node in chosen],
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in chosen}),
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm"]},
    )
    return quantizer.quantize_model()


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
