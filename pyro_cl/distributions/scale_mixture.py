"""The prior of Blundell et al. (2015), which UCB uses."""

import math
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Normal, constraints

__all__ = ["ScaleMixture"]


class ScaleMixture(dist.TorchDistribution):
    """pi N(loc, wide^2) + (1 - pi) N(loc, narrow^2), independently for each coordinate of `loc`."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real

    def __init__(self, loc: Tensor, pi: float, wide: float, narrow: float) -> None:
        self.loc, self.pi, self.wide, self.narrow = loc, pi, wide, narrow
        super().__init__(loc.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "ScaleMixture":
        return ScaleMixture(self.loc.expand(*batch_shape), self.pi, self.wide, self.narrow)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = torch.randn((*sample_shape, *self.batch_shape)).to(self.loc)
        return self.loc + noise * torch.where(torch.rand_like(noise) < self.pi, self.wide, self.narrow)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_density((value - self.loc).square())

    def divergence_bound(self, q: Normal) -> Tensor:
        """-log sum_b pi_b exp(-KL(q || p_b)) for each coordinate: the variational bound at its optimum."""
        return _Bound.apply(q.loc - self.loc, q.variance, self)

    def _log_density(self, squares: Tensor) -> Tensor:
        wide, narrow = (
            squares * (-0.5 / scale**2) + math.log(weight / scale / math.sqrt(2 * math.pi))
            for weight, scale in ((self.pi, self.wide), (1 - self.pi, self.narrow))
        )
        # Far from 0 the narrow part underflows, and exp is slow there. It is negligible long before.
        return wide + (narrow - wide).clamp(min=-30).exp().log1p()


class _Bound(torch.autograd.Function):
    """Its gradient is that of a KL to one Gaussian, whose precision the two parts share by their responsibility."""

    @staticmethod
    def forward(ctx: Any, offset: Tensor, variance: Tensor, prior: ScaleMixture) -> Tensor:
        squares = torch.addcmul(variance, offset, offset)
        ctx.save_for_backward(offset, variance, squares)
        ctx.prior = prior
        return -prior._log_density(squares) - (variance.log() + math.log(2 * math.pi * math.e)) / 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (offset, variance, squares), prior = ctx.saved_tensors, ctx.prior
        gap, odds = prior.narrow**-2 - prior.wide**-2, (1 - prior.pi) * prior.wide / (prior.pi * prior.narrow)
        narrow = (squares * (-gap / 2)).add_(math.log(odds)).clamp_(min=-30).sigmoid_()
        pull = narrow.mul_(gap).add_(prior.wide**-2).mul_(grad)
        return offset * pull, torch.addcdiv(pull, grad, variance, value=-1).mul_(0.5), None
