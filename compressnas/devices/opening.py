"""From a target's description to a device that answers: any transport with any runtime."""

from contextlib import ExitStack

from compressnas.devices.base import Device
from compressnas.devices.board import Board
from compressnas.devices.onnx_runtime import OnnxRuntime
from compressnas.devices.targets import TargetName, read_target
from compressnas.devices.tensorrt import TensorRt
from compressnas.devices.tensorrt_package import TensorRtPackage
from compressnas.devices.transport import TRANSPORTS
from compressnas.devices.trtexec import Trtexec
from compressnas.errors import InputError


def open_device(
    target: TargetName, threads: int | None = None, batch: int | None = None, ort_library: TargetName | None = None
) -> Device:
    """Use it in a `with` block, which closes the connection and removes our files."""
    if batch is not None and batch < 1:
        raise InputError(f"--batch is {batch}; give 1 or more.")
    described = read_target(target, threads, ort_library)
    with ExitStack() as unless_opened:
        transport = TRANSPORTS[described.transport](described)
        unless_opened.callback(transport.close)
        board = Board(transport)
        device: Device
        if described.runtime == "onnxruntime":
            device = OnnxRuntime(board, batch or 1)
        else:
            in_process = described.transport == "local" and not described.trtexec
            device = TensorRt(board, TensorRtPackage() if in_process else Trtexec(transport), batch or 1)
        unless_opened.pop_all()
    return device
