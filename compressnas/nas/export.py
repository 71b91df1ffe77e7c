"""A found network as an ONNX file that can take the teacher's place."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from torch import nn

from compressnas.core import torch_export
from compressnas.core.model import LoadedModel, load_model
from compressnas.graph import nodes
from compressnas.graph.storage import from_bytes, to_bytes
from compressnas.nas.dataset import SearchDataset
from compressnas.quality.outputs import final_softmax
from compressnas.spaces.family import Family


def _traced(dataset: SearchDataset, network: nn.Module) -> bytes:
    task = dataset.task
    shapes = [task.shape, (task.shape[0] + 1,)] if task.vocabulary else [task.shape]  # Two lengths make it dynamic.
    examples = [{dataset.name: np.zeros(shape, np.int64 if task.vocabulary else np.float32)} for shape in shapes]
    return torch_export.export(torch_export.TorchModel(network), examples, {}, None, True)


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


def exported(dataset: SearchDataset, family: Family, network: nn.Module) -> LoadedModel:
    """At the shape that is timed."""
    model = from_bytes(family.to_onnx(network, dataset.name) or _traced(dataset, network))
    if dataset.loaded:
        _imitate(model, dataset.loaded.original)
    else:
        model.graph.outputs[0].name = "logits"
    model.metadata_props.update({name: text for name, text in dataset.metadata.items() if text})
    loaded = load_model(onnx.load_from_string(to_bytes(model)), shapes=dataset.shapes)
    return replace(loaded, name="the network", samples=dataset.samples)
