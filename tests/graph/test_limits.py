"""An array over the limit is refused before any runtime makes it, however its size is written."""

import numpy as np
import onnx
import pytest
from graphs import PATTERNS, REPORTED, Builder, ints
from onnx import helper, numpy_helper

from compressnas import InputError
from compressnas.graph.limits import check_limits
from compressnas.graph.storage import from_proto

ONE = np.ones((1, 1), np.float32)


def chosen_by_if(b, side):
    branches = {}
    for name, size in (("then_branch", side), ("else_branch", 1)):
        inner = b.subgraph(name)
        branches[name] = inner.graph(inner.Identity(ints(size, size)))
    return b.If(b.Less(np.int64(0), np.int64(1)), **branches)


# Each gives [side, side].
SIZES = {
    "stored": lambda b, side: ints(side, side),
    "Constant": lambda b, side: b.Constant(value=numpy_helper.from_array(ints(side, side))),
    "Constant of ints": lambda b, side: b.Constant(value_ints=[side, side]),
    "arithmetic": lambda b, side: b.Mul(b.Concat(ints(2), b.Constant(value_ints=[2]), axis=0), ints(side // 2)),
    "floats": lambda b, side: b.Cast(b.Pow(np.float32([2, 2]), np.float32(np.log2(side))), to=onnx.TensorProto.INT64),
    "reduction": lambda b, side: b.ReduceSum(np.full((2, 512), side // 512), ints(1), keepdims=0),
    "the input's shape": lambda b, side: b.Mul(b.Shape(b.Relu("x")), ints(side)),
    "If": chosen_by_if,
}


def counted(b, sizes):
    return b.Cast(b.Range(np.int64(0), b.ReduceProd(sizes, keepdims=0), np.int64(1)), to=onnx.TensorProto.FLOAT)


def outer_sum(b, sizes):
    row = b.ConstantOfShape(b.Slice(sizes, ints(0), ints(1)))
    return b.Add(row, b.Reshape(row, b.Concat(ints(-1), ints(1), axis=0)))


# Each makes about side * side floats.
MAKERS = {
    "ConstantOfShape": lambda b, sizes: b.ConstantOfShape(sizes),
    "Expand": lambda b, sizes: b.Expand("x", sizes),
    "Tile": lambda b, sizes: b.Tile(ONE, sizes),
    "Range": counted,
    "Pad": lambda b, sizes: b.Pad("x", b.Concat(ints(0, 0), sizes, axis=0)),
    "Resize": lambda b, sizes: b.Resize(ONE, None, b.Cast(sizes, to=onnx.TensorProto.FLOAT)),
    "broadcast": outer_sum,
}


def check(make):
    b = Builder()
    b.input("x", ["batch", 1])
    check_limits(from_proto(b.model(y=make(b))), "model")


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("maker", MAKERS)
def test_only_an_array_over_the_limit_is_refused(maker, sizes):
    check(lambda b: MAKERS[maker](b, SIZES[sizes](b, 2**14)))
    with pytest.raises(InputError, match="limit of 4 GB"):
        check(lambda b: MAKERS[maker](b, SIZES[sizes](b, 2**16)))


def in_branch(b):
    sizes = SIZES["arithmetic"](b, 2**16)
    taken, other = b.subgraph("taken"), b.subgraph("other")
    branches = {"then_branch": taken.graph(taken.Tile("x", sizes)), "else_branch": other.graph(other.Relu("x"))}
    return b.If(b.Greater(b.ReduceSum("x"), np.float32(0)), **branches)


def in_loop(b):
    body = b.subgraph("body")
    body.input("step", [], dtype=np.int64)
    going = body.Identity(body.input("going", [], dtype=bool))
    sizes = body.input("sizes", [2], dtype=np.int64)
    graph = body.graph(going, body.Identity(sizes), body.ConstantOfShape(sizes))
    return b.Loop(np.int64(1), np.bool_(True), ints(2**16, 2**16), body=graph, outputs=2)[1]


def noise(b):
    return b.RandomNormal(shape=[2**16, 2**16])


def product_of_vectors(b):
    return b.MatMul(np.ones((2**16, 1), np.float32), np.ones((1, 2**16), np.float32))


@pytest.mark.parametrize("make", [in_branch, in_loop, noise, product_of_vectors])
def test_other_places_for_a_huge_array(make):
    with pytest.raises(InputError, match="limit of 4 GB"):
        check(make)


def test_a_function_is_checked_with_its_arguments():
    b = Builder()
    b.input("x", [1])
    model = b.model(y=b.Identity(ints(2**16, 2**16)))
    fill = helper.make_node("ConstantOfShape", ["sizes"], ["filled"])
    model.functions.append(helper.make_function("local", "Fill", ["sizes"], ["filled"], [fill], model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.graph.node[0].op_type = "Fill"
    model.graph.node[0].domain = "local"
    with pytest.raises(InputError, match="limit of 4 GB"):
        check_limits(from_proto(model), "model")


def test_checking_leaves_an_ordinary_model_as_it_was():
    for build in (PATTERNS | REPORTED).values():
        model = from_proto(build()[0])
        before = str(model)
        check_limits(model, "model")
        assert str(model) == before
