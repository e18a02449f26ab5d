"""The density of one coordinate of a site, for pictures."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, LowRankMultivariateNormal, MultivariateNormal, Normal

from .constrained import Constrained, seeded_draws
from .gaussian import value_shape, without_events
from .kronecker import KroneckerNormal
from .mixture import MixtureDistribution

__all__ = ["coordinate_density"]

_GAUSSIANS = Normal, MultivariateNormal, LowRankMultivariateNormal, KroneckerNormal


def coordinate_density(distribution: Distribution, index: Any = ()) -> tuple[Tensor, Tensor]:
    """A grid of one coordinate's values, and each component's weighted density there, to plot.

    Where the marginal is not a Gaussian mixture under an elementwise map, it is a histogram of seeded draws.
    """
    positions = torch.arange(value_shape(distribution).numel()).view(value_shape(distribution))
    if positions[index].numel() != 1:
        raise ValueError(f"The site has shape {tuple(positions.shape)}. Choose one coordinate of it with index=.")
    at = int(positions[index])
    base = without_events(getattr(distribution, "base", distribution))
    parts = base.components if isinstance(base, MixtureDistribution) else [base]
    is_elementwise = getattr(distribution, "is_elementwise", True)
    is_mapped = isinstance(distribution, Constrained) and not distribution.is_real
    if not all(isinstance(getattr(part, "whole", part), _GAUSSIANS) for part in parts) or not is_elementwise:
        density, edges = torch.histogram(
            seeded_draws(distribution).reshape(-1, len(positions.flatten()))[:, at].cpu(), 60, density=True
        )
        return (edges[1:] + edges[:-1]) / 2, density[None]
    weights = base.weights.reshape(len(parts), -1) if isinstance(base, MixtureDistribution) else torch.ones(1, 1)
    loc, scale = (
        torch.stack([getattr(p, moment).flatten()[at] for p in parts])[:, None] for moment in ("mean", "stddev")
    )
    grid = (loc + scale * torch.linspace(-4, 4, 161).to(loc)).flatten().sort().values
    density = weights[:, at % weights.shape[1], None].to(loc) * Normal(loc, scale).log_prob(grid).exp()
    if isinstance(distribution, Constrained) and is_mapped:
        with torch.enable_grad():
            free = grid.clone().requires_grad_()
            whole = free.view(-1, *[1] * len(distribution.base_shape)).expand(-1, *distribution.base_shape)
            mapped = distribution.transform(whole).reshape(len(grid), -1)[:, at]
            grid, density = mapped.detach(), density / torch.autograd.grad(mapped.sum(), free)[0].abs()
    return grid.cpu(), density.cpu()
