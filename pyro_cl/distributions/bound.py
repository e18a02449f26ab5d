"""Upper bounds on the KL divergence between two mixtures, from the KLs between their components.

Every argument has the components first. Any dimensions after them index separate gates.
"""

from typing import Any

import torch
from torch import Tensor

__all__ = ["matched_bound", "variational_bound"]

_ROUNDS = 30
_LEAST_LOG_SHARE = -50.0


def matched_bound(log_q: Tensor, log_p: Tensor, divergences: Tensor) -> Tensor:
    """KL(pi_q || pi_p) + sum_k pi_q,k KL(q_k || p_k): Theorem 1 of Phan et al. (2022)."""
    return _Matched.apply(log_q, log_p, divergences)


class _Matched(torch.autograd.Function):
    """With a gate per weight, each pass over these tensors counts, and autograd would make twice as many."""

    @staticmethod
    def forward(ctx: Any, log_q: Tensor, log_p: Tensor, divergences: Tensor) -> Tensor:
        weights = log_q.exp()
        terms = (divergences - log_p).add_(log_q).mul_(weights)
        ctx.save_for_backward(weights, terms)
        return terms.sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, terms = ctx.saved_tensors
        share = weights * grad
        return torch.addcmul(share, terms, grad), -share if ctx.needs_input_grad[1] else None, share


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
