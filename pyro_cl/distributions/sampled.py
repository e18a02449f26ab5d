"""Monte Carlo estimates of a KL divergence. They use true draws: relaxed ones would bias them."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from .gaussian import is_elementwise, value_shape
from .joint import MOST_BRANCHES, Joint

__all__ = ["sampled_divergence"]


def sampled_divergence(q: Joint, p: Joint, particles: int, balanced: bool = False) -> Tensor:
    """An unbiased estimate of KL(q || p). Sites that `p` lacks contribute their negative entropy.

    It sums over the gates where it can, sum_k pi_k E_k[log q - log p], which gives their logits a gradient.
    """
    sides = [factor.distribution for factor in q.factors + p.factors]
    if len(q.names) == 1 and all(is_elementwise(d) and value_shape(d) == value_shape(sides[0]) for d in sides):
        return _elementwise(q, sides, particles, balanced)
    branches = q.branches() if q.count_branches() <= MOST_BRANCHES else [(1.0, q.collapse(hard=True))]
    terms = []
    for weight, branch in branches:
        values = branch.sample(particles, balanced)
        ratio = q.log_prob(values) - p.log_prob(values) if p.factors else q.log_prob(values)
        terms.append(weight * ratio.mean())
    return torch.stack(terms).sum()


def _elementwise(q: Joint, sides: list[Distribution], particles: int, balanced: bool) -> Tensor:
    def log_ratio(index: int) -> Tensor:
        value = q.factors[0].join(q.component(index).sample(particles, balanced))
        return (sides[0].log_prob(value) - sum(prior.log_prob(value) for prior in sides[1:])).mean(0)

    if q.gate is None:
        return log_ratio(0)
    return (q.gate.weights * torch.stack([log_ratio(k) for k in range(len(q.gate.components))])).sum(0)
