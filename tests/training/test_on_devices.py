"""A step away from the CPU. The meta device has no values, so reading one fails as mixing devices does."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from planning import analysed, at_share, divergence, prepared
from rigs.accelerator import accelerator
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from compressnas.compression.lowering import Lowering
from compressnas.devices.capabilities import Capabilities
from compressnas.levers.catalogue import LEVERS
from compressnas.recovery.distil import Distiller
from compressnas.recovery.refit import Refit
from compressnas.training import batches, steps
from compressnas.training.augment import STRONG, Augmenter
from compressnas.training.batches import Batches, Piece
from compressnas.training.compute import without_tf32
from compressnas.training.optimiser import Soap
from compressnas.training.teacher import Teacher
from compressnas.training.trainer import Budget, Trainer, TrainingRecipe

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class HostTensors(TorchDispatchMode):
    """Notes the operators that are given a tensor in the host's memory."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if any(isinstance(argument, torch.Tensor) and argument.is_cpu for argument in arguments):
            self.operators.append(operator.overloadpacket.__name__)
        return operator(*arguments, **keywords or {})


def test_only_the_draws_of_a_step_come_from_the_host_and_nothing_goes_back(monkeypatch):
    _, teacher, plans = prepared("resnet", ["width"])
    student, augmenter = plans.student(at_share(plans, 0.5, "width"), None), Augmenter(teacher, 0)
    teacher.device = torch.device("meta")
    teacher.network.to("meta")
    monkeypatch.setattr(batches, "_room_for_samples", lambda device: 1e9)
    distiller = Distiller(student, teacher, augmenter, 0)
    distiller.views = STRONG
    distiller.trainer.stepper.step(1e-3)  # It uploads the constants.
    with HostTensors() as seen:
        for _ in range(2):  # The second finds new bases.
            distiller.trainer.stepper.step(1e-3)
    assert [name for name in seen.operators if name != "lift_fresh"] == ["_to_copy"] * 4  # Rows and noise, twice.


def test_the_stand_in_for_a_gpu_computes_and_refuses_what_cuda_would():
    with accelerator() as device:
        remote = torch.arange(3.0).to(device)
        assert (2 * remote[torch.tensor([2, 1])]).tolist() == [4, 2]
        for mixing in (lambda: remote + torch.ones(3), lambda: torch.ones(3)[remote.long()]):
            with pytest.raises(AssertionError, match="mixes"):
                mixing()
        with pytest.raises((TypeError, RuntimeError)):
            remote.numpy()


@pytest.mark.parametrize("pattern", ["inverted_bottlenecks", "detector", "stateful_lstm"])
def test_no_stage_from_pricing_to_int8_mixes_the_host_and_the_device(pattern):
    loaded, on_cpu, plans = prepared(pattern, LEVERS, 32)
    with accelerator() as device:
        teacher = Teacher(loaded, device)
        findings, augmenter = analysed(plans, teacher), Augmenter(teacher, 0)
        student = plans.student(at_share(plans, 0.3, "width", "rank", "merge", "precision"), findings)
        Refit(student, teacher, augmenter, 0).run(30)
        student.model = plans.finished(student)
        lowering = Lowering(teacher, [], Capabilities(precisions=("int8",)), 600)
        network = lowering.rounding(student.model, set())
        history = Distiller(student, teacher, augmenter, 0, network).run(0.3)
        assert lowering(student.model, "int8", set(), network.calibration())
    assert history.steps and not plans.dropped and np.isfinite(divergence(on_cpu, student))


@pytest.fixture
def stand_in_graphs(monkeypatch):
    """Stands in for CUDA's graphs, and gives the list of their recordings and replays."""
    events = []

    @contextmanager
    def recording(graph, stream):
        events.append("record")
        yield

    for name, stand_in in {
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: events.append("replay")),
        "Stream": lambda device: None,
        "graph": recording,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return events


def test_a_step_is_recorded_once_its_shapes_repeat_and_replayed_on_new_values(stand_in_graphs):
    seen = []
    replay = steps._Replay(lambda pieces: seen.append(pieces[0].tensors["x"]), torch.device("cpu"))
    for value, size in enumerate([1, 2, 2, 2, 2, 3, 2]):
        replay([Piece({"x": torch.full((size,), value)})])
    assert stand_in_graphs == ["record", "replay", "replay"]
    assert [x.tolist() for x in seen] == [[0], [1, 1], [2, 2], [6, 6], [6, 6], [5, 5, 5]]


@pytest.mark.parametrize("fault", ["waits", "cannot be recorded"])
def test_a_step_that_cannot_be_replayed_runs_as_it_is(stand_in_graphs, fault):
    taken = []

    def step(pieces):
        if fault == "waits":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        elif stand_in_graphs:
            stand_in_graphs.clear()
            raise RuntimeError("operation not permitted when stream is capturing")
        taken.append(pieces)

    replay = steps._Replay(step, torch.device("cpu"))
    for _ in range(6):
        replay([Piece({"x": torch.ones(2)})])
    assert len(taken) == 6 and replay.graph is None


def _fitted_line(device):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).to(device)
    random = np.random.default_rng(0)
    source = Batches(lambda _: Piece({"x": torch.from_numpy(random.standard_normal((32, 6), np.float32))}))

    def loss(batch):
        return (network(batch["x"]) - batch["x"].sin()).square().mean()

    trainer = Trainer(network, loss, source, TrainingRecipe(Soap, 0.02))
    trainer.fit(Budget(50))
    return trainer.stepper.replaying, network[0].weight.detach()


@needs_cuda
def test_replayed_steps_give_the_weights_of_ordinary_ones(monkeypatch):
    replaying, replayed = _fitted_line("cuda")
    monkeypatch.setattr(steps, "REPEATS_BEFORE_CAPTURE", 1000)
    torch.testing.assert_close(replayed, _fitted_line("cuda")[1])
    assert replaying


@needs_cuda
@pytest.mark.parametrize(("pattern", "replays"), [("resnet", True), ("crnn", True), ("operator_without_a_rule", False)])
def test_distillation_on_a_gpu(pattern, replays):
    loaded, on_cpu, plans = prepared(pattern, ["width"])
    student = plans.student(at_share(plans, 0.5, "width"), None)
    before = divergence(on_cpu, student)
    with without_tf32():
        teacher = Teacher(loaded, torch.device("cuda"))
        distiller = Distiller(student, teacher, Augmenter(teacher, 0), 0)
        distiller.run(8)
    assert teacher.batches_freely == on_cpu.batches_freely and distiller.trainer.stepper.replaying == replays
    assert divergence(on_cpu, student) < before
