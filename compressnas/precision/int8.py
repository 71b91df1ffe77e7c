"""Lower a float model to int8 with ONNX Runtime's tools."""

import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import TensorsData

from compressnas.graph import nodes
from compressnas.graph.linear import Linear, linear
from compressnas.graph.nodes import operator
from compressnas.graph.storage import from_proto, to_proto
from compressnas.precision.calibration import Calibration
from compressnas.precision.equalising import equalise, is_depthwise
from compressnas.precision.indexed_quantiser import IndexedQuantiser
from compressnas.precision.placement import activations, learned_layers, static_nodes
from compressnas.precision.rounding import round_weights
from compressnas.precision.runtime_tools import quiet, with_interface_of

PER_CHANNEL_OPSET = 13
HIGH_MEAN = 0.2  # Of an input's range.


def _may_saturate(layer: Linear, calibration: Calibration) -> bool:
    """Without VNNI, pairs of products are summed in 16 bits.

    Inputs that are often high in their range overflow that: signed ones, through their zero point, and pixels.
    """
    low, high = calibration.ranges.get(layer.node.inputs[0].name, (0, np.inf))
    often_high = low < 0 or calibration.moments[layer.node.name][0].mean() > HIGH_MEAN * high
    return not is_depthwise(layer) and (layer.node.op_type == "MatMul" or bool(often_high))


def _shield(model: ir.Model, floats: Collection[str], rounded: set[str]) -> None:
    """ONNX Runtime quantises a float layer between two int8 values by itself, and coarsely. A copy hides the layer."""
    for node in list(model.graph):
        if node.name in floats and operator(node) in ("Conv", "Gemm") and node.inputs[0].name in rounded:
            node.replace_input_with(0, nodes.insert(node, "Sum", [node.inputs[0]]))


def to_int8(model: ir.Model, floats: Collection[str], calibration: Calibration | None, saturating: bool) -> bytes:
    """`floats` names the nodes to leave alone. Without a calibration, the model is only good for timing.

    For a `saturating` processor, the weights at risk keep to 7 bits.
    """
    model = nodes.copy(model)
    if calibration:
        equalise(model, calibration.gains)
    narrow = []
    for layer in filter(None, map(linear, learned_layers(model))):
        if calibration and layer.node.name in calibration.moments and layer.node.name not in floats:
            reduced = saturating and _may_saturate(layer, calibration)
            round_weights(layer, *calibration.moments[layer.node.name], levels=64 if reduced else 127)
            if reduced and layer.node.op_type != "MatMul":
                narrow.append(layer)
    chosen = static_nodes(model, floats)
    _shield(model, floats, set(activations(chosen)))
    dynamic = [
        node.name
        for node in learned_layers(model)
        if operator(node) in ("MatMul", "LSTM")
        and nodes.constant(node.inputs[1]) is not None
        and node.name not in floats
    ]
    proto = to_proto(model)
    with quiet(), tempfile.TemporaryDirectory() as folder:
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
    return with_interface_of(model, proto)


def _upgraded(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The converter turns attributes into Constant nodes, which the quantiser would take for computed values."""
    model = from_proto(onnx.version_converter.convert_version(proto, PER_CHANNEL_OPSET))
    model.ir_version = max(model.ir_version, 7)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return to_proto(model)


def _static(
    proto: onnx.ModelProto,
    chosen: list[ir.Node],
    ranges: dict[str, tuple[float, float]] | None,
    narrow: list[Linear],
    symmetric: bool = False,
) -> onnx.ModelProto:
    if nodes.opset(chosen[0].graph) < PER_CHANNEL_OPSET:
        proto = _upgraded(proto)
    proto = onnx.shape_inference.infer_shapes(proto)
    known = {}
    for name in activations(chosen):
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
            "OpTypesToExcludeOutputQuantization": ["Gemm", "Conv", "MatMul"] if symmetric else ["Gemm"],
            "TensorQuantOverrides": overrides,
            "ActivationSymmetric": symmetric,
            "QuantizeBias": not symmetric,
        },
    )
    return quantizer.quantize_model()


def to_symmetric_int8(model: ir.Model, floats: Collection[str], calibration: Calibration | None) -> bytes:
    """The form that TensorRT takes: no zero points, float biases, and only the layers' inputs rounded."""
    model = nodes.copy(model)
    if calibration:
        equalise(model, calibration.gains)
    layers = [layer for layer in map(linear, learned_layers(model)) if layer and layer.node.op_type != "ConvTranspose"]
    layers = [layer for layer in layers if layer.node.name not in floats]
    ranges = calibration.ranges if calibration else None
    layers = [layer for layer in layers if ranges is None or layer.node.inputs[0].name in ranges]
    for layer in layers:
        if calibration and layer.node.name in calibration.moments:
            round_weights(layer, *calibration.moments[layer.node.name], levels=127)
    proto = to_proto(model)
    if layers:
        with quiet():
            proto = _static(proto, [layer.node for layer in layers], ranges, [], symmetric=True)
    return with_interface_of(model, proto)
