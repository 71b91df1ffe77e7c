"""ONNX Runtime's quantiser searches the whole graph for each tensor, which takes minutes on a deep one."""

import onnx
from onnxruntime.quantization import QDQQuantizer
from onnxruntime.quantization.onnx_model import ONNXModel


class _IndexedModel(ONNXModel):
    """The index of readers stays true, since each tensor is rerouted once and before its own new reader is added."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        self._readers = super().input_name_to_nodes()
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}

    def input_name_to_nodes(self) -> dict[str, list[onnx.NodeProto]]:
        return self._readers

    def replace_input_of_all_nodes(self, old_input_name: str, new_input_name: str) -> None:
        for node in self._readers.get(old_input_name, ()):
            self.replace_node_input(node, old_input_name, new_input_name)

    def get_initializer(self, name: str) -> onnx.TensorProto | None:
        return self._stored.get(name)

    def add_initializer(self, tensor: onnx.TensorProto) -> None:
        if tensor.name not in self._stored:
            self.initializer_extend([tensor])

    def initializer_extend(self, inits: list[onnx.TensorProto]) -> None:
        self.model.graph.initializer.extend(inits)
        self._stored |= {tensor.name: tensor for tensor in inits}

    def remove_initializer(self, tensor: onnx.TensorProto) -> None:
        del self._stored[tensor.name]
        stored = self.model.graph.initializer
        del stored[next(index for index, other in enumerate(stored) if other.name == tensor.name)]


class IndexedQuantiser(QDQQuantizer):
    """Writes what ONNX Runtime's quantiser does, but looks tensors up in an index."""

    def adjust_tensor_ranges(self) -> None:
        """The constructor calls this, and it is the first to search the graph."""
        self.model: ONNXModel = _IndexedModel(self.model.model)
        super().adjust_tensor_ranges()
