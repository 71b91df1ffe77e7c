"""Patterns of graph with their teachers and plans."""

import numpy as np
import torch
from graphs import PATTERNS

from compressnas.compression.plans import Plans, make_levers
from compressnas.core.model import load_model
from compressnas.training.teacher import Teacher

STEPS = {"convolution": 8, "matrix": 8}


def prepared(name, levers, count=96):
    proto, builder = PATTERNS[name]()
    data = builder.samples(count)
    loaded = load_model(proto, {key: array[:, :1] for key, array in data.items()} if name == "volume" else data)
    teacher = Teacher(loaded, torch.device("cpu"))
    plans = Plans(loaded, make_levers(loaded, levers, STEPS, None if name == "half_precision" else "int8"))
    return loaded, teacher, plans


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
