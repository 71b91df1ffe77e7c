"""Every pattern through every lever: analysis, surgery, refit, distillation and int8, with no timing involved."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from graphs import PATTERNS, Builder
from onnxruntime.quantization import QDQQuantizer

from compressnas.devices.opening import open_device
from compressnas.graph.linear import linear
from compressnas.graph.nodes import constant, set_constant
from compressnas.graph.runtime import open_session
from compressnas.graph.storage import to_bytes
from compressnas.levers.quantisation import calibrate
from compressnas.levers.rounding import round_weights
from compressnas.pipeline.analysis import analyse
from compressnas.pipeline.goals import LEVERS
from compressnas.pipeline.plan_latency import PlanLayers
from compressnas.pipeline.plans import Plans, lowered, make_levers
from compressnas.pipeline.subject import load_subject
from compressnas.recovery.augment import Augmenter
from compressnas.recovery.distil import Distiller
from compressnas.recovery.refit import Refit
from compressnas.recovery.teacher import Teacher
from compressnas.strategies.summed import Summed

STEPS = {"convolution": 8, "matrix": 8}


def prepared(name, levers, count=96):
    proto, builder = PATTERNS[name]()
    data = builder.samples(count)
    subject = load_subject(proto, {key: array[:, :1] for key, array in data.items()} if name == "volume" else data)
    teacher = Teacher(subject.model, subject.seen, subject.samples, torch.device("cpu"))
    plans = Plans(subject, make_levers(subject, levers, STEPS, None if name == "half_precision" else "int8"))
    return subject, teacher, plans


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


@pytest.mark.parametrize("name", PATTERNS)
def test_trimming_a_student_gives_the_narrower_plans_student(name):
    subject, teacher, plans = prepared(name, LEVERS, 32)
    findings = analyse(plans, teacher, 0.1, 0, lambda share: None)
    plan = at_share(plans, 0.2, "width", "rank")
    plan[plans.span("depth")[:1] + plans.span("resolution")] = 1
    narrower = (plan + plans.trimmings(plan).last + 1) // 2
    trimmed = plans.student(narrower, findings)
    for layer in filter(None, map(linear, trimmed.model.graph)):
        set_constant(layer.node.inputs[1], 0 * constant(layer.node.inputs[1]))
    elder = plans.student(plan, findings)
    Refit(elder, teacher, Augmenter(teacher, 0), 0)  # It adds the biases that are absent.
    trimmed = trimmed.heir_of(elder)
    ours, theirs = (
        open_session(to_bytes(plans.finished(own))).run(None, subject.feed)
        for own in (trimmed, plans.student(narrower, findings))
    )
    for own, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-2, atol=1e-3)
    Refit(trimmed, teacher, Augmenter(teacher, 0), 0).run(16)


@pytest.mark.parametrize("name", PATTERNS)
def test_moves_made_together_give_what_each_gives_alone(name, random):
    plans = prepared(name, LEVERS, 8)[2]
    layers, region = PlanLayers(plans), plans.everything

    def parts(own):
        _, present, precision, sizes = layers.of(own)
        return present * (1 + precision) * np.prod(sizes, axis=0, dtype=float)

    for measure in (Summed(parts, layers.reach()), Summed(lambda own: (1 + own) * plans.matters(own), plans.reach)):
        for plan in random.integers(region.last + 1, size=(4, len(region.last))):
            np.testing.assert_allclose(measure.after(plan, *region.moves()), measure(region.neighbours(plan)))


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", [own for own in PATTERNS if own != "half_precision"])
def test_the_indexed_quantiser_writes_what_the_stock_one_does(name, symmetric, monkeypatch):
    model = load_subject(PATTERNS[name]()[0]).model
    ours = lowered(model, "int8", set(), symmetric=symmetric)
    monkeypatch.setattr("compressnas.levers.quantisation.IndexedQuantiser", QDQQuantizer)
    assert ours == lowered(model, "int8", set(), symmetric=symmetric)


@pytest.mark.parametrize("name", PATTERNS)
def test_all_levers_at_once_keep_the_interface_and_recovery_gains(name):
    subject, teacher, plans = prepared(name, LEVERS)
    findings = analyse(plans, teacher, 0.5, 0, lambda share: None)
    plan = at_share(plans, 0.3, "width", "rank", "precision")
    plan[plans.span("depth")[:1] + plans.span("resolution")] = 1
    student, augmenter = plans.student(plan, findings), Augmenter(teacher, 0)
    cut = divergence(teacher, student)
    Refit(student, teacher, augmenter, 0).run(60)
    Distiller(student, teacher, augmenter, 0).run(0.5)
    assert divergence(teacher, student) < cut

    model = plans.finished(student)
    ranges = calibrate(teacher.executor(model), [batch.feed for batch in teacher.batches(teacher.samples.fit)])
    content = lowered(model, plans.precision(plan), plans.float_nodes(plan), ranges, saturating=True)
    before, after = (onnx.load_from_string(own) for own in (subject.content, content))
    onnx.checker.check_model(after)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    if name != "detector":
        exact, rounded = (open_session(own).run(None, subject.feed)[0] for own in (to_bytes(model), content))
        assert np.linalg.norm(rounded - exact) <= 0.25 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_plans_layers_are_those_of_the_model_built_from_it(name, random):
    subject, _, plans = prepared(name, ["width", "rank", "depth"], count=12)
    plan = random.integers(plans.everything.last + 1)
    built = load_subject(onnx.load_from_string(plans.skeleton(plan)), shapes=subject.shapes)

    def products(signatures):
        return sorted((s.kind.split(" +")[0], *s[2:]) for s in signatures if s.inputs > 4 and s.positions > 1)

    planned = [signature for _, signature in PlanLayers(plans).listing(plan)]
    assert products(planned) == products(layer.signature() for layer in built.layers)


@pytest.mark.parametrize(
    ("name", "lever"),
    [
        ("resnet", "width"),
        ("resnet", "rank"),
        ("grouped", "width"),
        ("unet", "width"),
        ("crnn", "width"),
        ("gru_with_lengths", "width"),
    ],
)
def test_the_refit_alone_removes_much_of_the_damage(name, lever):
    _, teacher, plans = prepared(name, [lever], count=300)
    student = plans.student(at_share(plans, 0.4, lever), analyse(plans, teacher, 1, 0, lambda share: None))
    cut = divergence(teacher, student)
    Refit(student, teacher, Augmenter(teacher, 0), 0).run(240)
    assert divergence(teacher, student) < 0.8 * cut


def test_distillation_that_diverges_keeps_the_starting_weights(monkeypatch):
    _, teacher, plans = prepared("resnet", ["width"])
    student = plans.student(at_share(plans, 0.3, "width"), None)
    before = to_bytes(student.model)

    def poison(self, rate):
        for state in self._states:
            state.weight.data.fill_(np.nan)

    monkeypatch.setattr("compressnas.recovery.optimiser.Optimiser.step", poison)
    Distiller(student, teacher, Augmenter(teacher, 0), 0).run(1)
    assert to_bytes(student.model) == before


def test_distillation_goes_on_in_smaller_pieces_when_memory_runs_out(monkeypatch):
    _, teacher, plans = prepared("resnet", ["width"])
    student = plans.student(at_share(plans, 0.5, "width"), None)
    before, loss = divergence(teacher, student), Distiller._loss

    def cramped(self, lesson):
        if len(lesson.batch.indices) > 4:
            raise torch.OutOfMemoryError
        return loss(self, lesson)

    monkeypatch.setattr(Distiller, "_loss", cramped)
    Distiller(student, teacher, Augmenter(teacher, 0), 0).run(3)
    assert divergence(teacher, student) < before


def test_rounding_with_feedback_stays_on_the_grid_and_beats_plain_rounding(random):
    b = Builder()
    layer = linear(ir.from_proto(b.model(y=b.Conv(b.input("x", [1, 24, 9, 9]), b.weights(16, 24, 3, 3)))).graph[0])
    mixed = np.einsum("nkhw,kc->nchw", random.normal(size=(20, 6, 9, 9)), random.normal(size=(6, 24)))
    x = torch.tensor(mixed + 0.1 * random.normal(size=mixed.shape) + 2, dtype=torch.float32)
    rows, exact = x.movedim(1, -1).flatten(0, 2).numpy(), layer.kernel
    steps = np.abs(exact).max((1, 2, 3), keepdims=True) / 64
    round_weights(layer, rows.mean(0), np.cov(rows.T), levels=64)
    np.testing.assert_allclose(layer.kernel / steps, np.round(layer.kernel / steps), atol=1e-3)
    np.testing.assert_allclose(np.abs(layer.kernel / steps).max((1, 2, 3)), 64, rtol=1e-5)

    def error(kernel, bias):
        return torch.conv2d(x, torch.tensor(kernel - exact), torch.tensor(bias)).square().mean()

    assert error(layer.kernel, layer.bias) < 0.5 * error(np.round(exact / steps) * steps, np.zeros(16, np.float32))


def test_the_runtime_keeps_an_excepted_layer_in_float():
    subject, _, _ = prepared("resnet", [])
    job = lowered(subject.model, "int8", set(subject.layers[1].members)), subject.feed
    operators = [kernel.operator for kernel in open_device("local").profile(job, job)[0]]
    assert operators.count("QLinearConv") == 6
    assert operators.count("Conv") + operators.count("FusedConv") == 1


def test_fp16_keeps_the_float32_interface():
    subject, _, _ = prepared("resnet", [])
    content = lowered(subject.model, "fp16", set())
    assert len(content) < 0.6 * len(subject.content)
    exact, half = (open_session(own).run(None, subject.feed)[0] for own in (subject.content, content))
    assert half.dtype == np.float32
    np.testing.assert_allclose(half, exact, atol=0.02 * np.abs(exact).max())
