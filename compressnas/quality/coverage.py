"""Make sure that calibration and verification meet every class that the original predicts, the rare ones too."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from compressnas.quality.kinds.base import OutputKind
from compressnas.quality.reference import Reference

MAX_COVERING = 256  # Samples. With more classes than that, none of them is much of the data.
VERIFYING_PER_CLASS = 4  # With fewer samples than this for each class, no split can be expected to hold them all.


def _classes(
    reference: Reference, kinds: Iterable[OutputKind], indices: np.ndarray, deadline: float
) -> Iterator[tuple[int, set[object]]]:
    for batch, outputs in reference.over(indices):
        for index, run in zip(batch.indices, outputs, strict=True):
            yield index, {(kind.outputs, name) for kind in kinds for name in kind.classes_in(run)}
        if time.monotonic() > deadline:
            return


class _Survey:
    """The classes that the original finds in some samples, and the first samples that show them all."""

    def __init__(self, found: Iterable[tuple[int, set[object]]], groups: np.ndarray, possible: float) -> None:
        self.holders: dict[object, dict[int, int]] = defaultdict(dict)  # Class -> group -> a sample of it.
        self.covering: list[int] = []
        for index, classes in found:
            if classes - self.holders.keys():
                self.covering.append(index)
            for name in classes:
                self.holders[name].setdefault(groups[index], index)
            all_twice = len(self.holders) >= possible and min(map(len, self.holders.values())) > 1
            if all_twice or len(self.covering) == MAX_COVERING:
                return


def cover_classes(reference: Reference, kinds: Mapping[str, OutputKind], seconds: float) -> np.ndarray:
    """Samples to calibrate on that between them show every class, as far as there is time to look.

    A class that only the verifying split has gives up a sample to the fit. One that it lacks gets a spare one.
    """
    samples = reference.samples
    assert samples is not None
    classified = {kind.outputs: kind for kind in kinds.values() if kind.class_count}.values()
    if not classified:
        return np.zeros(0, int)

    def survey(indices: np.ndarray) -> _Survey:
        found = _classes(reference, classified, indices, time.monotonic() + seconds / 2)
        return _Survey(found, samples.groups, sum(kind.class_count for kind in classified))

    fitting = survey(np.append(samples.fit, samples.choose))
    if samples.interface.states or VERIFYING_PER_CLASS * len(fitting.holders) > len(samples.verify):
        return np.array(fitting.covering, int)
    verifying, covered = survey(samples.verify), set(samples.groups[fitting.covering])
    spare = [set(groups) - covered for name, groups in fitting.holders.items() if name not in verifying.holders]
    unknown = [min(groups.values()) for name, groups in verifying.holders.items() if name not in fitting.holders]
    unknown = unknown[: len(samples.verify) // VERIFYING_PER_CLASS]
    leaving = np.isin(samples.groups[samples.fit], [min(groups) for groups in spare if groups])
    arriving = np.isin(samples.groups[samples.verify], samples.groups[unknown])
    samples.fit, samples.verify = (
        np.append(samples.fit[~leaving], samples.verify[arriving]),
        np.append(samples.fit[leaving], samples.verify[~arriving]),
    )
    return np.array([*fitting.covering, *unknown], int)
