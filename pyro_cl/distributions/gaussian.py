"""What the rest of the library needs of a Gaussian beyond torch's interface."""

from functools import singledispatch

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, LowRankMultivariateNormal, MultivariateNormal, Normal

__all__ = ["balanced_draws", "balanced_noise", "is_elementwise", "value_shape", "without_events"]


def value_shape(distribution: Distribution) -> torch.Size:
    return distribution.batch_shape + distribution.event_shape


def without_events(distribution: Distribution) -> Distribution:
    """Undo `to_event`, so that independent coordinates show as such."""
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution


def is_elementwise(distribution: Distribution) -> bool:
    return not distribution.event_shape


def balanced_noise(count: int, size: int, like: Tensor) -> Tensor:
    """`(count, size)` standard normal noise: stratified, mirrored and, if `count` allows, whitened.

    An average over it is exact for a quadratic function, and so for a Gaussian posterior.
    """
    half = (count + 1) // 2
    strata = torch.rand(half, size, device=like.device).argsort(0).to(like.dtype)
    noise = torch.special.ndtri((strata + 0.5) / half)
    if half > 2 * size + 8:
        root = torch.linalg.cholesky(noise.T @ noise / half)
        noise = torch.linalg.solve_triangular(root.T, noise, upper=True, left=False)
    return torch.cat([noise, -noise])[:count]


@singledispatch
def balanced_draws(distribution: Distribution, count: int) -> Tensor:
    """`count` reparameterised draws, made from `balanced_noise` where the distribution is Gaussian."""
    return distribution.rsample(torch.Size([count]))


@balanced_draws.register
def _(distribution: Normal, count: int) -> Tensor:
    loc = distribution.loc
    return loc + distribution.scale * balanced_noise(count, loc.numel(), loc).view(count, *loc.shape)


@balanced_draws.register
def _(distribution: MultivariateNormal, count: int) -> Tensor:
    loc = distribution.loc
    return loc + balanced_noise(count, len(loc), loc) @ distribution.scale_tril.T


@balanced_draws.register
def _(distribution: LowRankMultivariateNormal, count: int) -> Tensor:
    size, rank = distribution.cov_factor.shape
    own, shared = balanced_noise(count, size + rank, distribution.loc).split([size, rank], -1)
    return distribution.loc + own * distribution.cov_diag.sqrt() + shared @ distribution.cov_factor.T
