"""Texts that a language model writes for its student."""

import numpy as np
import pytest
import torch
from planning import planned, prepared
from scipy import stats
from torch import nn

from compressnas.training.augment import NOISE_COLUMNS, Augmenter
from compressnas.training.continuations import Continuations
from compressnas.training.sequences import uniforms

TOKENS, STEPS = 7, 20


class Reader(nn.Module):
    """A recurrent layer that scores every token at every step."""

    def __init__(self, kind, both_ways):
        super().__init__()
        self.table = nn.Embedding(TOKENS, 16)
        self.cell = kind(16, 16, batch_first=True, bidirectional=both_ways)
        self.scores = nn.Linear(16 + 16 * both_ways, TOKENS)

    def forward(self, tokens):
        return self.scores(self.cell(self.table(tokens))[0])


def teacher_of(kind=nn.LSTM, ahead=1, both_ways=False):
    """Its texts count upwards, in steps of one four times in five and of two otherwise."""
    torch.manual_seed(0)
    texts = (1 + (torch.rand(128, STEPS + 1) < 0.2)).cumsum(1).add(torch.randint(TOKENS, (128, 1))) % TOKENS
    network = Reader(kind, both_ways)
    optimiser = torch.optim.Adam(network.parameters(), 0.05)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(texts[:, :-1]).mT, texts[:, ahead : STEPS + ahead]).backward()
        optimiser.step()
    return planned(network.eval(), texts[:, :-1].numpy(), [], outputs="classes")[1]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_language_model_writes_new_texts_by_the_samples_rule(kind, random):
    teacher = teacher_of(kind)
    (tokens,) = teacher.network.start(next(teacher.batches(teacher.samples.fit, 64)).feed).values()
    with torch.no_grad():
        written = Continuations.of(teacher)(tokens, torch.tensor(random.random((64, NOISE_COLUMNS), np.float32)))
    strides = written.diff() % TOKENS
    assert (written[:, 0] == tokens[:, 0]).all() and (written != tokens).float().mean() > 0.3
    assert [float((strides == stride).float().mean()) for stride in (1, 2)] == pytest.approx([0.8, 0.2], abs=0.05)


@pytest.mark.parametrize("options", [{"ahead": 0}, {"both_ways": True}])
def test_a_tagger_and_a_model_that_reads_ahead_write_nothing(options):
    assert not Augmenter(teacher_of(**options), 0).active


def test_a_model_of_images_writes_nothing():
    assert Continuations.of(prepared("resnet", [])[1]) is None


def test_hashed_numbers_are_uniform_and_independent(random):
    numbers = uniforms(torch.tensor(random.random(200, np.float32)), 100).numpy()
    assert stats.kstest(numbers.ravel(), "uniform").pvalue > 0.01
    assert abs(np.corrcoef(numbers[:, 1:].ravel(), numbers[:, :-1].ravel())[0, 1]) < 0.03
