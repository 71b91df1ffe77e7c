"""How a difference in one value is weighed, for pricing levers and for distillation.

Only tensors' own methods are used, so that detecting an output's kind loads no torch.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Generator, Tensor

SCALES = np.logspace(-1, 1, 41, base=2)  # That class scores may be multiplied by.
SAMPLES_PER_CLASS = 20
LEAST_PROBABILITY = 1e-4
SURE_WEIGHT = 0.2
BACKGROUND_SHARE = 0.2  # Of a loss, where the rest goes to the positions of rare events.


def _noise(like: Tensor, random: Generator) -> Tensor:
    return like.new_empty(like.shape, device="cpu").float().normal_(generator=random).to(like.device)


def bernoulli_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """Twice the Kullback-Leibler divergence of each probability, and the squared change of each likely one's logit.

    The first alone is flat where a sigmoid saturates, and would price the loss of a sure detection at almost nothing.
    """
    ours, theirs = ([(side + LEAST_PROBABILITY).log() for side in (x, 1 - x)] for x in (student.clamp(0, 1), teacher))
    yes, no = theirs[0] - ours[0], theirs[1] - ours[1]
    return 2 * (teacher * yes + (1 - teacher) * no) + SURE_WEIGHT * teacher * (yes - no).square()


def bernoulli_curvature(teacher: Tensor) -> Tensor:
    slope = 1 / (teacher + LEAST_PROBABILITY) + 1 / (1 - teacher + LEAST_PROBABILITY)  # Of the logit.
    return slope + SURE_WEIGHT * teacher * slope.square()


@dataclass(frozen=True)
class Head(ABC):
    """A value that recovery matches, and the distance between two versions of it."""

    value: str
    kind: str

    @property
    def class_axis(self) -> int | None:
        """Set only for scores whose scale changes no answer, which may therefore be rescaled."""
        return None

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """A mean over samples. For small differences it is the square that `probe` estimates."""
        if student.shape != teacher.shape:  # An inner value at a lower resolution; the outputs still count.
            return student.float().new_zeros(())
        return self._divergence(student.float(), teacher.float())

    def by_scale(self, student: Tensor, teacher: Tensor, scales: np.ndarray) -> Tensor:
        """The divergence at each multiple of the student's class scores, which changes no answer."""
        return self.divergence(student, teacher).expand(len(scales))

    def loss(self, student: Tensor, teacher: Tensor) -> Tensor:
        """What distillation minimises."""
        return self.divergence(student, teacher)

    def findings(self, teacher: Tensor) -> float:
        """How much the model surely finds, where the value says so. Views that lose that are unlike the data."""
        return 0.0

    @abstractmethod
    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor: ...

    @abstractmethod
    def probe(self, teacher: Tensor, samples: int, random: Generator) -> Tensor:
        """A random direction v with E[(v·Δ)²] = the divergence of Δ, summed over the samples."""


@dataclass(frozen=True)
class ElementwiseHead(Head):
    """A head whose divergence is a mean of one term for each element."""

    @abstractmethod
    def curvature(self, teacher: Tensor) -> Tensor | float:
        """The weight of each element's squared difference, where that is small."""

    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return ((student - teacher).square() * self.curvature(teacher)).mean()

    def probe(self, teacher: Tensor, samples: int, random: Generator) -> Tensor:
        return _noise(teacher, random) * (self.curvature(teacher) * (samples / teacher.numel())) ** 0.5


