"""How a search's candidates are scored, and the journal that such scores go into."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import getmodule, getsource
from pickle import PicklingError
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn import functional as F

from compressnas.errors import InputError, first_line
from compressnas.files import content_key
from compressnas.nas.dataset import SearchDataset, widened
from compressnas.scoring.journal import Journal
from compressnas.scoring.rmi import RmiScore
from compressnas.scoring.stages import rmi_batch
from compressnas.scoring.training import BATCH, Labelled, TrainedScore, UserScore
from compressnas.scoring.workers import Evaluator
from compressnas.spaces.family import Family, Recipe, Task

TRAINING_STEPS = 300
SCORING_BYTES = 200e6


def _fingerprint(thing: Any) -> tuple[bytes, str]:
    """Changes with the thing's state and, for a user's, with the code of its module, which a pickle only names."""
    module = getmodule(getattr(thing, "function", thing))
    source = ""
    if module and not module.__name__.startswith("compressnas."):
        with suppress(OSError, TypeError):
            source = getsource(module)
    try:
        return cloudpickle.dumps(thing), source
    except (TypeError, PicklingError) as error:
        raise InputError(f"The space or the score cannot go to a worker ({first_line(error)}); change it.") from error


def _rmi_score(dataset: SearchDataset, recipe: Recipe) -> tuple[RmiScore, Task]:
    """And the task at the size that it is scored at."""
    if dataset.loaded is None:
        raise InputError("--score rmi needs a trained model; give --teacher, or use --score train.")
    batch = rmi_batch(dataset.teacher, recipe.samples, dataset.seed)
    inputs = widened(batch.inputs)
    if recipe.side and inputs.ndim == 4 and (share := recipe.side / min(inputs.shape[2:])) < 1:
        inputs = F.interpolate(inputs, scale_factor=share, mode="bilinear", antialias=True)
    return RmiScore(replace(batch, inputs=inputs), recipe), replace(dataset.task, shape=tuple(inputs.shape[1:]))


def _stacked(dataset: SearchDataset, indices: np.ndarray) -> Labelled:
    """Those of the samples that have the task's shape."""
    alike = [(inputs, labels) for inputs, labels in dataset.labelled(indices) if inputs.shape[1:] == dataset.task.shape]
    return torch.cat([inputs for inputs, _ in alike]), torch.cat([labels for _, labels in alike])


def trained_score(dataset: SearchDataset, steps: int) -> TrainedScore:
    samples = dataset.require_targets()
    most = min(int(SCORING_BYTES / 8 / np.prod(dataset.task.shape)) + 2, steps * BATCH)
    spare = np.concatenate([samples.choose, samples.fit[most:]])  # Close candidates take many samples to tell apart.
    fitting, choosing = samples.fit[:most], spare[: max(most // 5, 64)]
    return TrainedScore(_stacked(dataset, fitting), _stacked(dataset, choosing), steps)


@dataclass(frozen=True)
class Scoring:
    """Says which score a search uses, and with what settings."""

    kind: Any  # "rmi", "train", or the user's function of a network.
    recipe: Recipe

    @classmethod
    def of(cls, score: Any, family: Family, taught: bool, published: bool, steps: int | None) -> Scoring:
        kind = score.strip().lower() if isinstance(score, str) else score or ("rmi" if taught else "train")
        if kind not in ("rmi", "train") and not callable(kind):
            raise InputError(f"There is no score '{score}'; use rmi or train.")
        recipe = family.published if published else family.quick
        steps = steps or (recipe.steps if kind == "rmi" else TRAINING_STEPS)
        return cls(kind, replace(recipe, steps=steps))

    @property
    def name(self) -> str:
        return self.kind if isinstance(self.kind, str) else "own"

    @property
    def leaders(self) -> int:
        return self.recipe.leaders if self.kind == "rmi" else 0

    def at_full_depth(self) -> Scoring:
        return replace(self, recipe=replace(self.recipe, shallow=False, steps=math.ceil(0.7 * self.recipe.steps)))

    def journal(self, family: Family, dataset: SearchDataset) -> Journal:
        """Whatever changes this key loses the user's journals."""
        kind = self.kind if isinstance(self.kind, str) else content_key(*_fingerprint(self.kind))
        return Journal(content_key(*_fingerprint(family), dataset.key, kind, self.recipe))

    def evaluator(self, family: Family, dataset: SearchDataset, device: str) -> Evaluator:
        if self.kind == "rmi":
            score, task = _rmi_score(dataset, self.recipe)
            return Evaluator(family, task, self.recipe.shallow, score, dataset.seed, device)
        scorer = trained_score(dataset, self.recipe.steps) if self.kind == "train" else UserScore(self.kind)
        return Evaluator(family, dataset.task, False, scorer, dataset.seed, device)
