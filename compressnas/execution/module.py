"""A model as a PyTorch module for users to keep, train and export."""

import re
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from compressnas.errors import InputError
from compressnas.execution.network import Network
from compressnas.graph import nodes
from compressnas.graph.flow.guard import Guard, guard_of, guarded
from compressnas.graph.linear import producing_layer
from compressnas.graph.storage import from_bytes, to_bytes

# What each input after the first is called, where that is more than a weight and a bias.
_ROLES = {
    **dict.fromkeys(nodes.RECURRENT, ("weight", "recurrence", "bias", "lengths", "initial_h", "initial_c")),
    "BatchNormalization": ("weight", "bias", "running_mean", "running_var"),
    "Add": ("bias",),
}


def _free_name(holder: nn.Module, hint: str) -> str:
    name = re.sub(r"\W+", "_", hint).strip("_") or "layer"
    while hasattr(holder, name):
        name += "_"
    return name


def _place(node: ir.Node, value: ir.Value) -> tuple[ir.Node, str]:
    """The layer that a constant belongs to, and what it is there."""
    if node.op_type == "Add" and (layer := producing_layer(node.outputs[0])):
        return layer.node, "bias"
    roles = _ROLES.get(node.op_type, ("weight", "bias"))
    return node, roles[min(max(node.inputs.index(value) - 1, 0), len(roles) - 1)]


class GraphModule(Network):
    """A graph module is a network that can be saved and copied, with its parameters named as `layer.weight`."""

    _guard: Guard | None = None  # Modules that were saved without one have none.

    def __init__(self, model: ir.Model, baked_batch: int | None = None) -> None:
        super().__init__(model, baked_batch=baked_batch)
        self._baked_batch = baked_batch
        self._guard = guard_of(model)
        self._places: dict[str, tuple[str, str]] = {}
        weights = self.weights
        del self.weights
        layers: dict[ir.Node, str] = {}
        for step in self.steps:
            for value in filter(None, step.node.inputs):
                if value.name not in self._slots or value.name in self._places:
                    continue
                node, role = _place(step.node, value)
                if node not in layers:
                    layers[node] = _free_name(self, node.name or node.op_type)
                    self.add_module(layers[node], nn.Module())
                layer = self.get_submodule(layers[node])
                role = _free_name(layer, role)
                layer.register_parameter(role, weights[self._slots[value.name]])
                self._places[value.name] = layers[node], role

    def weight(self, name: str) -> Tensor:
        layer, role = self._places[name]
        return getattr(getattr(self, layer), role)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        if self._guard and not (torch.compiler.is_exporting() or torch.jit.is_tracing()):
            given = dict(zip(self.input_names, inputs, strict=False)) | named
            types = {value.name: value.dtype.numpy() for value in self.model.graph.inputs}
            feed = {name: np.asarray(self._to_array(given[name]), types[name]) for name in self.input_names}
            if not self._guard.admits(feed):
                raise InputError(
                    f"This module holds only what the model computes where {self._guard.words}; "
                    "run the ONNX file on other inputs."
                )
        return super().forward(*inputs, **named)

    def to_onnx(self) -> bytes:
        """The graph as it came, with its names and dynamic axes, holding the weights as they are now."""
        self.store()
        return guarded(to_bytes(self.model), self._guard)

    def __getstate__(self) -> dict[str, Any]:
        """Steps hold closures and sessions, so they are made again. The weights are saved once, as parameters."""
        skeleton = nodes.copy(self.model)
        for name in self._slots:
            nodes.set_constant(skeleton.graph.initializers[name], np.zeros(0))
        return super().__getstate__() | {"model": to_bytes(skeleton), "steps": [], "_on_device": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"model": from_bytes(state["model"])})
        self.store()
        self.steps = Network(self.model, baked_batch=self._baked_batch).steps
