"""Upper bounds on the KL divergence between two mixtures, from the KLs between their components.

Every argument has the components first. Any dimensions after them index separate gates.
"""

import torch
from torch import Tensor

__all__ = ["matched_bound", "variational_bound"]

_ROUNDS = 30
_LEAST_LOG_SHARE = -50.0


def matched_bound(log_q: Tensor, log_p: Tensor, divergences: Tensor) -> Tensor:
    """KL(pi_q || pi_p) + sum_k pi_q,k KL(q_k || p_k): Theorem 1 of Phan et al. (2022)."""
    return (log_q.exp() * (log_q - log_p + divergences)).sum(0)


def variational_bound(log_q: Tensor, log_p: Tensor, divergences: Tensor) -> Tensor:
    """The bound of Hershey and Olsen (2007), from `divergences[a, b]` = KL(q_a || p_b).

    Each p_b shares its weight among the q_a. Any sharing gives a bound, so the search needs no gradient.
    """
    scores = log_p - divergences
    with torch.no_grad():
        dense = log_q[:, None].expand_as(scores)
        for _ in range(_ROUNDS):
            dense = (log_q[:, None] + (dense + scores).log_softmax(1)).log_softmax(0)
        # The search is slow where components overlap. Giving each p_b to its nearest q_a undoes any relabelling.
        nearest = torch.where(divergences == divergences.amin(0), log_q[:, None], _LEAST_LOG_SHARE).log_softmax(0)
    bounds = [(log_q.exp() * (log_q - (shares + scores).logsumexp(1))).sum(0) for shares in (dense, nearest)]
    return torch.minimum(*bounds)
