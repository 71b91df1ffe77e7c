"""Small graphs with seeded weights: a builder, and the patterns that real exports are made of."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

PATTERNS = {}
REPORTED = {}  # Patterns that converters and runtimes often get wrong. Not all have steady, real-valued outputs.


def ints(*values):
    return np.array(values, np.int64)


class Builder:
    """A builder writes a graph: `b.Relu(x)` adds a node and returns its output's name. Arrays become constants."""

    def __init__(self, seed=0, opset=18, dtype=np.float32):
        self.random = np.random.default_rng(seed)
        self.opset = opset
        self.dtype = dtype
        self.nodes = []
        self.constants = []
        self.inputs = []
        self.example = {}
        self.types = {}  # The element types of the outputs that are not of `dtype`.
        self.prefix = "v"

    def input(self, name, shape, sizes=None, dtype=None, high=None):
        """Strings in `shape` are dynamic axes, whose example sizes are in `sizes`."""
        dtype = np.dtype(dtype or self.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape))
        concrete = [(sizes or {}).get(size, 1) if isinstance(size, str) else size for size in shape]
        self.example[name] = (concrete, dtype, high)
        return name

    def constant(self, array):
        name = f"{self.prefix}c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def weights(self, *shape, fan=None):
        return (self.random.normal(size=shape) * (1.5 / (fan or np.prod(shape[1:]) or 1)) ** 0.5).astype(self.dtype)

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs]
            made = [f"{self.prefix}{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, made, **attributes))
            return made[0] if outputs == 1 else made

        return add

    def conv(self, x, inputs, outputs, k=3, stride=1, group=1, dims=2, relu=True):
        w, bias = self.weights(outputs, inputs // group, *[k] * dims), self.weights(outputs, fan=50)
        y = self.Conv(x, w, bias, pads=[k // 2] * 2 * dims, strides=[stride] * dims, group=group)
        return self.Relu(y) if relu else y

    def dense(self, x, inputs, outputs):
        return self.Add(self.MatMul(x, self.weights(inputs, outputs, fan=inputs)), self.weights(outputs, fan=50))

    def head(self, x, inputs):
        return self.Gemm(self.Flatten(self.GlobalAveragePool(x)), self.weights(10, inputs), self.weights(10), transB=1)

    def recurrent(self, kind, x, inputs, size, *rest, direction="forward", **attributes):
        gates, count = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * size, 1 + (direction == "bidirectional")
        w, r = self.weights(count, gates, inputs, fan=inputs), self.weights(count, gates, size, fan=2 * size)
        y, *states = getattr(self, kind)(
            x, w, r, self.weights(count, 2 * gates, fan=50), *rest,
            hidden_size=size, direction=direction, outputs=2 + (kind == "LSTM"), **attributes,
        )  # fmt: skip
        return self.Reshape(self.Transpose(y, perm=[0, 2, 1, 3]), ints(0, 0, -1)), *states

    def model(self, **outputs):
        for name, value in outputs.items():
            self.nodes.append(helper.make_node("Identity", [value], [name]))
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        ends = [helper.make_tensor_value_info(name, self.types.get(name, element), None) for name in outputs]
        graph = helper.make_graph(self.nodes, "pattern", self.inputs, ends, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)
        return onnx.shape_inference.infer_shapes(model, data_prop=True)

    def subgraph(self, prefix):
        """A builder for a branch or a loop's body, which may read this one's values."""
        inner = Builder(self.random.integers(2**31), self.opset, self.dtype)
        inner.prefix = prefix
        return inner

    def graph(self, *outputs):
        ends = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, self.prefix, self.inputs, ends, self.constants)

    def samples(self, count):
        """Whole feeds, one for each sample."""
        return {
            name: self.random.normal(size=(count, *shape)).astype(dtype)
            if high is None
            else self.random.integers(1, high, (count, *shape)).astype(dtype)
            for name, (shape, dtype, high) in self.example.items()
        }

    def feed(self):
        return {name: array[0] for name, array in self.samples(1).items()}


def pattern(opset=18, dtype=np.float32, among=PATTERNS):
    def register(function):
        def build(seed=0):
            builder = Builder(seed, opset, dtype)
            return function(builder), builder

        among[function.__name__] = build
        return build

    return register


def image(b, batch="batch", side=16):
    return b.input("image", [batch, 3, side, side])


@pattern()
def resnet(b):
    x = b.conv(image(b), 3, 32)
    for _ in range(2):
        x = b.Relu(b.Add(x, b.conv(b.conv(x, 32, 48), 48, 32, relu=False)))
    shortcut = b.Pad(b.Slice(x, ints(0, 0), ints(99, 99), ints(2, 3), ints(2, 2)), ints(0, 16, 0, 0, 0, 16, 0, 0))
    x = b.Relu(b.Add(b.conv(b.conv(x, 32, 64, stride=2), 64, 64, relu=False), shortcut))
    return b.model(out=b.head(x, 64))


@pattern()
def squeeze_excite(b):
    x = b.conv(image(b), 3, 32)
    y = b.HardSwish(b.conv(b.conv(x, 32, 128, k=1), 128, 128, group=128, relu=False))
    gate = b.HardSigmoid(b.conv(b.conv(b.ReduceMean(y, ints(2, 3)), 128, 32, k=1), 32, 128, k=1, relu=False))
    return b.model(out=b.head(b.Add(x, b.conv(b.Mul(y, gate), 128, 32, k=1, relu=False)), 32))


@pattern()
def inverted_bottlenecks(b):
    def block(x, inputs, outputs, stride):
        wide = b.conv(x, inputs, 6 * inputs, k=1)
        wide = b.HardSwish(b.conv(wide, 6 * inputs, 6 * inputs, stride=stride, group=6 * inputs, relu=False))
        return b.conv(wide, 6 * inputs, outputs, k=1, relu=False)

    x = block(b.conv(image(b), 3, 16, relu=False), 16, 24, 2)
    x = b.Flatten(b.GlobalAveragePool(b.Add(x, block(x, 24, 24, 1))))
    return b.model(out=b.dense(b.Relu(b.dense(x, 24, 96)), 96, 10))


@pattern()
def split_concat(b):
    left, right = b.Split(b.conv(image(b), 3, 64), axis=1, num_outputs=2, outputs=2)
    deeper = b.Add(right, b.conv(b.conv(right, 32, 32), 32, 32))
    return b.model(out=b.conv(b.Concat(left, right, deeper, axis=1), 96, 6, k=1, relu=False))


@pattern(opset=13)
def grouped(b):
    x = b.conv(b.conv(b.conv(image(b), 3, 64), 64, 64, group=4), 64, 64, group=8)
    x = b.conv(b.conv(x, 64, 128, group=64), 128, 64, k=1)
    return b.model(out=b.head(b.conv(x, 64, 64, group=2), 64))


@pattern()
def channel_shuffle(b):
    x = b.conv(image(b, batch=1), 3, 64)
    for _ in range(2):
        left, right = b.Split(x, ints(32, 32), axis=1, outputs=2)
        joined = b.Concat(left, b.conv(b.conv(right, 32, 96), 96, 32), axis=1)
        x = b.Reshape(b.Transpose(b.Reshape(joined, ints(1, 2, 32, 16, 16)), perm=[0, 2, 1, 3, 4]), ints(1, 64, 16, 16))
    return b.model(out=b.head(x, 64))


@pattern(opset=17)
def lowered_group_norm(b):
    x = b.conv(image(b), 3, 64, relu=False)
    normal = b.InstanceNormalization(b.Reshape(x, ints(0, 8, -1)), np.ones(8, np.float32), np.zeros(8, np.float32))
    x = b.Add(b.Mul(b.Reshape(normal, b.Shape(x)), b.weights(64, 1, 1)), b.weights(64, 1, 1))
    return b.model(out=b.conv(b.conv(b.Mul(x, b.Sigmoid(x)), 64, 64), 64, 3, relu=False))


@pattern(opset=21)
def group_norm(b):
    x = b.GroupNormalization(b.conv(image(b), 3, 64), b.weights(64), b.weights(64), num_groups=8)
    return b.model(out=b.head(b.conv(x, 64, 32), 32))


@pattern(opset=12)
def hardcoded_flatten(b):
    x = b.MaxPool(b.conv(b.conv(image(b), 3, 48), 48, 48), kernel_shape=[4, 4], strides=[4, 4])
    x = b.Relu(b.Gemm(b.Reshape(x, ints(-1, 48 * 16)), b.weights(64, 48 * 16), b.weights(64), transB=1))
    return b.model(out=b.Gemm(x, b.weights(64, 10, fan=64)))


@pattern(opset=21)
def unet(b):
    skip = b.conv(image(b, batch=1), 3, 32)
    low = b.conv(skip, 32, 64, stride=2)
    up = b.ConvTranspose(low, b.weights(64, 48, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    return b.model(out=b.conv(b.conv(b.Concat(b.Relu(up), skip, axis=1), 80, 32), 32, 4, k=1, relu=False))


@pattern()
def pixel_shuffle(b):
    x = b.DepthToSpace(b.conv(b.conv(image(b), 3, 32), 32, 128), blocksize=2, mode="CRD")
    return b.model(out=b.conv(b.PRelu(x, b.weights(32, 1, 1)), 32, 3, relu=False))


@pattern(opset=20)
def fused_attention(b):
    x = b.Transpose(b.Reshape(b.conv(image(b), 3, 64, stride=4), ints(0, 64, -1)), perm=[0, 2, 1])
    batch = b.Shape(x, end=1)
    x = b.Add(
        b.Concat(b.Expand(b.weights(1, 1, 64), b.Concat(batch, ints(1, 1), axis=0)), x, axis=1), b.weights(17, 64)
    )
    qkv = b.dense(b.LayerNormalization(x, b.weights(64), b.weights(64)), 64, 192)
    qkv = b.Transpose(b.Reshape(qkv, b.Concat(batch, ints(17, 3, 4, 16), axis=0)), perm=[2, 0, 3, 1, 4])
    q, k, v = (b.Gather(qkv, np.int64(index)) for index in range(3))
    scale = b.Sqrt(b.Cast(b.Shape(q, start=3), to=1))
    mixed = b.MatMul(b.Softmax(b.Div(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), scale)), v)
    x = b.Add(x, b.dense(b.Reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), ints(-1, 17, 64)), 64, 64))
    x = b.Add(x, b.dense(b.Gelu(b.dense(x, 64, 256)), 256, 64))
    return b.model(out=b.dense(b.Gather(x, np.int64(0), axis=1), 64, 10))


@pattern(opset=14)
def tied_language_model(b):
    table = b.constant(b.weights(100, 48))
    x = b.Transpose(
        b.Gather(table, b.input("tokens", ["batch", "steps"], {"steps": 24}, np.int64, 100)), perm=[1, 0, 2]
    )
    x = b.recurrent("LSTM", b.recurrent("LSTM", x, 48, 128)[0], 128, 48)[0]
    return b.model(logits=b.MatMul(b.Transpose(x, perm=[1, 0, 2]), b.Transpose(table)))


@pattern(opset=17)
def crnn(b):
    x = b.MaxPool(b.conv(b.input("image", ["batch", 1, 8, 32]), 1, 32), kernel_shape=[4, 1], strides=[4, 1])
    x = b.Transpose(b.Reshape(x, b.Concat(b.Shape(x, end=1), ints(-1, 32), axis=0)), perm=[2, 0, 1])
    zeros = b.ConstantOfShape(b.Concat(ints(4), b.Shape(x, start=1, end=2), ints(48), axis=0))
    for layer, inputs in enumerate((64, 96)):
        start = b.Slice(zeros, ints(2 * layer), ints(2 * layer + 2), ints(0))
        x = b.recurrent("LSTM", x, inputs, 48, None, start, start, direction="bidirectional")[0]
    return b.model(out=b.dense(b.Transpose(x, perm=[1, 0, 2]), 96, 27))


@pattern()
def stateful_lstm(b):
    x = b.Transpose(b.input("frames", ["batch", 8, 16]), perm=[1, 0, 2])
    y, h, c = b.recurrent("LSTM", x, 16, 160, None, b.input("a", [1, "batch", 160]), b.input("b", [1, "batch", 160]))
    return b.model(out=b.dense(b.Transpose(y, perm=[1, 0, 2]), 160, 3), p=h, q=c)


@pattern()
def gru_with_lengths(b):
    x = b.Transpose(b.input("frames", ["batch", 12, 16]), perm=[1, 0, 2])
    lengths = b.input("lengths", ["batch"], dtype=np.int32, high=13)
    x = b.recurrent("GRU", x, 16, 96, lengths, direction="bidirectional", linear_before_reset=1)[0]
    x = b.recurrent("RNN", b.recurrent("GRU", x, 192, 64, direction="reverse")[0], 64, 64)[1]
    return b.model(out=b.dense(b.Squeeze(x, ints(0)), 64, 5))


@pattern(opset=13)
def channels_last(b):
    x, inputs = b.input("serving_input:0", ["batch", 16, 16, 3]), 3
    for _ in range(2):
        y = b.Conv(
            b.Transpose(x, perm=[0, 3, 1, 2]), b.weights(64, inputs, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2]
        )
        x = b.Clip(b.Add(b.Transpose(y, perm=[0, 2, 3, 1]), b.weights(64)), np.float32(0), np.float32(6))
        inputs = 64
    return b.model(**{"Identity:0": b.Softmax(b.dense(b.Reshape(x, ints(-1, 1024)), 1024, 10))})


@pattern(opset=17, dtype=np.float16)
def half_precision(b):
    x = b.conv(b.Mul(b.conv(image(b, batch=1), 3, 64), np.float16(500)), 64, 64)
    return b.model(out=b.Mul(b.head(x, 64), np.float16(0.002)))


@pattern(opset=21)
def dynamic_axes(b):
    sizes = {"height": 12, "width": 20}
    x = b.Concat(
        b.input("image", ["batch", 3, "height", "width"], sizes),
        b.input("hint", ["batch", 1, "height", "width"], sizes),
        axis=1,
    )
    x = b.conv(x, 4, 48)
    up = b.Resize(b.conv(b.conv(x, 48, 64, stride=2), 64, 48), None, None, b.Shape(x), mode="linear")
    x = b.Add(x, up)
    return b.model(out=b.conv(x, 48, 2, relu=False), pooled=b.head(x, 48))


@pattern(opset=16)
def if_subgraph(b):
    x = b.conv(b.conv(b.conv(image(b, batch=1), 3, 64), 64, 64), 64, 16)
    branches = {}
    for name in ("then_branch", "else_branch"):
        inner = Builder(len(branches))
        inner.prefix = name
        end = helper.make_tensor_value_info(inner.conv(x, 16, 4), 1, None)
        branches[name] = helper.make_graph(inner.nodes, name, [], [end], inner.constants)
    return b.model(out=b.If(b.Greater(b.ReduceMean(x, keepdims=0), np.float32(0.3)), **branches))


@pattern()
def operator_without_a_rule(b):
    x = b.LRN(b.conv(b.conv(image(b), 3, 64), 64, 16), size=3)
    return b.model(out=b.head(b.conv(b.conv(x, 16, 64), 64, 64), 64))


@pattern(opset=11)
def gated_signal(b):
    x = b.conv(b.input("wave", ["batch", 2, 200]), 2, 128, dims=1, relu=False)
    signal, gate = b.Split(x, axis=1, outputs=2)
    return b.model(out=b.head(b.conv(b.Mul(b.Tanh(signal), b.Sigmoid(gate)), 64, 64, dims=1), 64))


@pattern()
def volume(b):
    x = b.conv(b.input("scan", [2, 1, 6, 6, 6]), 1, 32, dims=3)
    x = b.BatchNormalization(b.AveragePool(x, kernel_shape=[2] * 3), *(np.abs(b.weights(32)) + 0.1 for _ in range(4)))
    return b.model(out=b.head(b.conv(x, 32, 32, dims=3), 32))


@pattern()
def shared_weights(b):
    first, second = b.constant(b.weights(48, 3, 3, 3)), b.constant(b.weights(48, 48, 3, 3))
    towers = [b.Relu(b.Conv(b.Relu(b.Conv(b.input(name, ["batch", 3, 16, 16]), first)), second)) for name in "ab"]
    return b.model(out=b.head(b.Abs(b.Sub(*towers)), 48))


@pattern()
def detector(b):
    x = b.conv(b.conv(image(b, batch=1), 3, 64), 64, 64, stride=2)
    boxes = b.Transpose(b.Reshape(b.conv(x, 64, 4, k=1, relu=False), ints(1, 4, 64)), perm=[0, 2, 1])
    scores = b.Sigmoid(b.Reshape(b.conv(x, 64, 2, k=1, relu=False), ints(1, 2, 64)))
    chosen = b.NonMaxSuppression(boxes, scores, ints(20), np.float32([0.3]), np.float32([0.5]))
    return b.model(boxes=b.Gather(b.Squeeze(boxes, ints(0)), b.Gather(chosen, np.int64(2), axis=1)))


def features(b, batch="batch"):
    """A trunk whose output is [batch, 32, 8, 8]."""
    return b.conv(b.conv(image(b, batch), 3, 32), 32, 32, stride=2)


def as_ir3(model):
    """Files before IR 4 list every weight among the inputs."""
    model.ir_version = 3
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return model


@pattern(opset=7, among=REPORTED)
def opset7_ir3(b):
    x = b.conv(image(b, batch=1), 3, 32, relu=False)
    x = b.BatchNormalization(x, *(np.abs(b.weights(32)) + 0.5 for _ in range(4)), spatial=1)
    x = b.Pad(b.Clip(x, min=0.0, max=6.0), pads=[0, 0, 0, 0, 0, 0, 1, 1], value=0.5)
    x = b.Reshape(b.GlobalAveragePool(b.conv(x, 32, 32, stride=2)), ints(1, 32))
    return as_ir3(b.model(out=b.Softmax(b.Gemm(b.Dropout(x, ratio=0.3), b.weights(10, 32), b.weights(10), transB=1))))


@pattern(opset=7, among=REPORTED)
def opset7_upsample(b):
    x = b.Slice(b.Upsample(features(b, batch=1), scales=[1.0, 1.0, 2.0, 2.0]), starts=[0], ends=[24], axes=[1])
    x = b.Pad(b.Clip(x, max=4.0), pads=[0, 4, 1, 1, 0, 4, 1, 1])
    return as_ir3(b.model(out=b.conv(b.conv(x, 32, 32), 32, 2, relu=False)))


@pattern(opset=10, among=REPORTED)
def opset10_resize(b):
    x = b.Resize(features(b), np.float32([1, 1, 2, 2]), mode="linear")
    return b.model(out=b.conv(b.Clip(b.conv(x, 32, 32), min=0.1), 32, 2, relu=False))


def with_zipmap(model, scores, **labels):
    """Adds the output `probabilities`: for each sample, a dictionary from class to score."""
    key = onnx.TensorProto.STRING if "classlabels_strings" in labels else onnx.TensorProto.INT64
    entry = helper.make_map_type_proto(key, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
    model.graph.node.append(helper.make_node("ZipMap", [scores], ["probabilities"], domain="ai.onnx.ml", **labels))
    model.graph.output.append(helper.make_value_info("probabilities", helper.make_sequence_type_proto(entry)))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model


CLASS_NAMES = [f"class {letter}" for letter in "abcdefghij"]


@pattern(opset=17, among=REPORTED)
def zipmap_string_label(b):
    scores = b.Softmax(b.head(features(b), 32))
    b.types["label"] = onnx.TensorProto.STRING
    label = b.Gather(np.array(CLASS_NAMES, object), b.ArgMax(scores, axis=1, keepdims=0))
    return with_zipmap(b.model(label=label), scores, classlabels_strings=CLASS_NAMES)


@pattern(opset=11, among=REPORTED)
def zipmap_alone(b):
    scores = b.Softmax(b.dense(b.Flatten(b.GlobalAveragePool(features(b))), 32, 10))
    return with_zipmap(b.model(), scores, classlabels_int64s=list(range(10)))


@pattern(among=REPORTED)
def label_alone(b):
    b.types["label"] = onnx.TensorProto.INT64
    pooled = b.Flatten(b.GlobalAveragePool(b.conv(features(b), 32, 10, k=1)))
    return b.model(label=b.ArgMax(pooled, axis=1, keepdims=0))


def boxes_and_scores(b):
    """Centres and sizes in pixels as [1, 4, 64], and three classes' scores as [1, 3, 64]."""
    raw = b.Reshape(b.conv(features(b, batch=1), 32, 7, k=1, relu=False), ints(1, 7, 64))
    offsets, sizes, logits = b.Split(raw, ints(2, 2, 3), axis=1, outputs=3)
    cells = np.indices((8, 8), np.float32).reshape(1, 2, 64)
    centres = b.Mul(b.Add(b.Sigmoid(offsets), cells), np.float32(80))
    boxes = b.Concat(centres, b.Mul(b.Softplus(sizes), np.float32(120)), axis=1)
    return boxes, b.Sigmoid(b.Sub(b.Mul(logits, np.float32(2)), np.float32(3)))


@pattern(opset=17, among=REPORTED)
def box_score_concat(b):
    return b.model(output0=b.Concat(*boxes_and_scores(b), axis=1))


@pattern(opset=17, among=REPORTED)
def nms_in_graph(b):
    boxes, scores = boxes_and_scores(b)
    boxes = b.Transpose(boxes, perm=[0, 2, 1])
    chosen = b.NonMaxSuppression(boxes, scores, ints(20), np.float32([0.5]), np.float32([0.3]), center_point_box=1)
    b.types["classes"] = onnx.TensorProto.INT64
    return b.model(
        boxes=b.Gather(b.Squeeze(boxes, ints(0)), b.Gather(chosen, np.int64(2), axis=1)),
        scores=b.GatherND(scores, chosen),
        classes=b.Gather(chosen, np.int64(1), axis=1),
    )


@pattern(opset=17, among=REPORTED)
def random_noise(b):
    x = features(b)
    x = b.Add(x, b.Mul(b.RandomNormalLike(x), np.float32(0.1)))
    return b.model(out=b.conv(b.conv(x, 32, 32), 32, 3, relu=False))


@pattern(opset=17, among=REPORTED)
def random_from_constants(b):
    """Noise that reads no input, and would be frozen into a constant by careless folding."""
    gain = b.RandomUniformLike(np.zeros((1, 1, 8, 8), np.float32), low=0.9, high=1.1)
    x = b.Add(b.Mul(features(b), gain), b.RandomNormal(shape=[1, 32, 8, 8], scale=0.1))
    return b.model(out=b.conv(b.conv(x, 32, 32), 32, 3, relu=False))


@pattern(opset=17, among=REPORTED)
def residual_denoiser(b):
    noisy = image(b)
    correction = b.conv(b.conv(b.conv(noisy, 3, 32), 32, 32), 32, 3, relu=False)
    return b.model(clean=b.Sub(noisy, b.Mul(correction, np.float32(0.05))))


@pattern(opset=17, among=REPORTED)
def anchors_from_shapes(b):
    """A dynamic detector builds its anchors from the size of a feature map. Here they are an output too."""
    x = b.input("image", ["batch", 3, "height", "width"], {"height": 16, "width": 16})
    x = b.conv(b.conv(b.conv(x, 3, 32), 32, 32, stride=2), 32, 4, k=1, relu=False)
    width = b.Cast(b.Gather(b.Shape(x), np.int64(3)), to=onnx.TensorProto.FLOAT)
    anchors = b.Expand(b.Add(b.Range(np.float32(0), width, np.float32(1)), np.float32(0.5)), b.Shape(x, start=2))
    return b.model(out=b.Add(x, anchors), anchors=anchors)


def gru_cell(b, x, state, inputs, size):
    """One step as Keras writes it."""
    from_input = b.Split(b.dense(x, inputs, 3 * size), axis=1, outputs=3)
    from_state = b.Split(b.MatMul(state, b.weights(size, 3 * size, fan=size)), axis=1, outputs=3)
    update, reset = (b.Sigmoid(b.Add(from_input[gate], from_state[gate])) for gate in (0, 1))
    candidate = b.Tanh(b.Add(from_input[2], b.Mul(reset, from_state[2])))
    return b.Add(b.Mul(update, state), b.Mul(b.Sub(np.float32(1), update), candidate))


@pattern(opset=17, among=REPORTED)
def gru_as_loop(b):
    x = b.Relu(b.dense(b.Relu(b.dense(b.input("series", [1, 12, 8]), 8, 32)), 32, 16))
    steps = b.Transpose(x, perm=[1, 0, 2])
    body = b.subgraph("cell")
    frame = body.Gather(steps, body.input("step", [], dtype=np.int64))
    going = body.Identity(body.input("going", [], dtype=bool))
    state = gru_cell(body, frame, body.input("state", [1, 48]), 16, 48)
    cell = body.graph(going, state, body.Identity(state))
    _, states = b.Loop(np.int64(12), np.bool_(True), np.zeros((1, 48), np.float32), body=cell, outputs=2)
    return b.model(out=b.Softmax(b.dense(b.ReduceMean(states, axes=[0], keepdims=0), 48, 4)))


def random_network(seed):
    """A chain of randomly chosen blocks, so that every rule meets the others."""
    b = Builder(seed, opset=int(np.random.default_rng(seed).choice([13, 18, 21])))
    width = int(b.random.choice([8, 16, 24]))
    x = b.conv(image(b, side=6), 3, width)

    def halves(x):
        return b.Split(x, ints(width // 2, width // 2), axis=1, outputs=2)

    def shuffled(x):
        folded = b.Transpose(b.Reshape(x, ints(0, 2, width // 2, 6, 6)), perm=[0, 2, 1, 3, 4])
        return b.Reshape(folded, b.Shape(x))

    def sliced(x):
        middle = b.Div(b.Gather(b.Shape(x), ints(1)), ints(2))
        return b.Concat(b.Slice(x, middle, ints(999), ints(1)), b.conv(x, width, width // 2), axis=1)

    blocks = [
        lambda x: b.conv(b.conv(x, width, 12), 12, width),
        lambda x: b.Add(x, b.conv(b.conv(x, width, 8), 8, width)),
        lambda x: b.conv(x, width, width, group=int(b.random.choice([2, 4, width]))),
        lambda x: b.Mul(x, b.Sigmoid(b.conv(b.GlobalAveragePool(x), width, width, k=1))),
        lambda x: b.Concat(b.conv(halves(x)[0], width // 2, width // 2), halves(x)[1], axis=1),
        lambda x: b.Add(b.conv(x, width, width), b.Pad(b.conv(x, width, width - 4), ints(0, 1, 0, 0, 0, 3, 0, 0))),
        lambda x: b.Transpose(b.dense(b.Transpose(x, perm=[0, 2, 3, 1]), width, width), perm=[0, 3, 1, 2]),
        lambda x: b.InstanceNormalization(x, b.weights(width), b.weights(width)),
        lambda x: b.MaxPool(b.Resize(x, None, np.float32([1, 1, 2, 2])), kernel_shape=[2, 2], strides=[2, 2]),
        lambda x: b.Softmax(x, axis=int(b.random.choice([1, 3]))),
        lambda x: b.ConvTranspose(x, b.weights(width, width // 2, 3, 3), pads=[1] * 4, group=2),
        shuffled,
        sliced,
    ]
    for index in b.random.integers(len(blocks), size=5):
        x = blocks[index](x)
    return b.model(out=b.dense(b.Flatten(b.conv(x, width, 8)), 8 * 36, 4)), b
