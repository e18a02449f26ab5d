"""A diagonal Gaussian and the sums over it that a training step spends its time on, with gradients by hand."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence
from torch.distributions.utils import lazy_property

__all__ = ["DiagonalNormal", "blend", "summed_kl"]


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


def summed_kl(q: Normal, p: Normal) -> Tensor:
    """KL(q || p), summed."""
    if p.loc.requires_grad or p.scale.requires_grad:
        return kl_divergence(q, p).sum()
    precision = p.precision if isinstance(p, DiagonalNormal) else p.variance.reciprocal()
    return _SummedKL.apply(q.loc, q.variance, p.loc, precision)


class _SummedKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loc: Tensor, variance: Tensor, prior_loc: Tensor, precision: Tensor) -> Tensor:
        offset = loc - prior_loc
        pull, ratio = offset * precision, variance * precision
        ctx.save_for_backward(pull, ratio, variance)
        # (ratio - 1) - log(ratio), element by element, cannot cancel to below 0 near q = p.
        excess = ratio - 1
        return excess.sub_(ratio.log()).addcmul_(offset, pull).sum() / 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pull, ratio, variance = ctx.saved_tensors
        by_variance = (ratio - 1).div_(variance).mul_(grad / 2) if ctx.needs_input_grad[1] else None
        return pull * grad, by_variance, None, None


def blend(weights: Tensor, values: Sequence[Tensor]) -> Tensor:
    """sum_k weights[k] values[k], for one weight each."""
    return _Blend.apply(weights, *values)


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, *values: Tensor) -> Tensor:
        ctx.save_for_backward(weights, *values)
        total = values[0] * weights[0]
        for k in range(1, len(values)):
            total.addcmul_(values[k], weights[k])
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, *values = ctx.saved_tensors
        flat, needed = grad.flatten(), ctx.needs_input_grad
        by_weight = torch.stack([flat.dot(value.flatten()) for value in values]) if needed[0] else None
        return by_weight, *(grad * weights[k] if needed[k + 1] else None for k in range(len(values)))
