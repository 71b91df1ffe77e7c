"""The full training of a search's winner."""

from collections.abc import Generator
from itertools import islice

import numpy as np
from torch import nn
from torch.optim.swa_utils import update_bn

from compressnas.errors import InputError
from compressnas.nas.dataset import SearchDataset
from compressnas.scoring.training import BATCH, held_out, training_steps
from compressnas.training.augment import Augmenter
from compressnas.training.compute import snapshot

STEPS_PER_EPOCH, LEAST_BATCH = 24, 8  # Few samples come in smaller batches, or there would be too few steps.
SETTLING_STEPS, SETTLING_BATCHES = 200, 8  # Until then, batch normalisation's running statistics lag the weights.


def train(dataset: SearchDataset, network: nn.Module, epochs: int) -> Generator[float, None, None]:
    """Distil it if there is a teacher, and leave it with its best held-out weights. Yields the share done."""
    samples, random = dataset.require_targets(), np.random.default_rng(dataset.seed)
    augmenter = Augmenter(dataset.teacher, dataset.seed) if dataset.loaded else None
    size = int(np.clip(len(samples.fit) // STEPS_PER_EPOCH, LEAST_BATCH, BATCH))
    each = -(-len(samples.fit) // size)
    orders = (np.resize(random.permutation(samples.fit), each * size) for _ in range(epochs))
    examples = (own for order in orders for own in dataset.examples(order, augmenter, size))
    best, kept = np.inf, snapshot(network)
    try:
        for step in training_steps(network, examples, epochs * each, dataset.device):
            if step % each == 0:
                if step < SETTLING_STEPS:
                    whole = (own for own in dataset.examples(samples.fit) if len(own[0]) > 1)
                    update_bn(islice(whole, SETTLING_BATCHES), network, dataset.device)
                if (bits := held_out(network, dataset.examples(samples.choose), dataset.device)[1]) < best:
                    best, kept = bits, snapshot(network)
            yield step / (epochs * each)
        if best == np.inf:  # What is kept is still the untrained network.
            raise InputError("The winner diverged in its first epoch; search again with another --seed.")
    finally:
        network.load_state_dict(kept)
        network.cpu().eval()