@dataclass(frozen=True)
class ValuesHead(ElementwiseHead):
    """Real values, with each part of the tensor weighed on its own scale."""

    weights: np.ndarray = field(repr=False)  # One for each position on the axis.
    axis: int = -1
    events: tuple[int, ...] = ()  # The positions on the axis that hold logits of rare events.
    event_rate: float = 1.0
    # `weights` on a device, since each upload makes the host wait for a GPU.
    _uploaded: dict[object, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    def curvature(self, teacher: Tensor) -> Tensor | float:
        if len(self.weights) == 1 or teacher.shape[self.axis] != len(self.weights):
            return float(1 / np.mean(1 / self.weights))
        if teacher.device not in self._uploaded:
            self._uploaded[teacher.device] = teacher.float().new_tensor(self.weights)
        weights = self._uploaded[teacher.device].view(-1, *[1] * (teacher.ndim - 1 - self.axis % teacher.ndim))
        if not self.events:
            return weights
        logits = teacher.movedim(self.axis, 0)[list(self.events)].amax(0).unsqueeze(self.axis % teacher.ndim)
        return weights * (BACKGROUND_SHARE + (1 - BACKGROUND_SHARE) * logits.sigmoid() / self.event_rate)


@dataclass(frozen=True)
class ProbabilitiesHead(ElementwiseHead):
    """Independent probabilities, as after a sigmoid. Where few are high, those few carry the whole weight."""

    rate: float  # The mean probability of the rarer answer.

    def findings(self, teacher: Tensor) -> float:
        return float(teacher.square().sum())

    def curvature(self, teacher: Tensor) -> Tensor:
        return bernoulli_curvature(teacher) / self.rate

    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        return bernoulli_divergence(student, teacher).mean() / self.rate


@dataclass(frozen=True)
class ScoresHead(Head):
    """Scores of competing classes, before their softmax."""

    axis: int
    temperature: float
    variance: float
    decisions_per_class: float  # In all the samples that are fitted on.
    common_class: int | None = None  # A blank or a background: positions where it wins count less.
    rare_share: float = 1.0  # Of the positions, where another class wins.
    blank: int | None = None  # Set for frames that are read as text.

    @property
    def class_axis(self) -> int:
        return self.axis

    def _position_weights(self, teacher: Tensor) -> Tensor | float:
        if self.common_class is None:
            return 1.0
        rare = 1 - teacher.softmax(self.axis).narrow(self.axis, self.common_class, 1)
        return 0.5 + 0.5 * rare / self.rare_share

    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        ours, theirs = ((scores / self.temperature).log_softmax(self.axis) for scores in (student, teacher))
        each = (theirs.exp() * (theirs - ours)).sum(self.axis, keepdim=True)
        return 2 * (each * self._position_weights(teacher)).mean()

    def by_scale(self, student: Tensor, teacher: Tensor, scales: np.ndarray) -> Tensor:
        if student.shape != teacher.shape:
            return super().by_scale(student, teacher, scales)
        ours, theirs = (
            student.float().log_softmax(self.axis),
            (teacher.float() / self.temperature).log_softmax(self.axis),
        )
        odds, weights = theirs.exp(), self._position_weights(teacher.float())
        entropy, agreement = (-(odds * x).sum(self.axis, keepdim=True) for x in (theirs, ours))
        curve = ours.new_empty(len(scales))
        for index, scale in enumerate((scales / self.temperature).tolist()):
            total = (scale * ours).exp_().sum(self.axis, keepdim=True).log()
            curve[index] = 2 * ((scale * agreement + total - entropy) * weights).mean()
        return curve

    def loss(self, student: Tensor, teacher: Tensor) -> Tensor:
        """With few samples of each class, matching probabilities teaches the student to forget the absent classes.

        So it matches all the scores instead, as far as the samples are too few.
        """
        trust = min(self.decisions_per_class / SAMPLES_PER_CLASS, 1)
        if trust == 1:
            return self.divergence(student, teacher)
        ours, theirs = (x.float() - x.float().mean(self.axis, keepdim=True) for x in (student, teacher))
        # At their best scale, or least squares would spend its steps on making the student less sure.
        scale = ((ours * theirs).sum() / (ours.square().sum() + 1e-12)).detach().clamp(0.5, 2)
        spread = (scale * ours - theirs).square().mean() / self.variance
        return trust * self.divergence(student, teacher) + (1 - trust) * spread

    def probe(self, teacher: Tensor, samples: int, random: Generator) -> Tensor:
        odds = (teacher / self.temperature).softmax(self.axis)
        noise = _noise(teacher, random) * odds.sqrt()
        positions = teacher.numel() / teacher.shape[self.axis] / samples
        direction = (noise - odds * noise.sum(self.axis, keepdim=True)) / self.temperature
        return direction * (self._position_weights(teacher) / positions) ** 0.5
