"""Running out of memory is told from other failures, whichever library reports it."""

import numpy as np
import pytest
import torch
from graphs import Builder, ints

from compressnas.errors import InputError, is_out_of_memory
from compressnas.graph.runtime import RUNTIME_ERRORS, open_session

BEYOND_ANY_MACHINE = 2**58


def fill_in_onnx_runtime(size, optimise):
    b = Builder()
    model = b.model(y=b.ConstantOfShape(b.input("size", [1], dtype=np.int64)))
    open_session(model.SerializeToString(), optimise=optimise).run(None, {"size": ints(size)})


ALLOCATORS = {
    "numpy": np.empty,
    "torch": torch.empty,
    "onnxruntime": lambda size: fill_in_onnx_runtime(size, optimise=False),
    "onnxruntime arena": lambda size: fill_in_onnx_runtime(size, optimise=True),
}


@pytest.mark.parametrize("library", ALLOCATORS)
@pytest.mark.parametrize(("size", "expected"), [(BEYOND_ANY_MACHINE, True), (-1, False)])
def test_allocation_failures_are_recognised(library, size, expected):
    with pytest.raises(RUNTIME_ERRORS) as caught:
        ALLOCATORS[library](size)
    assert is_out_of_memory(caught.value) == expected


def test_our_errors_are_judged_by_their_cause():
    error = InputError("Cannot read 'out of memory.onnx'.")
    assert not is_out_of_memory(error)
    error.__cause__ = torch.OutOfMemoryError()
    assert is_out_of_memory(error)


def test_what_fails_under_a_cap_on_the_address_space_is_recognised():
    assert is_out_of_memory(RuntimeError("could not create a primitive"))
    assert is_out_of_memory(ImportError("libtorch_cpu.so: failed to map segment from shared object"))
    assert not is_out_of_memory(RuntimeError("could not create a primitive descriptor for a convolution"))
