"""Recurrent cells as trees with a memory (Zoph and Le, 2017). The leaves are the first nodes, and the root is h."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from compressnas.graph.builder import Builder
from compressnas.spaces.family import Edge, Family, Recipe, Task
from compressnas.strategies.space import Plan

COMBINERS = ("add", "mul")
ACTIVATIONS = ("identity", "tanh", "sigmoid", "relu")
LAYERS = 2

type Apply = Callable[..., Any]  # (operation, *operands), in PyTorch or in ONNX.


def in_torch(operation: str, *operands: Tensor) -> Tensor:
    return getattr(torch, operation)(*operands)


def step(
    plan: Sequence[int], apply: Apply, inputs: Sequence[Any], states: Sequence[Any], memory: Any
) -> tuple[Any, Any]:
    """The new h and c, from each leaf's projections of x and of h."""
    *tree, injected, remembered = plan

    def activated(node: int, x: Any) -> Any:
        return apply(ACTIVATIONS[tree[2 * node + 1]], x) if tree[2 * node + 1] else x

    leaves = len(inputs)
    values = list[Any]()
    new_memory = None
    for node in range(2 * leaves - 1):
        pair = (inputs[node], states[node]) if node < leaves else values[2 * (node - leaves) :][:2]
        combined = apply(COMBINERS[tree[2 * node]], *pair)
        if node == remembered:
            new_memory = combined
        value = activated(node, combined)
        if node == injected:
            value = activated(2 * leaves - 1, apply(COMBINERS[tree[-2]], value, memory))
        values.append(value)
    return values[-1], new_memory


class Layer(nn.Module):
    """A layer runs one cell over every step of a sequence."""

    def __init__(self, plan: Plan, leaves: int, width: int) -> None:
        super().__init__()
        self.plan = plan.tolist()
        self.leaves = leaves
        self.width = width
        self.from_input = nn.Linear(width, leaves * width)
        self.from_state = nn.Linear(width, leaves * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        state = memory = x.new_zeros(len(x), self.width)
        states = []
        for projected in self.from_input(x).unbind(1):
            inputs, recurrent = (whole.split(self.width, 1) for whole in (projected, self.from_state(state)))
            state, memory = step(self.plan, in_torch, inputs, recurrent, memory)
            states.append(state)
        return torch.stack(states, 1)


def _array(weight: Tensor) -> np.ndarray:
    return weight.detach().cpu().numpy()


def _scan(add: Builder, layer: Layer, x: str, zeros: str, prefix: str) -> str:
    body = Builder(prefix=prefix)
    state, memory, projected = (
        body.input(np.zeros((1, size), np.float32), dynamic=[0])
        for size in (layer.width, layer.width, layer.leaves * layer.width)
    )
    parts = [
        body.several(layer.leaves, "Split", whole, axis=1)
        for whole in (projected, body("MatMul", state, _array(layer.from_state.weight).T))
    ]
    state, memory = step(
        layer.plan, lambda name, *operands: body(name.capitalize(), *operands), parts[0], parts[1], memory
    )
    graph = body.model(*(body("Identity", value) for value in (state, memory, state))).graph
    projected = add("Add", add("MatMul", x, _array(layer.from_input.weight).T), _array(layer.from_input.bias))
    return add.several(3, "Scan", zeros, zeros, projected, body=graph, num_scan_inputs=1)[2]


class RnnCell(Family):
    """The recurrent cell space chooses how each node of a tree combines and activates its two inputs."""

    takes = "tokens"
    quick = published = Recipe(steps=25, rate=0.5, cosine=True)

    def __init__(self, leaves: int = 8, width: int = 64) -> None:
        self._leaves = leaves
        self._width = width
        self._nodes = 2 * leaves - 1
        super().__init__([len(COMBINERS), len(ACTIVATIONS)] * (self._nodes + 1) + [self._nodes] * 2)

    def option(self, choice: int, index: int) -> str | None:
        return (COMBINERS, ACTIVATIONS)[choice % 2][index] if choice < 2 * (self._nodes + 1) else None

    def features(self, plans: np.ndarray) -> np.ndarray:
        return np.eye(len(ACTIVATIONS))[plans[:, 1:-2:2]].sum(1)[:, 1:]

    def edges(self, plan: Plan) -> list[Edge]:
        words = self.describe(plan).split()
        names = [f"{node}: {words[2 * node]}, {words[2 * node + 1]}" for node in range(self._nodes)]
        found = [("x, h", name, "") for name in names[: self._leaves]]
        found += [(name, names[self._leaves + node // 2], "") for node, name in enumerate(names[:-1])]
        return [
            *found,
            ("c", names[plan[-2]], ", ".join(words[-4:-2])),
            (names[plan[-1]], "new c", ""),
            (names[-1], "new h", ""),
        ]

    def build(self, plan: Plan, task: Task, shallow: bool = False) -> nn.Module:
        layers = (Layer(plan, self._leaves, self._width) for _ in range(LAYERS))
        return nn.Sequential(nn.Embedding(task.vocabulary, self._width), *layers, nn.Linear(self._width, task.classes))

    def to_onnx(self, network: nn.Module, name: str) -> bytes:
        """Tracing would unroll the steps; a Scan keeps the length dynamic."""
        add = Builder()
        parts: list[Any] = list(network.children())
        embedding, *layers, last = parts
        tokens = add.input(np.zeros((1, 1), np.int64), dynamic=[0, 1], name=name)
        x = add("Gather", _array(embedding.weight), add("Transpose", tokens))
        zeros = add(
            "ConstantOfShape", add("Concat", add("Slice", add("Shape", tokens), [0], [1]), [self._width], axis=0)
        )
        for index, layer in enumerate(layers):
            x = _scan(add, layer, x, zeros, f"cell{index}.")
        x = add("Add", add("MatMul", add("Transpose", x, perm=[1, 0, 2]), _array(last.weight).T), _array(last.bias))
        model = add.model(x)
        shape = "size0", "size1", len(last.bias)
        model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, shape))
        return model.SerializeToString()
