"""Last corrections to a student's class scores: their confidence, and a CTC model's readiness to stay blank."""

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from compressnas.graph.linear import Linear, producing_layer
from compressnas.graph.nodes import REARRANGING, operator
from compressnas.quality.heads import SCALES, ScoresHead
from compressnas.recovery.student import Student
from compressnas.training.teacher import Teacher

RESCALING_SAMPLES, BLANK_SAMPLES = 48, 128
MAX_BLANK_SHIFT = 1.5
_SCALE_BLIND = ("ArgMax", "ArgMin", "Shape")


def _private_layer(scores: ir.Value, teacher: Teacher) -> Linear | None:
    """The layer that gives class scores, unless a change of their scale would reach anything but their reading."""
    reached = [scores]
    for value in reached:
        for user in value.consumers():
            if operator(user) in _SCALE_BLIND:
                continue
            if operator(user) not in (*REARRANGING, "Softmax", "LogSoftmax"):
                return None
            reached += user.outputs
    other_heads = {head.value for head in teacher.heads if head.class_axis is None}
    return None if any(value.name in other_heads for value in reached) else producing_layer(scores)


def _blank_leads(scores: Tensor, head: ScoresHead) -> np.ndarray:
    """For each frame, by how much the blank beats the best symbol."""
    assert head.blank is not None
    table = scores.movedim(head.axis, -1).flatten(0, -2).clone()
    blanks = table[:, head.blank].clone()
    table[:, head.blank] = -torch.inf
    return (blanks - table.amax(1)).cpu().numpy()


def _shift_blank(layer: Linear, blank: int, ours: np.ndarray, theirs: np.ndarray) -> None:
    """An unsure student spreads its belief over several symbols, and the blank wins. Make it write as much again."""
    written = float(np.mean(theirs < 0))
    if written != np.mean(ours < 0) and np.isfinite(ours).all():
        bias = layer.bias
        bias[blank] -= np.clip(np.quantile(ours, written), -MAX_BLANK_SHIFT, MAX_BLANK_SHIFT)
        layer.write(layer.kernel, bias)


@torch.no_grad()
def rescale_scores(student: Student, teacher: Teacher) -> None:
    """Least squares shrinks class scores, and a smaller image changes their scale. Restore their confidence."""
    values = {value.name: value for node in student.model.graph for value in node.outputs}
    scored = [head for head in teacher.heads if isinstance(head, ScoresHead)]
    layers = [(head, layer) for head in scored if (layer := _private_layer(values[head.value], teacher))]
    if not layers:
        return
    network, reference = teacher.executor(student.model), student.reference(teacher)
    curves = torch.zeros(len(layers), len(SCALES))
    leads: dict[str, list[list[np.ndarray]]] = {head.value: [] for head, _ in layers if head.blank is not None}
    seen = 0
    # The choosing split, because on the samples that it was fitted to the student is surer than it will be.
    for batch in teacher.batches(teacher.samples.choose[: BLANK_SAMPLES if leads else RESCALING_SAMPLES]):
        runs = network.run(batch.feed), reference.run(batch.feed)
        for curve, (head, _) in zip(curves, layers, strict=True):
            ours, theirs = (run[head.value] for run in runs)
            if seen < RESCALING_SAMPLES:
                curve += head.by_scale(ours, theirs, SCALES).cpu()
            if head.value in leads:
                leads[head.value].append([_blank_leads(scores, head) for scores in (ours, theirs)])
        seen += len(batch.indices)
    for curve, (head, layer) in zip(curves, layers, strict=True):
        if head.blank is not None:
            _shift_blank(layer, head.blank, *map(np.concatenate, zip(*leads[head.value], strict=True)))
        if curve.min() < 0.95 * curve[len(SCALES) // 2]:
            scale = float(SCALES[curve.argmin()])
            layer.write(layer.kernel * scale, layer.bias * scale)
