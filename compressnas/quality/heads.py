"""What a model's outputs mean, and so how a difference in them is weighed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from compressnas.graph.nodes import REARRANGING, attribute, operator

CONFIDENCE = 0.55  # Class scores are softened to this mean top probability, so that sure samples say something too.
SCALES = torch.logspace(-1, 1, 41, base=2)
_CLASS_NAME = re.compile(r"logit|class|prob", re.IGNORECASE)


@dataclass(frozen=True)
class Head:
    value: str
    class_axis: int | None
    variance: float
    temperature: float = 1.0

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """A mean over samples. For small differences it is the square that `probe` estimates."""
        student, teacher = student.float(), teacher.float()
        if student.shape != teacher.shape:  # An inner value at a lower resolution; the outputs still count.
            return student.new_zeros(())
        if self.class_axis is None:
            return (student - teacher).square().mean() / self.variance
        ours, theirs = ((x / self.temperature).log_softmax(self.class_axis) for x in (student, teacher))
        return 2 * (theirs.exp() * (theirs - ours)).sum(self.class_axis).mean()

    def by_scale(self, student: Tensor, teacher: Tensor, scales: Tensor = SCALES) -> Tensor:
        """The divergence at each of `scales` times the student's class scores, which changes none of its answers."""
        if self.class_axis is None:
            return self.divergence(student, teacher).cpu().expand(len(scales))
        return torch.stack([self.divergence(student * scale, teacher) for scale in scales.tolist()]).cpu()

    def probe(self, teacher: Tensor, samples: int, random: torch.Generator) -> Tensor:
        """A random direction v with E[(v·Δ)²] = the divergence of Δ, summed over the samples."""
        noise = torch.randn(teacher.shape, generator=random).to(teacher.device)
        if self.class_axis is None:
            return noise * (samples / teacher.numel() / self.variance) ** 0.5
        odds = (teacher / self.temperature).softmax(self.class_axis)
        noise = noise * odds.sqrt()
        positions = teacher.numel() / teacher.shape[self.class_axis] / samples
        return (noise - odds * noise.sum(self.class_axis, keepdim=True)) / self.temperature / positions**0.5


def softening(outputs: Sequence[np.ndarray], axis: int) -> float:
    scores = torch.cat([torch.from_numpy(x).float().movedim(axis, -1).flatten(0, -2)[:4096] for x in outputs])
    temperatures = (1.25**step for step in range(6))
    return next((t for t in temperatures if (scores / t).softmax(-1).amax(-1).mean() <= CONFIDENCE), 1.25**6)


def final_softmax(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    if operator(node) == "Identity":
        return final_softmax(node.inputs[0])
    return node if operator(node) in ("Softmax", "LogSoftmax") else None


def _from_linear_layer(value: ir.Value) -> bool:
    node = value.producer()
    if operator(node) in (*REARRANGING, "Add", "Cast"):
        return any(map(_from_linear_layer, node.inputs))
    return operator(node) in ("Gemm", "MatMul", "GlobalAveragePool", "ReduceMean")


def class_axis(value: ir.Value, outputs: Sequence[np.ndarray], labels: np.ndarray | None) -> int | None:
    """The axis along which a value holds class scores, judged from the graph, the labels and some of its outputs."""
    shape = outputs[0].shape
    if (softmax := final_softmax(value)) is not None:
        return attribute(softmax, "axis", 1 if softmax.graph.opset_imports[""] < 13 else -1) % len(shape)
    if len(shape) < 2 or outputs[0].dtype.kind != "f":
        return None
    if labels is not None and labels.dtype.kind in "iu":
        for axis in (len(shape) - 1, 1):
            if shape[axis] > 1 and labels.size * shape[axis] == outputs[0].size:
                return axis
    if shape[-1] < 2 or not _from_linear_layer(value):
        return None
    scores = torch.from_numpy(np.concatenate([x.reshape(-1, shape[-1]) for x in outputs]).astype(np.float32))
    # Trained class scores single out one class, a different one for different samples, without being huge.
    odds = scores.softmax(-1)
    decisive = odds.amax(-1).median() > 0.4 + 0.8 / shape[-1] and scores.abs().max() < 100
    varied = len(odds.argmax(-1).unique()) >= min(3, shape[-1])
    return len(shape) - 1 if _CLASS_NAME.search(value.name) or (decisive and varied) else None


def variance_across(outputs: Sequence[np.ndarray]) -> float:
    """Each element centred on its mean over the samples, where their shapes allow it."""
    alike = [x.astype(np.float64) for x in outputs if x.shape == outputs[0].shape]
    spread = np.var(alike, axis=0, ddof=1).mean() if len(alike) > 1 else alike[0].var()
    return float(max(spread, 1e-8 * np.square(alike[0]).mean(), 1e-30))
