"""Which units of a group to keep: forward greedy selection on a weakly submodular gain.

A set S of units explains f(S) = Σ tr(G · C[:, S] C[S, S]⁻¹ C[S, :]) of what the readers need, where C is the units'
covariance at a reader and G says how much each direction matters there (Das and Kempe, 2011).
"""

import torch
from torch import Tensor

EXACT_UP_TO = 512  # Wider groups take several units at each step, or the order would cost more than the refit.


def greedy_order(covariances: Tensor, metrics: Tensor) -> Tensor:
    """All units, the most useful first. Both arguments are [reader, unit, unit]."""
    size = covariances.shape[1]
    scale = covariances.diagonal(dim1=1, dim2=2).sqrt()
    outer = scale[:, :, None] * scale[:, None, :]
    residual = covariances / outer  # Unit variances keep float32 exact enough.
    weighted = residual @ (metrics * outer)
    block = max(1, size**2 * len(covariances) // (2 * EXACT_UP_TO**2))
    taken = torch.zeros(size, dtype=torch.bool, device=covariances.device)
    order = []
    for start in range(0, size, block):
        left = residual.diagonal(dim1=1, dim2=2).clamp(min=1e-5)
        gains = (torch.linalg.vecdot(weighted, residual) / left).sum(0).nan_to_num().masked_fill(taken, -torch.inf)
        picks = gains.topk(min(block, size - start)).indices
        taken[picks] = True
        order.append(picks)
        # One step of a pivoted Cholesky factorisation removes what the picks explain.
        pivot = residual[:, picks][:, :, picks] + 1e-5 * torch.eye(len(picks), device=taken.device)
        explained = torch.linalg.solve(pivot, residual[:, picks]).mT
        weighted.baddbmm_(explained, weighted[:, picks], alpha=-1)
        residual.baddbmm_(explained, residual[:, picks], alpha=-1)
    return torch.cat(order)
