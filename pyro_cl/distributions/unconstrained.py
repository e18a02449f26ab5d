"""A model's prior as a distribution over the unconstrained value that a guide works with."""

import math

import torch
from pyro.distributions import InverseGamma, MaskedDistribution, TorchDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import (
    Distribution,
    Exponential,
    Gamma,
    HalfNormal,
    LogNormal,
    MixtureSameFamily,
    MultivariateNormal,
    Normal,
    biject_to,
    constraints,
)

from .gaussian import without_events
from .mixture import MixtureDistribution

__all__ = ["LogGamma", "is_real", "scalar_support", "support_of", "unconstrained"]


def scalar_support(support: constraints.Constraint) -> constraints.Constraint:
    """`support` without the dimensions that only repeat it."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def support_of(prior: Distribution) -> constraints.Constraint:
    """Its support, without the wrapper that torch puts around a mixture's, which has no map to the real line."""
    support, wrapper = without_events(prior).support, constraints.MixtureSameFamilyConstraint
    assert support is not None
    support = support.base_constraint if isinstance(support, wrapper) else support
    missing = len(prior.event_shape) - support.event_dim
    return constraints.independent(support, missing) if missing else support


def is_real(support: constraints.Constraint) -> bool:
    return isinstance(scalar_support(support), type(constraints.real))


class LogGamma(TorchDistribution):
    """The distribution of u where exp(power u) ~ Gamma(concentration, rate)."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real

    def __init__(self, concentration: Tensor, rate: Tensor, power: float = 1.0) -> None:
        self.concentration, self.rate, self.power = concentration, rate, power
        super().__init__(rate.shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.expected_log_prob(value, torch.zeros_like(value))

    def expected_log_prob(self, mean: Tensor, variance: Tensor) -> Tensor:
        """E log p(u) for a Gaussian u."""
        moment = (self.power * mean + self.power**2 * variance / 2).exp()
        normaliser = self.concentration * self.rate.log() - self.concentration.lgamma() + math.log(abs(self.power))
        return normaliser + self.concentration * self.power * mean - self.rate * moment


class _PulledBack(TorchDistribution):
    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, prior: Distribution, shape: torch.Size) -> None:
        self.prior, self.transform = prior, biject_to(support_of(prior))
        batched = len(prior.batch_shape)
        super().__init__(shape[:batched], shape[batched:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        constrained = self.transform(value)
        return self.prior.log_prob(constrained) + self.transform.log_abs_det_jacobian(value, constrained)


def unconstrained(prior: Distribution, shape: torch.Size) -> Distribution:
    """The distribution of u, of the given shape, where `biject_to(prior.support)(u)` follows `prior`."""
    prior = without_events(prior)
    if isinstance(prior, MixtureSameFamily):
        return _as_mixture(prior, shape)
    if is_real(support_of(prior)) and not isinstance(prior, ExpandedDistribution | MaskedDistribution):
        return prior
    if isinstance(prior, LogNormal):
        return Normal(prior.loc, prior.scale, validate_args=False)
    if isinstance(prior, Gamma | InverseGamma):
        return LogGamma(prior.concentration, prior.rate, 1.0 if isinstance(prior, Gamma) else -1.0)
    if isinstance(prior, Exponential):
        return LogGamma(torch.ones_like(prior.rate), prior.rate)
    if isinstance(prior, HalfNormal):
        return LogGamma(torch.full_like(prior.scale, 0.5), 0.5 / prior.scale.square(), 2.0)
    return _PulledBack(prior, shape)


def _as_mixture(prior: MixtureSameFamily, shape: torch.Size) -> Distribution:
    """Torch's mixture of Gaussians as ours, so that the bound applies to it."""
    parts, axis = without_events(prior.component_distribution), len(prior.batch_shape)
    components: list[Distribution]
    if isinstance(parts, Normal):
        pairs = zip(parts.loc.unbind(axis), parts.scale.unbind(axis), strict=True)
        components = [Normal(loc, scale, validate_args=False) for loc, scale in pairs]
    elif isinstance(parts, MultivariateNormal) and not axis:
        pairs = zip(parts.loc, parts.scale_tril, strict=True)
        components = [MultivariateNormal(loc, scale_tril=root, validate_args=False) for loc, root in pairs]
    else:
        return _PulledBack(prior, shape)
    logits = prior.mixture_distribution.logits.expand(*prior.batch_shape, len(components))
    return MixtureDistribution(logits.movedim(-1, 0), components)
