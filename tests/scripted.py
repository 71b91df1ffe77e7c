"""Layers and devices whose times are known."""

from compressnas.devices.base import Identity, Rounds
from compressnas.devices.capabilities import Capabilities
from compressnas.latency.table import Signature

IDENTITY = Identity(device="test", runtime="none", threads=1)


def conv(inputs, outputs, positions=196):
    return Signature("Conv 3x3/1x1", "float", positions, positions, inputs, outputs)


class Scripted:
    """A device whose times are a function of the jobs."""

    def __init__(self, times):
        self.times = times
        self.identity = IDENTITY
        self.capabilities = Capabilities(precisions=("int8",))

    def time(self, jobs, seconds):
        return Rounds(self.times(jobs))
