"""A smaller model, with what is needed to compare its inner values with the original's."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from compressnas.execution.network import Network
from compressnas.graph import nodes
from compressnas.graph.linear import linear
from compressnas.training.teacher import Teacher


@dataclass
class Student:
    """A model that levers edit, beside the one that its recovery follows."""

    model: ir.Model
    # The original, with side branches that compute the values which only the student has. Names match across the two.
    guide: ir.Model
    side_values: list[str] = field(default_factory=list)
    kept: dict[str, dict[int, np.ndarray]] = field(default_factory=dict)  # Value -> axis -> the positions that stay.
    # Its outputs' rows line up with the guide's and not with the original's, as a detector's do at another resolution.
    follows_guide: bool = False
    # `kept` on a device, since each upload makes the host wait for a GPU.
    _picks: dict[tuple[str, int, torch.device], Tensor] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(cls, model: ir.Model) -> Student:
        """A student that no lever has changed yet."""
        return cls(nodes.copy(model), nodes.copy(model))

    def reference(self, teacher: Teacher) -> Network:
        """The network whose outputs the student's are compared with, element by element."""
        return teacher.executor(self.guide) if self.follows_guide else teacher.network

    def narrowed(self, name: str, original: Tensor) -> Tensor:
        """One of the original's values, without the channels that the student lacks."""
        for axis, positions in self.kept.get(name, {}).items():
            key = name, axis, original.device
            if key not in self._picks:
                self._picks[key] = torch.as_tensor(positions, device=original.device)
            picks = self._picks[key]
            if axis == 1 and original.ndim == 4:  # Stay channels-last.
                original = original.movedim(1, -1).index_select(-1, picks).movedim(-1, 1)
            else:
                original = original.index_select(axis, picks)
        return original

    def heir_of(self, elder: Student) -> Student:
        """This student with slices of the weights of a wider one of the same layers, which becomes its guide."""

        def within(name: str, elders_name: str) -> dict[int, np.ndarray]:
            had = elder.kept.get(elders_name, {})
            return {
                axis: np.searchsorted(had[axis], stay) if axis in had else stay
                for axis, stay in self.kept.get(name, {}).items()
            }

        elders = nodes.by_name(elder.model)
        for node in self.model.graph:
            if node.name not in elders:
                continue
            for value, theirs in zip(node.inputs, elders[node.name].inputs, strict=False):
                ours, array = nodes.constant(value), nodes.constant(theirs)
                if ours is not None and ours.dtype.kind == "f" and array is not None:
                    for axis, positions in within(value.name, theirs.name).items():
                        array = array.take(positions, axis)
                    nodes.set_constant(value, array[tuple(map(slice, ours.shape))])  # A lower rank is a prefix.
        for layer in filter(None, map(linear, self.model.graph)):
            old = linear(elders.get(layer.node.name))
            if layer.bias_value is None and old and old.bias_value is not None:  # Its refit added one.
                channels = within(layer.output.name, layer.output.name).get(1, slice(len(layer.kernel)))
                layer.write(layer.kernel, old.bias[channels])
        kept = {name: within(name, name) for name in self.kept}
        return Student(self.model, elder.model, kept=kept, follows_guide=self.follows_guide)

    def target(self, name: str, original: Tensor, shape: torch.Size) -> Tensor | None:
        """What the student's value of this name should be; None where the two cannot be compared."""
        if any(axis >= original.ndim or p[-1] >= original.shape[axis] for axis, p in self.kept.get(name, {}).items()):
            return None
        original = self.narrowed(name, original)
        if original.ndim == 4 and original.shape[:2] == shape[:2] and original.shape != shape:
            original = F.interpolate(original, shape[2:], mode="bilinear")
        return original if original.shape == shape else None
