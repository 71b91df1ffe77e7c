"""Patterns of graph with their teachers and plans."""

import numpy as np
import torch
from graphs import PATTERNS

from compressnas.compression.damage import analyse
from compressnas.compression.plans import Plans
from compressnas.core.model import load_model
from compressnas.levers.base import Hardware
from compressnas.training.teacher import Teacher

STEPS = {"convolution": 8, "matrix": 8}


def planned(proto, data, levers, precision="int8", outputs=None):
    loaded = load_model(proto, data, outputs=outputs)
    return loaded, Teacher(loaded, torch.device("cpu")), Plans(loaded, levers, Hardware(STEPS, precision))


def prepared(name, levers, count=96):
    proto, builder = PATTERNS[name]()
    data = builder.samples(count)
    if name == "volume":
        data = {key: array[:, :1] for key, array in data.items()}
    return planned(proto, data, levers, None if name == "half_precision" else "int8")


def analysed(plans, teacher, seconds=0.1):
    return analyse(plans, teacher, seconds, 0, lambda share: None)


def at_share(plans, share, *levers):
    plan = plans.original.copy()
    for span in map(plans.span, levers):
        plan[span] = np.ceil(plans.everything.last[span] * share)
    return plan


@torch.no_grad()
def divergence(teacher, student):
    network = teacher.executor(student.model)
    batches = teacher.batches([*teacher.samples.choose, *teacher.samples.verify])
    return np.mean([float(teacher.divergence(network.run(b.feed), teacher.network.run(b.feed))) for b in batches])
