"""A found network as an ONNX file that can take the teacher's place."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from torch import nn

from compressnas.graph import nodes
from compressnas.graph.storage import from_bytes, to_bytes
from compressnas.pipeline import pytorch
from compressnas.pipeline.course import Course
from compressnas.pipeline.subject import Subject, load_subject
from compressnas.recovery.heads import final_softmax
from compressnas.spaces.family import Family


def _traced(course: Course, network: nn.Module) -> bytes:
    task = course.task
    shapes = [task.shape, (task.shape[0] + 1,)] if task.vocabulary else [task.shape]  # Two lengths make it dynamic.
    examples = [{course.name: np.zeros(shape, np.int64 if task.vocabulary else np.float32)} for shape in shapes]
    return pytorch.export(pytorch.TorchModel(network), examples, {}, None, True)


def _imitate(model: ir.Model, teacher: ir.Model) -> None:
    """Take its final softmax, its input's type, its output's name and its metadata."""
    if (softmax := final_softmax(teacher.graph.outputs[0])) is not None:
        model.graph.append(last := ir.node(softmax.op_type, model.graph.outputs[:1], {"axis": -1}, name="final"))
        last.outputs[0].shape, last.outputs[0].type = last.inputs[0].shape, last.inputs[0].type
        model.graph.outputs[0] = last.outputs[0]
    source = model.graph.inputs[0]
    if (wanted := teacher.graph.inputs[0].dtype) != source.dtype:
        uses = list(source.uses())
        cast = nodes.insert(model.graph[0], "Cast", [source], "input.cast", to=int(source.dtype))
        for node, index in uses:
            node.replace_input_with(index, cast)
        source.dtype = wanted
    model.graph.outputs[0].name = teacher.graph.outputs[0].name
    model.metadata_props.update(teacher.metadata_props)


def exported(course: Course, family: Family, network: nn.Module) -> Subject:
    """At the shape that is timed."""
    model = from_bytes(family.to_onnx(network, course.name) or _traced(course, network))
    if course.subject:
        _imitate(model, course.subject.original)
    else:
        model.graph.outputs[0].name = "logits"
    model.metadata_props.update({name: own for name, own in course.metadata.items() if own})
    subject = load_subject(onnx.load_from_string(to_bytes(model)), shapes=course.shapes)
    return replace(subject, name="the network", samples=course.samples)
