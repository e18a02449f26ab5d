"""The marginal of some coordinates of a distribution."""

from collections.abc import Sequence
from functools import singledispatch

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, LowRankMultivariateNormal, MultivariateNormal, Normal, constraints

from .mixture import MixtureDistribution

__all__ = ["Coordinates", "marginal"]


class Coordinates(dist.TorchDistribution):
    """Some coordinates of a flat distribution that has no marginals of its own: it has no density."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, whole: Distribution, index: Tensor) -> None:
        self.whole, self.index = whole, index
        super().__init__(event_shape=index.shape, validate_args=False)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.whole.rsample(torch.Size(sample_shape))[..., self.index]

    @property
    def mean(self) -> Tensor:
        return self.whole.mean[self.index]

    @property
    def variance(self) -> Tensor:
        return self.whole.variance[self.index]

    def log_prob(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self.whole).__name__} has no density for a part of its sites.")


@singledispatch
def marginal(distribution: Distribution, index: Tensor) -> Distribution:
    """The distribution of `value[index]`, for a distribution over one flat vector."""
    return Coordinates(distribution, index)


@marginal.register
def _(distribution: Normal, index: Tensor) -> Distribution:
    return dist.Normal(distribution.loc[index], distribution.scale[index], validate_args=False)


@marginal.register
def _(distribution: MultivariateNormal, index: Tensor) -> Distribution:
    rows = distribution.scale_tril[index]
    # QR takes the root without squaring the condition number, as a Cholesky of the covariance would.
    upper = torch.linalg.qr(rows.T).R
    root = upper.T * upper.diagonal().sign()
    return dist.MultivariateNormal(distribution.loc[index], scale_tril=root, validate_args=False)


@marginal.register
def _(distribution: LowRankMultivariateNormal, index: Tensor) -> Distribution:
    parts = distribution.loc[index], distribution.cov_factor[index], distribution.cov_diag[index]
    return dist.LowRankMultivariateNormal(*parts, validate_args=False)


@marginal.register
def _(distribution: MixtureDistribution, index: Tensor) -> Distribution:
    logits = distribution.logits[:, index] if distribution.batch_shape else distribution.logits
    return distribution.replace(logits=logits, components=[marginal(c, index) for c in distribution.components])
