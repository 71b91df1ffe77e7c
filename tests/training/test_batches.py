"""Where a training's batches come from."""

from collections import Counter
from itertools import count

import torch

from compressnas.training.batches import Batches, Echoes, Piece


def test_an_echoed_piece_is_prepared_once_and_used_evenly(random):
    numbers, prepared = count(), []

    def prepare(tensors):
        prepared.append(int(tensors["number"]))
        return tensors["number"]

    source = Batches(lambda size: Piece({"number": torch.tensor(next(numbers))}, size), prepare=prepare)
    echoes = Echoes(source, uses=3, epoch=20, random=random)
    used = Counter(int(echoes.draw(4).prepared) for _ in range(30))
    assert prepared == list(range(10)) and used == dict.fromkeys(range(10), 3)
    assert [echoes.draw(size).count for size in (4, 4, 4, 4, 4, 2)] == [4, 4, 4, 4, 4, 2]
