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


def cover_classes(reference: Reference, kinds: Mapping[str, OutputKind], seconds: float) -> np.ndarray:
    """Samples of the fitting split that between them show every class, as far as there is time to look.

    Where the verifying split lacks a class that the fitting split has twice, one of the two moves there.
    """
    samples, deadline = reference.samples, time.monotonic() + seconds
    assert samples is not None
    classified = {kind.outputs: kind for kind in kinds.values() if kind.class_count}.values()
    possible = sum(kind.class_count for kind in classified)
    holders: dict[object, dict[int, int]] = defaultdict(dict)  # Class -> group -> a sample.
    covering: list[int] = []
    for index, found in _classes(reference, classified, samples.fit, deadline) if classified else ():
        if found - holders.keys():
            covering.append(index)
        for name in found:
            holders[name].setdefault(samples.groups[index], index)
        all_twice = len(holders) >= possible and min(map(len, holders.values())) > 1
        if all_twice or len(covering) == MAX_COVERING:
            break
    if holders and not samples.interface.states and VERIFYING_PER_CLASS * len(holders) <= len(samples.verify):
        lacking = set(holders)
        for _, found in _classes(reference, classified, samples.verify, deadline + seconds):
            if not (lacking := lacking - found):
                break
        spare = (set(holders[name]) - set(samples.groups[covering]) for name in lacking)
        moving = np.isin(samples.groups[samples.fit], [min(groups) for groups in spare if groups])
        samples.fit, samples.verify = samples.fit[~moving], np.append(samples.fit[moving], samples.verify)
    return np.array(covering, int)
