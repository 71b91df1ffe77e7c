"""Failures that are the user's to fix. Each carries its exit status and a one-line message."""


class CompressnasError(Exception):
    exit_status = 1


class InputError(CompressnasError, ValueError):
    """Bad usage or input."""

    exit_status = 2


class TargetError(CompressnasError):
    """The target could not run a model."""

    exit_status = 4


class ModelRefused(TargetError):
    """The target works, but its runtime does not take this model."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
