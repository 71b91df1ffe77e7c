"""A rough time for a layer that a table does not cover, from the entries that are most like it."""

import numpy as np

from compressnas.graph.activations import ELEMENTWISE
from compressnas.graph.nodes import REARRANGING
from compressnas.latency.table import Signature, Table

NEIGHBOURS = 9
# They pass over their elements once. Any other operator may do far more work than its size shows.
_ONE_PASS = {*ELEMENTWISE, *REARRANGING, "Cast", "Concat", "Expand", "Gather", "Pad", "Slice", "Split", "Tile", "Where"}


def _family(kind: str) -> tuple[str, ...]:
    """What is left of a kind without its window and the operators that are fused to it."""
    words = kind.partition(" +")[0].split()
    if words[0] in _ONE_PASS or words[0].startswith(("Reduce", "Arg")):
        return ()
    return tuple(word for word in words if "/" not in word and word != "dilated")


def _sizes(signature: Signature) -> tuple[float, ...]:
    return signature.work, signature.positions, signature.inputs, signature.outputs


def estimated_ms(table: Table, signature: Signature) -> float:
    """Its work at the rate of its nearest relatives in the same precision. Infinite if it has none."""
    wanted = _family(signature.kind), signature.precision
    relatives = [
        entry for entry in table.entries if (_family(entry.signature.kind), entry.signature.precision) == wanted
    ]
    if not relatives:
        return np.inf
    sizes = np.array([_sizes(entry.signature) for entry in relatives])
    nearest = np.square(np.log(sizes / _sizes(signature))).sum(1).argsort(kind="stable")[:NEIGHBOURS]
    times = np.array([relatives[index].ms for index in nearest])
    work = max(signature.work, sizes[nearest, 0].min())  # A smaller layer than these still has their fixed cost.
    return float(np.median(times / sizes[nearest, 0]) * work)
