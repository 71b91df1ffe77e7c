"""After a miss: the speed-up that the floor would allow."""

import math
import time

from compressnas.compression.candidates import Candidate
from compressnas.core.goals import Goal
from compressnas.core.verifier import Verdict
from compressnas.quality.bounds import unseen_share

BISECTIONS = 5
SAMPLING_ROOM = 1.5  # What a result near the floor gives up of its bound, over what a perfect one does.


def _affordable_share(verdict: Verdict) -> float:
    """Of what the missed result lost, the share that the floor would have let pass."""
    quality, floor = verdict.quality, verdict.floor
    assert quality is not None
    shares = []
    for output in quality.outputs:
        if (least := floor.least_fidelity(output, quality)) > 0:
            unseen = output.errors.most * unseen_share(output.errors.effective_counts.min(), floor.confidence)
            allowed = 0 if output.lacking else 1 - least - SAMPLING_ROOM * unseen
            shares.append(allowed / max(1 - min(output.fidelity, output.elsewhere), 1e-6))
    if quality.metric and floor.max_drop is not None:
        doubt = quality.metric.drop_bound(floor.confidence) - quality.metric.drop
        shares.append((floor.max_drop - doubt / 2) / max(quality.metric.drop, 1e-6))
    return min(max(min(shares, default=1), 0), 0.8)


def allowed_speedup(candidate: Candidate, verdict: Verdict, seconds: float) -> float:
    """An estimate, from the damage that was priced for slower plans. It is 1 where nothing could be shown."""
    planner, deadline = candidate.planner, time.monotonic() + seconds
    # Changed decisions grow as the root of the damage. Squared errors grow faster, so for them this is cautious.
    damage = planner.estimate(candidate.proposal.plan) * _affordable_share(verdict) ** 2
    low, high = 1.0, verdict.timing.speedup.value
    for _ in range(BISECTIONS if damage else 0):
        middle = math.sqrt(low * high)
        proposals = planner.proposals(Goal(speedup=middle), 1)
        if proposals and planner.estimate(proposals[-1].plan) <= damage:
            low = middle
        else:
            high = middle
        if time.monotonic() > deadline:
            break
    return math.floor(10 * low) / 10
