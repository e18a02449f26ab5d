"""A diagonal Gaussian, and the two operations on it that fill a training step, with their gradients by hand."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence
from torch.distributions.utils import lazy_property

__all__ = ["DiagonalNormal", "blended", "diagonal_kl", "weighted_sum"]


class DiagonalNormal(dist.Normal):
    """A Normal that is given its scale or its variance, and works out the rest once, when asked."""

    def __init__(self, loc: Tensor, scale: Tensor | None = None, variance: Tensor | None = None) -> None:
        self.loc = loc
        setattr(self, *(("scale", scale) if variance is None else ("variance", variance)))
        Distribution.__init__(self, loc.shape, validate_args=False)

    @lazy_property
    def scale(self) -> Tensor:
        return self.variance.sqrt()

    @lazy_property
    def variance(self) -> Tensor:
        return self.scale * self.scale

    @lazy_property
    def precision(self) -> Tensor:
        return self.variance.reciprocal()

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> dist.Normal:
        if tuple(batch_shape) == self.batch_shape:
            return self
        return dist.Normal(self.loc, self.scale, validate_args=False).expand(batch_shape)


def diagonal_kl(q: Normal, p: Normal, kept: int = 0) -> Tensor:
    """KL(q || p), summed over all but the first `kept` dimensions of `q`."""
    precision = p.precision if isinstance(p, DiagonalNormal) else p.variance.reciprocal()
    if p.loc.requires_grad or precision.requires_grad:
        return kl_divergence(q, p).reshape(*q.batch_shape[:kept], -1).sum(-1)
    return _DiagonalKL.apply(q.loc, q.variance, p.loc, precision, kept)


class _DiagonalKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loc: Tensor, variance: Tensor, prior_loc: Tensor, precision: Tensor, kept: int) -> Tensor:
        offset, ratio = loc - prior_loc, variance * precision
        pull = offset * precision
        # (ratio - 1) - log(ratio), element by element, cannot cancel to below 0 near q = p.
        twice = torch.addcmul((ratio - 1).sub_(ratio.log_()), offset, pull)
        ctx.save_for_backward(pull if kept else offset, variance, precision)
        return (twice if kept == loc.dim() else twice.flatten(kept).sum(-1)).mul_(0.5)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        offset_or_pull, variance, precision = ctx.saved_tensors
        factor = grad.view(grad.shape + (1,) * (variance.dim() - grad.dim()))
        # Without a gate, the precision times `grad` is the same in every step, and a replay works it out once.
        by_loc, half = offset_or_pull * (factor if grad.dim() else precision * factor), factor / 2
        by_variance = torch.addcdiv(precision * half, half, variance, value=-1) if ctx.needs_input_grad[1] else None
        return by_loc, by_variance, None, None, None


def blended(gate: Tensor, stacked: Normal) -> DiagonalNormal:
    """N(sum_k gate_k mu_k, sum_k gate_k^2 sigma_k^2), for a gate of the stacked components' own shape."""
    loc, variance = _Blended.apply(gate, stacked.loc, stacked.variance)
    return DiagonalNormal(loc, variance=variance)


class _Blended(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, locs: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
        weighted = gate * variances
        ctx.save_for_backward(gate, locs, weighted)
        loc, variance = gate[0] * locs[0], gate[0] * weighted[0]
        for k in range(1, len(gate)):
            loc.addcmul_(gate[k], locs[k])
            variance.addcmul_(gate[k], weighted[k])
        return loc, variance

    @staticmethod
    def backward(ctx: Any, by_loc: Tensor, by_variance: Tensor) -> tuple[Tensor | None, ...]:
        gate, locs, weighted = ctx.saved_tensors
        by_gate = (locs * by_loc).addcmul_(weighted, by_variance, value=2)
        return by_gate, gate * by_loc, (gate * by_variance).mul_(gate) if ctx.needs_input_grad[2] else None


def weighted_sum(weights: Tensor, stacked: Tensor) -> Tensor:
    """sum_k weights[k] stacked[k]"""
    return _WeightedSum.apply(weights, stacked)


class _WeightedSum(torch.autograd.Function):
    """Autograd would take the outer product in the gradient as a matrix product, at ten times the cost."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, stacked: Tensor) -> Tensor:
        ctx.save_for_backward(weights, stacked)
        return (weights @ stacked.reshape(len(weights), -1)).view(stacked.shape[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, stacked = ctx.saved_tensors
        by_stacked = weights.view(-1, *[1] * grad.dim()) * grad if ctx.needs_input_grad[1] else None
        return stacked.reshape(len(weights), -1) @ grad.flatten(), by_stacked
