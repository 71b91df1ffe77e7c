"""Random networks made of the blocks that real ones use. Timing many of them covers models that nobody profiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx

from compressnas.graph.builder import Builder, filler

OPSETS = (17, 20)  # Gelu is one operator in the later. A runtime that lacks it skips those networks.
ACTIVATIONS = ("Relu", "Relu", "Relu", "Clip", "SiLU", "HardSwish")
RARE_ACTIVATIONS = ("LeakyRelu", "Sigmoid", "HardSigmoid", "Tanh", "Elu", "PRelu", "GELU", "Softplus")
STEMS = ((3, 2), (3, 2), (3, 2), (7, 2), (7, 2), (3, 1), (4, 4), (5, 2), (5, 1), (11, 4), (6, 2), (7, 1))


@dataclass(frozen=True)
class Map:
    """A square feature map in a network that is being drafted."""

    name: str
    channels: int
    side: int


class Draft:
    """A random network under construction, with the layers that its blocks are made of."""

    def __init__(self, seed: int, batch: int) -> None:
        self.batch = batch
        self._random = np.random.default_rng(seed)
        self._opset = self.pick(OPSETS)
        self.add = Builder(self._opset)
        self.activation = self.pick(RARE_ACTIVATIONS if self.chance(0.1) else ACTIVATIONS)
        self.step = self.pick((16, 16, 16, 8, 8, 8, 4, 2))

    def pick(self, options: Sequence[Any]) -> Any:
        return options[int(self._random.integers(len(options)))]

    def chance(self, share: float) -> bool:
        return self._random.random() < share

    def width(self, usual: float, spread: float = 1.0) -> int:
        """On a coarse grid, so that layers repeat and the table stays small."""
        wanted = 2 ** (np.round(np.log2(usual * spread ** self._random.uniform(-1, 1)) * 3) / 3)
        return max(int(wanted / self.step + 0.5), 1) * self.step

    def activate(self, x: str, kind: str | None = None) -> str:
        add = self.add
        kind = kind or self.activation
        if kind == "SiLU":
            return add("Mul", x, add("Sigmoid", x))
        if kind == "GELU" and self._opset >= 20:
            return add("Gelu", x)
        if kind == "GELU":
            return add("Mul", add("Mul", x, add("Add", add("Erf", add("Div", x, 2**0.5)), 1.0)), 0.5)
        return add(kind, x, *{"Clip": (0.0, 6.0), "PRelu": (0.2,)}.get(kind, ()))

    def conv(
        self, x: Map, outputs: int, k: Any = 1, stride: Any = 1, group: int = 1, act: Any = True, gap: int = 1
    ) -> Map:
        kernel, strides = np.broadcast_to(k, 2).tolist(), np.broadcast_to(stride, 2).tolist()
        pads = [gap * (size - 1) // 2 for size in kernel] * 2
        weights, bias = filler(outputs, x.channels // group, *kernel), filler(outputs, fan=100)
        y = self.add("Conv", x.name, weights, bias, pads=pads, strides=strides, group=group, dilations=[gap] * 2)
        side = (x.side + 2 * pads[1] - gap * (kernel[1] - 1) - 1) // strides[1] + 1
        return Map(self.activate(y, None if act is True else act) if act else y, outputs, side)

    def pool(self, x: Map, kind: str, k: int, stride: int) -> Map:
        pad = (k - 1) // 2
        y = self.add(kind, x.name, kernel_shape=[k, k], strides=[stride] * 2, pads=[pad] * 4)
        return Map(y, x.channels, (x.side + 2 * pad - k) // stride + 1)

    def join(self, *parts: Map) -> Map:
        return Map(self.add("Concat", *(x.name for x in parts), axis=1), sum(x.channels for x in parts), parts[0].side)

    def residual(self, x: Map, y: Map, act: bool = True) -> Map:
        if (x.channels, x.side) != (y.channels, y.side):
            if not act:
                return y
            x = self.conv(x, y.channels, 1, 1 + (x.side != y.side), act=False)
        total = self.add("Add", x.name, y.name)
        return Map(self.activate(total) if act else total, y.channels, y.side)

    def excite(self, x: Map) -> Map:
        pooled = Map(self.add("GlobalAveragePool", x.name), x.channels, 1)
        squeezed = self.conv(pooled, max(x.channels // self.pick((4, 4, 16, 24)), 4))
        gate = self.conv(squeezed, x.channels, act=self.pick(("Sigmoid", "HardSigmoid")))
        return Map(self.add("Mul", x.name, gate.name), x.channels, x.side)

    def mean(self, x: str, axes: list[int], keepdims: int) -> str:
        if self._opset >= 18:
            return self.add("ReduceMean", x, axes, keepdims=keepdims)
        return self.add("ReduceMean", x, axes=axes, keepdims=keepdims)

    def normalise(self, x: Map) -> Map:
        ones = np.ones(x.channels, np.float32)
        return Map(self.add("Relu", self.add("BatchNormalization", x.name, *[ones] * 4)), x.channels, x.side)

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        return self.add("Add", self.add("MatMul", x, filler(inputs, outputs, fan=inputs)), filler(outputs, fan=100))

    def layer_norm(self, x: str, width: int) -> str:
        return self.add("LayerNormalization", x, np.ones(width, np.float32), np.zeros(width, np.float32))

    def mlp(self, x: str, width: int) -> str:
        return self.dense(
            self.activate(self.dense(self.layer_norm(x, width), width, 4 * width), "GELU"), 4 * width, width
        )


def _plain(net: Draft, x: Map, width: int, stride: int) -> Map:
    x = net.pool(x, "MaxPool", net.pick((2, 3)), 2) if stride > 1 else x
    return net.conv(x, width, net.pick((3, 3, 3, 3, 5)) if x.side < 60 else 3, gap=1 + net.chance(0.1))


def _basic(net: Draft, x: Map, width: int, stride: int) -> Map:
    return net.residual(x, net.conv(net.conv(x, net.width(width, 1.3), 3, stride), width, 3, act=False))


def _factored(net: Draft, x: Map, width: int, stride: int) -> Map:
    k = net.pick((3, 3, 3, 5, 7))
    y = net.conv(net.conv(x, net.width(width / 2, 2), (k, 1), (stride, 1), act=False), width, (1, k), (1, stride))
    return net.residual(x, net.conv(net.conv(y, net.width(width / 2, 2), (3, 1), act=False), width, (1, 3), act=False))


def _bottleneck(net: Draft, x: Map, width: int, stride: int) -> Map:
    outputs = width * net.pick((2, 4))
    return net.residual(x, net.conv(net.conv(net.conv(x, width), width, 3, stride), outputs, act=False))


def _grouped(net: Draft, x: Map, width: int, stride: int) -> Map:
    each = net.pick((4, 8, 8, 16, 16, 24, 32, 48))
    inner = each * max(width // each, 2)
    y = net.conv(net.conv(x, inner), inner, 3, stride, inner // each)
    return net.residual(x, net.conv(net.excite(y) if net.chance(0.4) else y, inner * net.pick((1, 2)), act=False))


def _inverted(net: Draft, x: Map, width: int, stride: int) -> Map:
    outputs = net.width(width / 3) if stride > 1 or x.channels > width / 2 else x.channels
    y = net.conv(x, min(x.channels * net.pick((1, 3, 4, 6, 6)), 1536))
    y = net.conv(y, y.channels, net.pick((3, 3, 5)), stride, y.channels)
    return net.residual(x, net.conv(net.excite(y) if net.chance(0.4) else y, outputs, act=False), act=False)


def _fused(net: Draft, x: Map, width: int, stride: int) -> Map:
    outputs = net.width(width / 3)
    return net.residual(x, net.conv(net.conv(x, outputs * net.pick((2, 4)), 3, stride), outputs, act=False), act=False)


def _separable(net: Draft, x: Map, width: int, stride: int) -> Map:
    y = net.conv(x, x.channels, net.pick((3, 3, 3, 5, 7)), stride, x.channels, net.chance(0.7), 1 + net.chance(0.1))
    return net.conv(y, width * net.pick((1, 2)))


def _dense(net: Draft, x: Map, width: int, stride: int) -> Map:
    x = net.pool(net.conv(x, width, act=False), "AveragePool", 2, 2) if stride > 1 else x
    growth = net.pick((16, 32, 32, 48))
    for _ in range(2):
        x = net.join(x, net.conv(net.conv(net.normalise(x), 4 * growth, act="Relu"), growth, 3, act=False))
    return x


def _inception(net: Draft, x: Map, width: int, stride: int) -> Map:
    x = net.pool(x, net.pick(("MaxPool", "MaxPool", "AveragePool")), 3, 2) if stride > 1 else x
    narrow = net.conv(x, net.width(width / 4, 2))
    parts = [net.conv(narrow, net.width(width / 2, 2), k) for k in (1, 3, net.pick((3, 5, (1, 7), (7, 1))))]
    pooled = net.pool(x, net.pick(("MaxPool", "AveragePool")), 3, 1) if net.chance(0.6) else x
    return net.join(*parts, net.conv(pooled, net.width(width / 4)))


def _shuffle(net: Draft, x: Map, width: int, stride: int) -> Map:
    add = net.add
    half = x.channels // 2
    if stride > 1:
        half = net.width(width / 2) + net.pick((0, 0, 2, 4))
        left, right = net.conv(net.conv(x, x.channels, 3, 2, x.channels, False), half), x
    else:
        left, right = (Map(add("Slice", x.name, [i * half], [(i + 1) * half], [1]), half, x.side) for i in (0, 1))
    y = net.join(left, net.conv(net.conv(net.conv(right, half), half, 3, stride, half, False), half))
    mixed = add("Transpose", add("Reshape", y.name, [0, 2, half, y.side, y.side]), perm=[0, 2, 1, 3, 4])
    return Map(add("Reshape", mixed, [0, -1, y.side, y.side]), y.channels, y.side)


def _convnext(net: Draft, x: Map, width: int, stride: int) -> Map:
    x = net.conv(x, width, stride, stride, act=False) if x.channels != width or stride > 1 else x
    y = net.add("Transpose", net.conv(x, width, 7, 1, width, False).name, perm=[0, 2, 3, 1])
    y = net.add("Transpose", net.mlp(y, width), perm=[0, 3, 1, 2])
    return net.residual(x, Map(net.add("Mul", y, filler(width, 1, 1)), width, x.side), act=False)


def _decoder(net: Draft, x: Map) -> str:
    add = net.add
    if net.chance(0.4):
        y = add("ConvTranspose", x.name, filler(x.channels, x.channels, 2, 2), strides=[2, 2])
    else:
        y = add("Resize", x.name, "", np.array([1, 1, 2, 2], np.float32), mode=net.pick(("nearest", "linear")))
    y = add("Pad", y, [0, 0, 1, 1, 0, 0, 1, 1]) if net.chance(0.3) else y
    return net.conv(Map(y, x.channels, 2 * x.side), 16, act=False).name


type Block = Callable[[Draft, Map, int, int], Map]
BLOCKS: tuple[Block, ...] = (_plain, _basic, _factored, _bottleneck, _grouped, _inverted, _inverted, _inverted)
BLOCKS += (_fused, _separable, _dense, _inception, _shuffle, _convnext)


def _classifier(net: Draft) -> list[str]:
    add = net.add
    block = net.pick(BLOCKS)
    side = net.pick((224, 224, 224, 224, 224, 256, 160, 128, 64, 32))
    x = Map(add.input(filler(net.batch, 3, side, side, fan=1)), 3, side)
    if net.chance(0.15):
        share = net.pick((0.5, 0.75))
        x = Map(
            add("Resize", x.name, "", np.array([1, 1, share, share], np.float32), mode="linear"), 3, int(side * share)
        )
    k, stride = net.pick(STEMS) if side > 64 else (3, 1)
    x = net.conv(x, net.width(32, 2.5) if stride > 1 or side < 100 else net.width(16, 1.5), k, stride)
    x = net.pool(x, "MaxPool", 3, 2) if k == 7 and stride > 1 else x
    scale = net.pick((0.35, 0.5, 0.7, 1, 1, 1.4))
    ends = []
    for stage in range(6):
        for repeat in range(net.pick((1, 2, 2, 3)) if x.side < 100 else 1):
            stride = 2 if repeat == 0 and (stage > 0 or x.side > 120) else 1
            width = net.width(min(64 * 56 / (x.side / stride), 640) * scale * min(side / 224, 1) ** 0.7)
            x = block(net, x, width, stride)
        if net.chance(0.04):
            ends.append(_decoder(net, x))
        if x.side < 12:
            break
    x = net.conv(x, net.width(1200, 1.7)) if net.chance(0.5) else x
    pooled = add("GlobalAveragePool", x.name) if net.chance(0.8) else net.mean(x.name, [2, 3], 0)
    y = add("Flatten", pooled)
    inputs = x.channels
    if net.chance(0.03):
        hidden = [4096, 4096]
    else:
        hidden_width = net.width(1000, 2)
        hidden = [hidden_width] if net.chance(0.3) else []
    for outputs in (*hidden, net.pick((10, 100, 1000, 1000))):
        y = add("Gemm", y, filler(outputs, inputs), filler(outputs, fan=100), transB=1)
        inputs = outputs
    return [add("Softmax", y) if net.chance(0.2) else y, *ends]


def _transformer(net: Draft) -> list[str]:
    add = net.add
    heads = net.pick((2, 3, 4, 6, 12))
    patch = net.pick((16, 16, 32))
    width = 64 * heads
    image = Map(add.input(filler(net.batch, 3, 224, 224, fan=1)), 3, 224)
    patches = add("Conv", image.name, filler(width, 3, patch, patch), strides=[patch] * 2)
    x = add("Transpose", add("Reshape", patches, [0, width, -1]), perm=[0, 2, 1])
    x = add("Add", add("Concat", filler(net.batch, 1, width), x, axis=1), filler(1, 1, width))
    for _ in range(2):
        mixed = add("Reshape", net.dense(net.layer_norm(x, width), width, 3 * width), [0, -1, 3, heads, 64])
        mixed = add("Transpose", mixed, perm=[2, 0, 3, 1, 4])
        q, k, v = (add("Gather", mixed, np.array(i)) for i in range(3))
        odds = add("Softmax", add("MatMul", add("Mul", q, 0.125), add("Transpose", k, perm=[0, 1, 3, 2])))
        y = add("Reshape", add("Transpose", add("MatMul", odds, v), perm=[0, 2, 1, 3]), [0, -1, width])
        x = add("Add", x, net.dense(y, width, width))
        x = add("Add", x, net.mlp(x, width))
    return [x]


def _recurrent(net: Draft) -> list[str]:
    add = net.add
    steps = net.pick((1, 16, 32, 64, 128))
    width = net.width(96, 4)
    x = add(
        "Transpose",
        add("Gather", filler(100, width, fan=1), add.input(np.ones((net.batch, steps), np.int64))),
        perm=[1, 0, 2],
    )
    kind = net.pick(("LSTM", "LSTM", "GRU"))
    count = net.pick((1, 1, 2))
    for _ in range(3):
        size = net.width(160, 3.5)
        gates = size * (4 if kind == "LSTM" else 3)
        weights = filler(count, gates, width, fan=width), filler(count, gates, size, fan=size), filler(count, 2 * gates)
        y = add(kind, x, *weights, hidden_size=size, direction="bidirectional" if count > 1 else "forward")
        x = add("Reshape", add("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
        width = size * count
    return [net.dense(x, width, net.width(200, 5))]


def _oddments(net: Draft) -> list[str]:
    """The rarer layers, each after a small convolution."""
    add = net.add
    side = net.pick((7, 14, 28, 56))
    width = 8 * net.width(400 / side, 2)
    x = Map(add.input(filler(net.batch, 16, side, side, fan=1)), 16, side)
    ones = np.ones(width, np.float32)
    pools = [
        (kind, *window) for kind in ("AveragePool", "MaxPool") for window in ((1, 1), (2, 2), (3, 2), (2, 1), (5, 1))
    ]
    makers: list[Callable[[Map], str]] = [partial(lambda pool, y: net.pool(y, *pool).name, pool) for pool in pools]
    makers += [partial(lambda kind, y: net.activate(y.name, kind), kind) for kind in (*RARE_ACTIVATIONS, "SiLU")]
    makers += [
        lambda y: add("Add", *add.several(2, "Split", y.name, [width // 2] * 2, axis=1)[::-1]),
        lambda y: add("Concat", *add.several(2, "Split", y.name, [width // 2] * 2, axis=1)[::-1], axis=1),
        lambda y: add("Pad", y.name, [0, 0, 0, 0, 0, 0, 1, 1]),
        lambda y: add("Transpose", y.name, perm=[0, 1, 3, 2]),
        lambda y: add("InstanceNormalization", y.name, ones, ones),
        lambda y: add("Div", add("Sub", y.name, 0.1), 2.0),
        lambda y: add("Div", y.name, add("Sqrt", add("Add", net.mean(add("Pow", y.name, 2.0), [1], 1), 1.0))),
        lambda y: add("Softmax", y.name, axis=1),
        lambda y: add("LRN", y.name, size=5),
        lambda y: add("DepthToSpace", y.name, blocksize=2),
        lambda y: add("GlobalMaxPool", y.name),
        lambda y: add("Expand", add("GlobalAveragePool", y.name), [1, 1, side, side]),
        lambda y: net.normalise(y).name,
    ]
    return [add("GlobalAveragePool", net.pick(makers)(net.conv(x, width, act=False))) for _ in range(16)]


def network(number: int, batch: int = 1) -> onnx.ModelProto:
    """The same number always gives the same network."""
    net = Draft(number, batch)
    family = {2: _oddments, 4: _recurrent, 7: _transformer, 12: _oddments}.get(number % 19, _classifier)
    return net.add.model(*family(net))
