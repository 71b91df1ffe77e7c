"""The least quality that a result may have."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compressnas.quality.judge import Quality


@dataclass(frozen=True)
class Floor:
    min_fidelity: float
    max_drop: float | None

    def passes(self, quality: "Quality") -> bool:
        return quality.fidelity >= self.min_fidelity and (self.max_drop is None or quality.drop <= self.max_drop + 1e-9)
