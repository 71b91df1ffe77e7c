"""A user's space. Some of its candidates fail, each in its own way."""

import os
import time

from torch import nn

from compressnas import Choices


def build(task, width, depth, fault):
    if fault == "raises":
        raise ValueError("no such network")
    if fault == "dies":
        os._exit(1)
    if fault == "hangs":
        time.sleep(60)
    hidden = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), *hidden, nn.Linear(width, task.classes))


faulty = Choices(build, width=[8], depth=[0, 1], fault=[None, "raises"])
fatal = Choices(build, width=[8], depth=[0], fault=[None, "dies", "hangs"])
sound = Choices(build, width=range(8, 48, 4), depth=range(4), fault=[None])
