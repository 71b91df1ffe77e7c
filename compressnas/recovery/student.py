"""A smaller model, with what is needed to compare its inner values with the original's."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass
class Student:
    model: ir.Model
    # The original, with side branches that compute the values which only the student has. Names match across the two.
    guide: ir.Model
    side_values: list[str] = field(default_factory=list)
    kept: dict[str, dict[int, np.ndarray]] = field(default_factory=dict)  # Value -> axis -> the positions that stay.

    def narrowed(self, name: str, original: Tensor) -> Tensor:
        """One of the original's values, without the channels that the student lacks."""
        for axis, positions in self.kept.get(name, {}).items():
            picks = torch.as_tensor(positions, device=original.device)
            if axis == 1 and original.ndim == 4:  # Stay channels-last.
                original = original.movedim(1, -1).index_select(-1, picks).movedim(-1, 1)
            else:
                original = original.index_select(axis, picks)
        return original

    def target(self, name: str, original: Tensor, shape: torch.Size) -> Tensor | None:
        """What the student's value of this name should be; None where the two cannot be compared."""
        if any(axis >= original.ndim or p[-1] >= original.shape[axis] for axis, p in self.kept.get(name, {}).items()):
            return None
        original = self.narrowed(name, original)
        if original.ndim == 4 and original.shape[:2] == shape[:2] and original.shape != shape:
            original = F.interpolate(original, shape[2:], mode="bilinear")
        return original if original.shape == shape else None
