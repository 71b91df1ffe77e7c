"""Find out whether a device's int8 sums saturate, by running a few of them there."""

import numpy as np
import onnx

from compressnas.devices.base import Device
from compressnas.graph.builder import Builder

SIZE = 32


def probe_saturation(device: Device) -> bool:
    """x86 without VNNI adds pairs of products in 16 bits, which the largest inputs and weights overflow."""
    add = Builder()
    inputs = np.full((SIZE, SIZE), 255, np.uint8)
    weights = np.full((SIZE, SIZE), 127, np.int8)
    sums = add("Cast", add("MatMulInteger", add.input(inputs), weights), to=onnx.TensorProto.FLOAT)
    (found,) = device.load(add.model(sums).SerializeToString(), add.feed)(add.feed)
    return bool((found != 255 * 127 * SIZE).any())
