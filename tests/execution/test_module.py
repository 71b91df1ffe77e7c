"""The module that a result hands back."""

import copy
import io

import numpy as np
import pytest
import torch
from graphs import PATTERNS

from compressnas.core.model import load_model
from compressnas.core.result import Result
from compressnas.execution.network import to_tensor
from compressnas.graph.runtime import open_session


def module_of(proto, builder):
    loaded = load_model(proto, shapes={name: array.shape for name, array in builder.feed().items()})
    return Result({}, loaded.content, loaded.model).module(), loaded


def reloaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def train_a_step(module, inputs):
    outputs = module(*inputs)
    (outputs[0] if isinstance(outputs, tuple) else outputs).square().mean().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
@pytest.mark.parametrize("name", ["resnet", "crnn", "operator_without_a_rule", "half_precision"])
def test_a_copy_has_the_trained_weights_and_trains_alone(name, duplicate):
    module, loaded = module_of(*PATTERNS[name]())
    inputs = list(map(to_tensor, loaded.feed.values()))
    train_a_step(module, inputs)
    expected = module(*inputs)
    other = duplicate(module)
    assert torch.equal(other(*inputs), expected)
    train_a_step(other, inputs)
    assert not torch.equal(other(*inputs), expected) and torch.equal(module(*inputs), expected)
    other.load_state_dict(module.state_dict())
    assert torch.equal(other(*inputs), expected)


def test_parameters_are_named_after_their_layers():
    proto, builder = PATTERNS["crnn"]()
    layers = [node for node in proto.graph.node if node.op_type in ("Conv", "LSTM", "MatMul")]
    for node, name in zip(layers, ["/stem/stem.0/Conv", "rnn.0", "rnn/0", "forward"], strict=True):
        node.name = name
    assert list(module_of(proto, builder)[0].state_dict()) == [
        *("stem_stem_0_Conv.weight", "stem_stem_0_Conv.bias"),
        *("rnn_0.weight", "rnn_0.recurrence", "rnn_0.bias"),
        *("rnn_0_.weight", "rnn_0_.recurrence", "rnn_0_.bias"),
        *("forward_.weight", "forward_.bias"),
    ]


@pytest.mark.parametrize("name", ["channels_last", "stateful_lstm", "dynamic_axes"])
def test_a_trained_module_comes_back_with_its_interface_and_its_operators(name):
    module, loaded = module_of(*PATTERNS[name]())
    inputs = list(map(to_tensor, loaded.feed.values()))
    train_a_step(module, inputs)
    again = load_model(reloaded(module), shapes=loaded.shapes)
    assert again.interface == loaded.interface
    assert [node.op_type for node in again.original.graph] == [node.op_type for node in loaded.model.graph]
    outputs = module(*inputs)
    expected = outputs[0] if isinstance(outputs, tuple) else outputs
    np.testing.assert_allclose(open_session(again.content).run(None, loaded.feed)[0], expected.detach(), atol=1e-4)


def test_torch_exports_it_under_its_names():
    module, loaded = module_of(*PATTERNS["channels_last"]())
    inputs = tuple(map(to_tensor, loaded.feed.values()))
    names = {"input_names": module.input_names, "output_names": module.output_names}
    content = torch.onnx.export(module.eval(), inputs, verbose=False, **names).model_proto.SerializeToString()
    (result,) = open_session(content).run(list(loaded.interface.outputs), loaded.feed)
    np.testing.assert_allclose(result, module(*inputs).detach(), atol=1e-5)
