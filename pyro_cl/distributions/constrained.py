"""A site's marginal in the model's own terms: its shape and its support."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
    biject_to,
    constraints,
)

from .gaussian import value_shape, without_events
from .mixture import ComponentMoments, MixtureDistribution
from .unconstrained import is_real, scalar_support

__all__ = ["Constrained", "constrain", "quantiles", "seeded_draws"]

_DRAWS = 20_000
_MOST_DRAWN_VALUES = 50_000_000


class Constrained(ComponentMoments, dist.TorchDistribution):
    """The distribution of `biject_to(support)(u.reshape(shape))`, where u follows `base`.

    Torch's `TransformedDistribution` has no moments, and reports the real line as the support of this one.
    Moments come from quadrature where the map is elementwise, and otherwise from seeded draws.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, base: Distribution, shape: torch.Size, support: constraints.Constraint) -> None:
        self.base, self.base_shape, self.site_support = base, shape, support
        self.transform = biject_to(support)
        full = torch.Size(self.transform.forward_shape(shape))
        independent = len(base.batch_shape) if value_shape(base) == shape else 0
        batched = min(len(full) - support.event_dim, independent)
        self.constraint = constraints.independent(support, len(full) - batched - support.event_dim)
        self.is_real = is_real(support)
        self.has_rsample = base.has_rsample and not isinstance(base, MixtureDistribution)
        super().__init__(full[:batched], full[batched:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self.constraint

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.transform(self.base.rsample(torch.Size(sample_shape)).reshape((*sample_shape, *self.base_shape)))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.transform(self.base.sample(torch.Size(sample_shape)).reshape((*sample_shape, *self.base_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        value = value.expand(torch.broadcast_shapes(value.shape, self.shape()))
        lead, batch = (value.shape[: value.dim() - len(self.shape())], value.shape[: value.dim() - self.event_dim])
        free = self.transform.inv(value)
        density = self.base.log_prob(free.reshape(lead + value_shape(self.base)))
        jacobian = self.transform.log_abs_det_jacobian(free, value)
        return density.reshape(*batch, -1).sum(-1) - jacobian.reshape(*batch, -1).sum(-1)

    @cached_property
    def mean(self) -> Tensor:
        try:
            if self.is_real:
                return self.base.mean.reshape(self.base_shape)
            return self._integrate(self.base, lambda value: value)
        except NotImplementedError:
            return seeded_draws(self).mean(0)

    @cached_property
    def variance(self) -> Tensor:
        try:
            if self.is_real:
                return self.base.variance.reshape(self.base_shape)
            return self._integrate(self.base, lambda value: (value - self.mean).square())
        except NotImplementedError:
            return seeded_draws(self).var(0)

    @property
    def weights(self) -> Tensor:
        """A mixture's weights. It has `components`, `locs` and `scales` too, as `MixtureDistribution` does."""
        return self.base.weights  # type: ignore[attr-defined]

    @property
    def components(self) -> list[Distribution]:
        return [Constrained(part, self.base_shape, self.site_support) for part in self.base.components]  # type: ignore[attr-defined]

    def icdf(self, value: Tensor) -> Tensor:
        """Each coordinate's own quantile at the probability `value`."""
        self._require_elementwise()
        free = _coordinates(self.base).icdf(value if self.transform.sign == 1 else 1 - value)
        return self.transform(free.reshape(self.base_shape))

    def _integrate(self, base: Distribution, function: Callable[[Tensor], Tensor]) -> Tensor:
        self._require_elementwise()
        if isinstance(base, MixtureDistribution):
            parts = torch.stack([self._integrate(part, function) for part in base.components])
            return (base.weights.reshape(len(parts), -1) * parts.reshape(len(parts), -1)).sum(0).view(parts.shape[1:])
        normal = _coordinates(base)
        if not isinstance(normal, Normal):
            raise NotImplementedError
        nodes, weights = (torch.as_tensor(a).to(normal.loc) for a in np.polynomial.hermite_e.hermegauss(48))
        free = normal.loc.flatten() + normal.scale.flatten() * nodes[:, None]
        values = function(self.transform(free.view(-1, *self.base_shape)))
        return torch.tensordot(weights, values, 1) / math.sqrt(2 * math.pi)

    @property
    def is_elementwise(self) -> bool:
        return not scalar_support(self.constraint).event_dim

    def _require_elementwise(self) -> None:
        if not self.is_elementwise:
            raise NotImplementedError


def constrain(base: Distribution, shape: torch.Size, support: constraints.Constraint) -> Distribution:
    """`Constrained`, or `base` itself where there is nothing to change, so that its parameters show."""
    if not (is_real(support) and value_shape(base) == shape and isinstance(base, Normal | MixtureDistribution)):
        return Constrained(base, shape, support)
    if isinstance(base, MixtureDistribution):
        return base
    # A copy, so that changing it in place cannot change the next prior.
    return dist.Normal(base.mean.clone(), base.stddev.clone()).to_event(support.event_dim)


def quantiles(distribution: Distribution, probabilities: Sequence[float]) -> Tensor:
    """Each coordinate's quantiles, stacked. Seeded draws stand in where there is no inverse cdf."""
    levels = torch.tensor(probabilities).to(distribution.mean)
    try:
        return torch.stack([without_events(distribution).icdf(level) for level in levels])
    except NotImplementedError:
        draws = seeded_draws(distribution).cpu().numpy()
        return torch.as_tensor(np.quantile(draws, probabilities, axis=0)).to(levels)


def _coordinates(distribution: Distribution) -> Distribution:
    if isinstance(distribution, MultivariateNormal | LowRankMultivariateNormal):
        return Normal(distribution.mean, distribution.stddev)
    return distribution


def seeded_draws(distribution: Distribution) -> Tensor:
    size = value_shape(distribution).numel() * getattr(distribution, "count", 1)
    count = max(100, min(_DRAWS, _MOST_DRAWN_VALUES // size))
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.default_generator.manual_seed(0)
        return distribution.sample(torch.Size([count]))
