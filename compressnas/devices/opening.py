"""From a target's description to a device that answers: any transport with any runtime."""

from contextlib import ExitStack
from importlib import import_module

from compressnas.devices.base import Device
from compressnas.devices.board import Board
from compressnas.devices.catalogue import RUNTIMES, missing_here
from compressnas.devices.targets import TargetName, read_target
from compressnas.devices.transport import TRANSPORTS
from compressnas.errors import InputError, TargetError


def open_device(
    target: TargetName, threads: int | None = None, batch: int | None = None, ort_library: TargetName | None = None
) -> Device:
    """Use it in a `with` block, which closes the connection and removes our files."""
    if batch is not None and batch < 1:
        raise InputError(f"--batch is {batch}; give 1 or more.")
    described = read_target(target, threads, ort_library)
    if described.uses_our_python and (missing := missing_here(described.runtime)):
        raise TargetError(f"This machine cannot run {described.runtime}: {missing}.")
    with ExitStack() as unless_opened:
        transport = TRANSPORTS[described.transport](described)
        unless_opened.callback(transport.close)
        device = import_module(RUNTIMES[described.runtime].module).open_on(Board(transport), batch or 1)
        unless_opened.pop_all()
    return device
