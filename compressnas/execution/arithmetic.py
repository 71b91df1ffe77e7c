"""Elementwise operators, products, reductions and normalisations."""

import operator as python
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compressnas.execution.registry import operator, require

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg")},
    **{name: getattr(torch, name.lower()) for name in ("Reciprocal", "Relu", "Sigmoid", "Sin", "Sqrt", "Tanh")},
    **{name: getattr(F, name.lower()) for name in ("HardSwish", "Mish", "Softplus", "Softsign")},
    "Not": torch.logical_not,
    "Identity": lambda x: x,
}
_FOLDED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": python.add,
    "Sum": python.add,
    "Sub": python.sub,
    "Mul": python.mul,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "And": python.and_,
    "Or": python.or_,
    "Equal": python.eq,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
    "Less": python.lt,
    "LessOrEqual": python.le,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceMean": torch.mean,
    "ReduceSum": torch.sum,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceL2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
}


def _register_unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    operator(name)(lambda x: function(x))


def _register_folded(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    operator(name)(lambda *operands: reduce(function, operands))


def _register_reduction(name: str, function: Callable[..., Tensor]) -> None:
    @operator(name, python=(1,))
    def _(x: Tensor, axes: list[int] | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        require(x.is_floating_point() and x.numel() and (axes or not noop_with_empty_axes))
        return function(x, list(axes or range(x.ndim)), bool(keepdims))


for _name in _UNARY:
    _register_unary(_name, _UNARY[_name])
for _name in _FOLDED:
    _register_folded(_name, _FOLDED[_name])
for _name in _REDUCTIONS:
    _register_reduction(_name, _REDUCTIONS[_name])


@operator("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    return torch.pow(x, exponent).to(x.dtype)


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("Clip", python=(1, 2))
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = (bound[0] if isinstance(bound, list) else bound for bound in (min, max))
    if low is None or high is None or low >= high or not x.is_floating_point():
        return x if low is None and high is None else x.clamp(low, high)
    return F.hardtanh(x, low, high)  # Its backward pass is one kernel; clamp's is four.


@operator("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@operator("Elu")
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return F.hardsigmoid(x) if abs(alpha - 1 / 6) < 1e-6 and beta == 0.5 else F.hardtanh(x * alpha + beta, 0.0, 1.0)


@operator("Swish")
def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@operator("Gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@operator("Dropout", python=(1, 2))
def dropout(x: Tensor, ratio: float = 0.5, training: bool = False, seed: int = 0, output_count: int = 1) -> Any:
    require(not training)
    return x if output_count == 1 else (x, torch.ones_like(x, dtype=torch.bool))


@operator("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    require(a.ndim == 2)
    a = a.T if transA else a
    b = b.T if transB else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, alpha=alpha, beta=beta)


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *more: Tensor | None,
    scale: float | None = None,
    is_causal: int = 0,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    output_count: int = 1,
) -> Tensor:
    require(q.ndim == 4 and q.shape[1] == k.shape[1] and output_count == 1 and not softcap)
    require(all(extra is None for extra in more))
    return F.scaled_dot_product_attention(q, k, v, is_causal=bool(is_causal), scale=scale)


def _across(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, opset: int) -> Tensor:
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


@operator("Softmax")
def softmax(x: Tensor, axis: int | None = None, opset: int = 13) -> Tensor:
    return _across(torch.softmax, x, axis, opset)


@operator("LogSoftmax")
def log_softmax(x: Tensor, axis: int | None = None, opset: int = 13) -> Tensor:
    return _across(torch.log_softmax, x, axis, opset)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    gain: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    require(spatial and not training_mode)
    return F.batch_norm(x, mean.detach(), variance.detach(), gain, shift, eps=epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, gain: Tensor, shift: Tensor, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x.shape[1], gain, shift, epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, gain: Tensor, shift: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    spread = x.shape[1] // len(gain)  # Opset 18 has one gain for each group.
    return F.group_norm(x, num_groups, gain.repeat_interleave(spread), shift.repeat_interleave(spread), epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> Any:
    require(gain.shape == x.shape[axis:])
    y = F.layer_norm(x, gain.shape, gain, shift, epsilon)
    if output_count == 1:
        return y
    variance, mean = torch.var_mean(x, list(range(axis % x.ndim, x.ndim)), correction=0, keepdim=True)
    return y, mean, (variance + epsilon).rsqrt()
