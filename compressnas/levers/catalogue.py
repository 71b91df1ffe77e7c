"""Every lever by name, and the reading of `--levers`."""

from collections.abc import Sequence

from compressnas.errors import InputError
from compressnas.levers.activation import Activation
from compressnas.levers.base import Lever
from compressnas.levers.depth import Depth
from compressnas.levers.merge import Merge
from compressnas.levers.precision import Precision
from compressnas.levers.rank import Rank
from compressnas.levers.resolution import Resolution
from compressnas.levers.width import Width

# In the order that they are applied.
LEVERS: dict[str, type[Lever]] = {
    lever.name: lever
    for lever in (
        Width,
        Rank,
        Merge,
        Depth,
        Resolution,
        Activation,
        Precision,
    )
}


def parse_levers(levers: str | Sequence[str] | None) -> tuple[str, ...]:
    listed = levers.split(",") if isinstance(levers, str) else levers
    names = {str(name).strip().lower() for name in listed} if levers and listed else {"all"}
    if unknown := names - {*LEVERS, "all"}:
        raise InputError(f"There is no lever '{unknown.pop()}'; choose among {', '.join(LEVERS)}.")
    return tuple(name for name in LEVERS if names & {name, "all"})
