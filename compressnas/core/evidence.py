"""Set samples aside so that a floor can be shown, before anything is fitted to them."""

import timeit

import numpy as np

from compressnas.core.measuring import Measurer
from compressnas.core.model import LoadedModel
from compressnas.core.verifier import Verifier
from compressnas.quality.coverage import cover_classes
from compressnas.quality.floor import Floor, verifying_count
from compressnas.quality.judge import Judge
from compressnas.quality.metric import Metric

ALWAYS_AFFORDABLE = 48  # Samples to verify, whatever they cost: a floor of 0.9 on two classes takes 45.
VERIFYING, COVERING, WATCHING = 0.15, 0.04, 0.03  # Shares of the time limit.
FEWEST_WATCHED, MOST_WATCHED = 8, 256


class Evidence:
    """The samples of one run, divided up for its floor, with the judge of its models."""

    def __init__(self, loaded: LoadedModel, floor: Floor, seconds: float, metric: Metric | None = None) -> None:
        """`seconds` is the time limit."""
        assert loaded.samples is not None
        self._loaded = loaded
        self._samples = loaded.samples
        self._floor = floor
        self._seconds = seconds
        feed = next(self._samples.deployed(self._samples.fit)).feed
        one_run = min(timeit.repeat(lambda: loaded.run(feed), number=1, repeat=2))
        self._seconds_per_sample = 2 * one_run + 5e-4  # Both models run, and their outputs are compared.
        if floor.needs_evidence:
            wanted = verifying_count(len(np.unique(self._samples.groups)))
            self._samples.hold_out(min(wanted, max(self.affordable(VERIFYING), ALWAYS_AFFORDABLE)))
        self.judge = Judge(loaded.reference, loaded.kinds, metric)
        self.covering = np.zeros(0, int)  # Samples to fit on that between them show every class.

    def affordable(self, share: float) -> int:
        """How many samples can be judged in a share of the time limit."""
        return int(share * self._seconds / self._seconds_per_sample)

    @property
    def watched(self) -> list[np.ndarray]:
        """Samples of the other splits, on which damage counts too."""
        if not self._floor.needs_evidence:
            return []
        count = int(np.clip(self.affordable(WATCHING), FEWEST_WATCHED, MOST_WATCHED))
        return [np.union1d(self.covering[:count], self._samples.fit[:count]), self._samples.choose[:count]]

    @property
    def verifying_seconds(self) -> float:
        return (len(self._samples.verify) + sum(map(len, self.watched))) * self._seconds_per_sample

    def cover_classes(self) -> None:
        """Call it once, before the first model is made."""
        self.covering = cover_classes(self._loaded.reference, self._loaded.kinds, COVERING * self._seconds)

    def verifier(self, measurer: Measurer) -> Verifier:
        return Verifier(self._loaded, measurer, self._floor, self.judge, self.watched)
