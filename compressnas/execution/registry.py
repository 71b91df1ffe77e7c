"""An operator is a function: inputs are positional, attributes are keywords with the specification's defaults."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class Unsupported(Exception):
    """This form of an operator has no torch version, so ONNX Runtime runs it."""


@dataclass(frozen=True)
class Operator:
    """An operator is the torch function for one ONNX operator, with how to pass it its inputs."""

    function: Callable[..., Any]
    python_inputs: frozenset[int]  # Passed as lists and numbers, not as tensors.
    keywords: frozenset[str]  # Besides attributes, it may ask for `opset` and `output_count`.


OPERATORS: dict[str, Operator] = {}


def operator[Function: Callable[..., Any]](*names: str, python: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        keywords = frozenset(inspect.signature(function).parameters)
        OPERATORS.update(dict.fromkeys(names, Operator(function, frozenset(python), keywords)))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise Unsupported
