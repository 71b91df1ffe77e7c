"""Lower a float model to int8."""

from collections.abc import Collection
from dataclasses import replace

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, NameFixPass

from compressnas.graph import nodes
from compressnas.graph.storage import from_proto, to_bytes, to_proto
from compressnas.precision.calibration import Calibration
from compressnas.precision.dynamic import has_dynamic_form, store_tables, write_dynamic
from compressnas.precision.equalising import equalise
from compressnas.precision.placement import learned_layers, static_nodes
from compressnas.precision.rewriting import block_stems, part_sums_from_norms, write_as_gates
from compressnas.precision.static import calibrated_nodes, signed_layers, write_symmetric, write_unsigned
from compressnas.precision.weights import Weights

STATIC_OPSET, DYNAMIC_OPSET = 13, 11  # For a step per channel, and for DynamicQuantizeLinear.


def _at_opset(model: ir.Model, opset: int) -> ir.Model:
    if nodes.opset(model.graph) >= opset:
        return model
    upgraded = from_proto(onnx.version_converter.convert_version(to_proto(model), opset))
    upgraded.ir_version = max(upgraded.ir_version, 7 if opset >= STATIC_OPSET else 6)
    # The converter turns attributes into Constant nodes, and infers the outputs' shapes anew.
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(upgraded)
    NameFixPass()(upgraded)
    for ours, theirs in zip(upgraded.graph.outputs, model.graph.outputs, strict=True):
        ours.shape = theirs.shape
    upgraded.metadata_props.update(model.metadata_props)
    return upgraded


def _prepared(model: ir.Model, calibration: Calibration | None) -> tuple[ir.Model, Calibration]:
    """Copies to edit. Without a calibration, the ranges are made up, and the model is only good for timing."""
    model = nodes.copy(model)
    if calibration is None:
        names = [value.name for node in model.graph for value in (*nodes.reads(node), *node.outputs)]
        return model, Calibration(dict.fromkeys(names, (0, 6)), {}, {}, {})
    equalise(model, calibration.gains)
    return model, replace(calibration, ranges=dict(calibration.ranges), moments=dict(calibration.moments))


def to_int8(model: ir.Model, floats: Collection[str], calibration: Calibration | None, saturating: bool) -> bytes:
    """`floats` names the nodes to leave alone. A `saturating` processor gets weights that cannot overflow its sums."""
    model, calibration = _prepared(model, calibration)

    def dynamic() -> list[ir.Node]:
        return [node for node in learned_layers(model) if has_dynamic_form(node) and node.name not in floats]

    if static_nodes(model, floats):
        model = _at_opset(model, STATIC_OPSET)
    elif any(node.op_type == "MatMul" for node in dynamic()):
        model = _at_opset(model, DYNAMIC_OPSET)
    write_as_gates(model, floats, calibration.slopes)
    block_stems(model, floats, calibration)
    weights = Weights(calibration, saturating)
    chosen, products = calibrated_nodes(model, floats, calibration.ranges), dynamic()
    write_unsigned(model, chosen, calibration.ranges, weights)
    write_dynamic(products, weights)
    store_tables(model)
    part_sums_from_norms(model)
    nodes.remove_unused(model.graph)
    return to_bytes(model)


def to_symmetric_int8(model: ir.Model, floats: Collection[str], calibration: Calibration | None) -> bytes:
    model, calibration = _prepared(model, calibration)
    if signed_layers(model, floats, calibration.ranges):
        model = _at_opset(model, STATIC_OPSET)
    layers = signed_layers(model, floats, calibration.ranges)
    write_symmetric(layers, calibration.ranges, Weights(calibration, saturating=False))
    nodes.remove_unused(model.graph)
    return to_bytes(model)
