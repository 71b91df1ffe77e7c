"""The spaces and the RMI score, against their published values."""

import itertools
from math import prod

import numpy as np
import pytest
import torch

from compressnas.core.measuring import run_here
from compressnas.nas.dataset import CIFAR, SearchDataset
from compressnas.nas.export import exported
from compressnas.nas.summary import parameters
from compressnas.scoring.rmi import cka, gram
from compressnas.spaces import darts, nb101, rnn_cell
from compressnas.spaces.catalogue import SPACES
from compressnas.spaces.nb201 import Nb201
from compressnas.strategies.feasible import Feasible

INCEPTION = "0111010/0000001/0000001/0000100/0000001/0000001/0000000 input conv1x1-bn-relu "
INCEPTION += "conv3x3-bn-relu conv3x3-bn-relu conv3x3-bn-relu maxpool3x3 output"


def test_cka():
    assert cka(torch.tensor([[1.0], [2], [3]]), gram(torch.tensor([[1.0], [3], [2]]))).item() == pytest.approx(0.25)
    x = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
    assert cka(x, gram(3 * x @ torch.linalg.qr(x.T @ x)[0] + 7)).item() == pytest.approx(1, abs=1e-5)
    constant = torch.ones(12, 3, requires_grad=True)
    (value := cka(constant, gram(x))).backward()
    assert value == 0 and constant.grad.isfinite().all()


@pytest.mark.parametrize(
    ("plan", "count"), [([3] * 6, 1_531_546), ([3, 3, 4, 1, 3, 1], 802_426), ([1, 1, 1, 2, 1, 1], 101_306)]
)
def test_nb201_parameters(plan, count):
    assert parameters(Nb201(), np.array(plan), CIFAR) == count


def test_nb201_cells_with_one_key_compute_one_function(random):
    space = Nb201()
    x = torch.randn(2, 3, 8, 8)
    by_key = {}
    assert prod(space.sizes) == 15_625
    for plan in itertools.product([0, 1, 4], repeat=6):
        torch.manual_seed(0)
        output = space.build(np.array(plan), CIFAR, shallow=True)[:2](x)
        torch.testing.assert_close(by_key.setdefault(space.key(np.array(plan)), output), output)
    assert len(by_key) < 200


def test_darts_counts():
    assert prod(darts.Darts().sizes) == 1_037_664_180
    normal = [
        *[("sep_conv_3x3", source) for source in (0, 1, 0, 1, 1)],
        ("skip_connect", 0),
        ("skip_connect", 0),
        ("dil_conv_3x3", 2),
    ]
    pool = "max_pool_3x3"
    skip = "skip_connect"
    reduction = [(pool, 0), (pool, 1), (skip, 2), (pool, 1), (pool, 0), (skip, 2), (skip, 2), (pool, 1)]
    assert sum(weight.numel() for weight in darts.Network(normal, reduction, CIFAR, 36, 20).parameters()) == 3_349_342


@pytest.mark.parametrize(
    ("vertices", "counts"), [(2, (1, 1)), (3, (6, 6)), (4, (90, 84)), (5, (3267, 2441)), (6, (125_145, 62_010))]
)
def test_nb101_enumeration(vertices, counts):
    labelled, distinct = nb101.enumerate_cells(vertices)
    assert (labelled, len(distinct)) == counts


@pytest.mark.parametrize(
    ("text", "count", "digest"),
    [
        ("01/00 input output", 882_570, "043721b9c7fe8c5fad811d47d83132ec"),
        (INCEPTION, 2_694_282, "28cfc7874f6d200472e1a9dcd8650aa0"),
    ],
)
def test_nb101_published_cells(text, count, digest):
    space = nb101.Nb101()
    plan = space.parse(text)
    assert parameters(space, plan, CIFAR) == count
    assert {nb101.fingerprint(*space.cell(form)) for form in space.equivalents(plan)} == {digest}


def test_nb101_keys_agree_with_the_benchmarks_hash(random):
    space = nb101.Nb101()
    plans = (random.random((3000, 26)) < 0.25).astype(int)
    pairs = {(space.key(plan), nb101.fingerprint(*space.cell(plan))) for plan in plans[space.valid(plans)]}
    assert len(pairs) == len(dict(pairs)) == len({digest for _, digest in pairs}) > 100


def test_nb101_prunes_before_it_counts_edges():
    matrix = np.triu(np.ones((7, 7), int), 1)
    matrix[1:, 6] = 0
    plan = np.array([*matrix[np.triu_indices(7, 1)], 0, 0, 0, 0, 0])
    assert nb101.Nb101().valid(plan[None]) and nb101.Nb101().describe(plan) == "01/00 input output"


def test_the_recurrent_cell_of_the_paper():
    assert prod(rnn_cell.RnnCell().sizes) == 8**16 * 15**2
    x, h, c = (torch.tensor(value) for value in (1.0, 0.5, 0.25))
    found = rnn_cell.step([0, 1, 1, 3, 1, 2, 0, 3, 0, 1], rnn_cell.in_torch, [x, x], [h, h], c)
    assert [value.item() for value in found] == pytest.approx([0.640509, 0.5], abs=1e-6)


@pytest.mark.parametrize("name", SPACES)
def test_notation_reads_back_and_the_export_matches(name, random):
    space = SPACES[name]()
    tokens = name == "rnn-cell"
    inputs = random.integers(9, size=(10, 6)) if tokens else random.normal(size=(10, 1, 13, 10)).astype(np.float32)
    dataset = SearchDataset(
        {"x": inputs, "labels": inputs if tokens else np.arange(10)}, None, {}, None, None, 0, torch.device("cpu")
    )
    space.check(dataset.task)
    plans = Feasible(space).draw(random, 20)
    assert all(space.key(space.parse(space.describe(plan))) == space.key(plan) and space.edges(plan) for plan in plans)
    assert (space.features(plans) >= 0).all()
    torch.manual_seed(0)
    network = space.build(plans[0], dataset.task, shallow=True).eval()
    others = random.integers(9, size=(3, 11)) if tokens else inputs[:3]  # Another batch size, and another length.
    (output,) = run_here(exported(dataset, space, network).content)({"x": others})
    np.testing.assert_allclose(output, network(torch.from_numpy(others)).detach(), atol=1e-4, rtol=1e-3)
