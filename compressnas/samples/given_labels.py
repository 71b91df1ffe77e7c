"""Labels that are given beside the samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from compressnas.errors import InputError
from compressnas.samples.sources import LABELS, Sample, Source


class _Labelled(Source):
    """Another source's samples, each with its label."""

    def __init__(self, source: Source, labels: Any) -> None:
        self._source = source
        self._labels = labels
        self.groups = source.groups

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Sample:
        return self._source[index] | {LABELS: np.asarray(self._labels[index])}


def with_labels(source: Source, labels: Any, metadata: Mapping[str, str]) -> Source:
    """The samples with one label each, in place of any that they had."""
    if labels is None:
        return source
    if len(labels) != len(source):
        raise InputError(f"There are {len(labels)} labels for {len(source)} samples; give one for each.")
    return _Labelled(source, labels)
