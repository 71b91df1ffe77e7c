"""Failures that are the user's to fix. Each carries its exit status and a one-line message."""

import re

# torch on the host and on GPUs, then ONNX Runtime's arena and C++. None of them has an exception class for all cases.
_ALLOCATION_FAILURE = re.compile(
    r"can't allocate memory|not enough memory|out of memory|_STATUS_ALLOC_FAILED"
    r"|Failed to allocate memory|Available memory of \d+ is smaller|bad[_ ]alloc|Cannot allocate memory"
    # Under a cap on the address space, these fail first: oneDNN's kernels, a library's loading and a thread's stack.
    r"|could not create a primitive$|failed to map segment|can't start new thread",
    re.IGNORECASE,
)


class CompressnasError(Exception):
    """A failure that the command line reports in one line, without a traceback."""

    exit_status = 1


class InputError(CompressnasError, ValueError):
    """The options, the model or the samples cannot be used as they are."""

    exit_status = 2


class TargetError(CompressnasError):
    """The target could not run a model."""

    exit_status = 4


class ModelRefused(TargetError):
    """The target works, but its runtime does not take this model."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error, or one that it was raised from, says that the host's or a GPU's memory ran out."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    # Our messages quote users' names, so only their causes count.
    if not isinstance(error, CompressnasError) and _ALLOCATION_FAILURE.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
