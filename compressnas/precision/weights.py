"""A model's weights in int8, each rounded once however many nodes share it."""

import numpy as np
import onnx_ir as ir

from compressnas.graph import nodes
from compressnas.graph.linear import Linear, linear
from compressnas.precision.calibration import Calibration
from compressnas.precision.equalising import is_depthwise
from compressnas.precision.rounding import Rounded, round_plainly, round_with_feedback, weight_steps


class Weights:
    """Rounds the weights of layers, for a processor that may be `saturating`."""

    def __init__(self, calibration: Calibration, saturating: bool) -> None:
        self._moments = calibration.moments
        self.saturating = saturating
        self._stored: dict[ir.Value, tuple[ir.Value, np.ndarray]] = {}

    def _rounded(self, node: ir.Node, least_steps: np.ndarray | float) -> Rounded:
        layer = Linear(node, None)
        kernel = layer.kernel
        steps = np.maximum(weight_steps(kernel, self.saturating and not is_depthwise(layer)), least_steps)
        steps = steps.astype(np.float32)
        if node.name not in self._moments or (owner := linear(node)) is None:
            return round_plainly(kernel, steps)
        rounded = round_with_feedback(kernel, steps, *self._moments[node.name])
        owner.write(kernel, owner.bias + rounded.drift)
        return rounded

    def of(self, node: ir.Node, least_steps: np.ndarray | float = 0.0) -> tuple[ir.Value, np.ndarray]:
        """The integers, laid out as the node reads them, and each output's step. The bias takes up the mean error."""
        stored = node.inputs[1]
        if stored not in self._stored:
            rounded = self._rounded(node, least_steps)
            integers = rounded.integers.T if Linear(node, None).stored_output_axis else rounded.integers
            self._stored[stored] = nodes.add_constant(node.graph, integers, f"{stored.name}.int8"), rounded.steps
        return self._stored[stored]
