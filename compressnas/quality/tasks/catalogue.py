"""Which output the labels speak of, and by which metric."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from compressnas.errors import InputError
from compressnas.quality.bounds import single_part
from compressnas.quality.kinds.base import OutputKind
from compressnas.quality.kinds.boxes import Boxes
from compressnas.quality.kinds.ctc import Ctc
from compressnas.quality.kinds.dense import Dense
from compressnas.quality.outputs import Outputs
from compressnas.quality.reference import Reference
from compressnas.quality.tasks.base import AdditiveTask, Example, Task
from compressnas.quality.tasks.detection import detection_task
from compressnas.quality.tasks.recognition import NO_ALPHABET, recognition_task
from compressnas.quality.tasks.segmentation import segmentation_task
from compressnas.samples.annotations.boxes import LabelledBoxes
from compressnas.samples.annotations.masks import Mask
from compressnas.samples.dataset import Samples
from compressnas.samples.sources import as_array, unboxed

CHECKED_LABELS, QUICKLY_CHECKED_LABELS = 128, 24
_SORTS = {LabelledBoxes: "boxes", Mask: "masks", str: "texts"}


def _labelled(samples: Samples) -> np.ndarray:
    """The samples with labels. Only the original is checked on them, so those that verify may serve too."""
    indices = np.concatenate([samples.fit, samples.choose, samples.verify])
    return indices[samples.labelled[indices]]


def _examples(reference: Reference, indices: np.ndarray) -> Iterator[Example]:
    for batch, outputs in reference.over(indices):
        yield from zip(outputs, batch.given_labels if batch.labels is None else batch.labels, strict=False)


def _shows_something(label: Any) -> bool:
    if isinstance(label, LabelledBoxes):
        return not label.crowd.all()
    return bool(label.classes.max() > 0 if isinstance(label, Mask) else label)


def _telling_examples(reference: Reference, samples: Samples) -> list[Example]:
    """A few samples whose labels are not empty."""
    telling = (index for index in _labelled(samples) if _shows_something(unboxed(samples.label(index))))
    if not (chosen := list(islice(telling, QUICKLY_CHECKED_LABELS))):
        raise InputError("All the labels are empty; give samples that show what the model should find.")
    return list(_examples(reference, np.array(chosen)))


def _check_against_chance(task: Task, examples: Iterator[Example], classes: int) -> None:
    counts, chance = [], 1 / classes
    for example in examples:
        counts.append(task.measure(*example))
        errors = single_part(*np.array(counts).T)
        if len(counts) >= QUICKLY_CHECKED_LABELS and errors.kept > 0.4 + 0.8 * chance:
            return
    noise = 2.5 * (chance * (1 - chance) / errors.stake.sum()) ** 0.5
    if errors.kept < min(chance + max(0.03, noise), (1 + chance) / 2):
        raise InputError(
            f"The original model gets {errors.kept:.0%} of the labels right, which is near chance: "
            "the preprocessing or the class order is probably wrong; correct it, or leave the labels out."
        )


def _task_of(kind: OutputKind, label: Any, reference: Reference, samples: Samples) -> Task | None:
    """None unless labels like this one speak of the output."""
    match kind, label:
        case Boxes() as boxes, LabelledBoxes():
            return detection_task(boxes, _telling_examples(reference, samples), samples.notes)
        case Dense() as dense, Mask():
            return segmentation_task(dense, _telling_examples(reference, samples))
        case Ctc() as ctc, str():
            return recognition_task(ctc, _telling_examples(reference, samples), samples.alphabet)
    if (metric := kind.metric(as_array(label)[None])) is None:
        return None
    if metric.classes and samples.class_names and len(samples.class_names) != metric.classes:
        samples.drop_labels(
            f"The labels are not used: there are {len(samples.class_names)} folders for {metric.classes} classes, "
            "so their order does not say which is which. Name each folder by its class number."
        )
        return None

    def against_label(outputs: Outputs, label: Any) -> tuple[float, float]:
        return kind.against_label(outputs, as_array(label)[None])

    task = AdditiveTask(metric.name, kind.outputs, against_label)
    if metric.classes:
        _check_against_chance(task, _examples(reference, _labelled(samples)[:CHECKED_LABELS]), metric.classes)
    return task


def find_task(reference: Reference, kinds: Mapping[str, OutputKind]) -> Task | None:
    """Labels that came with the samples and fit no output are dropped with a note. Given ones stop the run."""
    samples = reference.samples
    if samples is None or not samples.has_labels:
        return None
    batch = next(samples.deployed(_labelled(samples)))
    label = (batch.given_labels if batch.labels is None else batch.labels)[0]
    for kind in kinds.values():
        if (task := _task_of(kind, label, reference, samples)) or not samples.has_labels:
            return task
    sort = _SORTS.get(type(label), f"of type {type(label).__name__}")
    sort = f"of shape {list(label.shape)}" if isinstance(label, np.ndarray | np.generic) else sort
    read_as = ", ".join(f"'{name}' as {kind.name}" for name, kind in kinds.items())
    if not samples.must_use_labels:
        samples.notes.append(f"The labels, {sort}, are not used: they fit no output ({read_as}).")
        return None
    if isinstance(label, np.integer) and any(isinstance(kind, Ctc) for kind in kinds.values()):
        raise InputError(NO_ALPHABET)  # Without one, transcripts of digits were read as class numbers.
    named = "; give texts that are class numbers or names in the model's metadata," if isinstance(label, str) else ";"
    raise InputError(
        f"The labels, {sort}, fit no output ({read_as}){named} correct --outputs, or pass metric= in Python."
    )
