"""Local reparameterisation (Kingma et al. 2015): draw a layer's output in place of its weights.

A linear or convolutional layer that is the first to touch a weight draws its output from the weight's
moments. Any other use draws the weight itself.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal
from torch.nn import functional

from ..distributions.joint import Factor
from ..distributions.kronecker import KroneckerNormal
from ..distributions.noise import normal_noise
from .half_precision import product_dtype
from .stand_in import Layer, Owner, ReusedWeight, StandIn, plain

__all__ = ["can_defer", "defer"]

_LEAST_VARIANCE = 1e-20  # The square root has no gradient at 0, which an all-zero input gives.


def can_defer(factor: Factor) -> bool:
    is_diagonal = isinstance(factor.distribution, Normal) and len(factor.shapes) == 1
    return is_diagonal or isinstance(factor.distribution, KroneckerNormal)


def defer(factor: Factor, training: bool) -> dict[str, Tensor]:
    """Stand-ins for one particle's draw of `factor`."""
    draw = (_KroneckerDraw if isinstance(factor.distribution, KroneckerNormal) else _Draw)(factor, training)
    return {name: draw.stand_in(name) for name in factor.shapes}


class _Draw(Owner):
    def __init__(self, factor: Factor, training: bool) -> None:
        self.factor, self.training = factor, training
        self.q: Any = factor.distribution
        self.values: dict[str, Tensor] | None = None
        self.spent = False

    @property
    def is_untouched(self) -> bool:
        return self.values is None and not self.spent

    def value(self, name: str) -> Tensor:
        if self.spent:
            raise ReusedWeight(*self.factor.shapes)
        if self.values is None:
            self.values = self.factor.split(self.draw())
        return self.values[name]

    def draw(self) -> Tensor:
        return _perturb(self.q.loc, self.q.scale, self.q.loc.shape)

    def layer(self, func: Layer, x: Tensor, weight: StandIn, bias: Any, *options: Any) -> Tensor | None:
        # The steps of a sequence must see one draw, as must the pixels of an image. Training a convolution
        # gives that up for far less noise in its gradient; a prediction does not.
        if not (self.is_untouched and (x.dim() == 2 if func is functional.linear else self.training)):
            return None
        owner = getattr(bias, "owner", None)
        if type(owner) is _Draw and owner.is_untouched:
            owner.spent = True
            bias, bias_variance = owner.q.mean, owner.q.variance
        else:
            bias, bias_variance = plain(bias), self.q.loc.new_full(self.q.loc.shape[:1], _LEAST_VARIANCE)
        self.spent = True
        dtype = product_dtype(len(x), self.q.mean) if func is functional.linear else x.dtype
        inputs, bias = x.to(dtype), bias if bias is None else bias.to(dtype)
        mean = func(inputs, self.q.mean.to(dtype), bias, *options)
        variance = func(inputs * inputs, self.q.variance.to(dtype), bias_variance.to(dtype), *options)
        return self.output(mean, variance).to(x.dtype)

    def output(self, mean: Tensor, variance: Tensor) -> Tensor:
        # A prediction is about each row alone, so the rows can share noise. Gradients gain from their own.
        return _perturb(mean, variance.sqrt(), mean.shape if self.training else mean.shape[1:])


class _KroneckerDraw(_Draw):
    """The same in the rotated basis, where the weights are independent."""

    def draw(self) -> Tensor:
        rotated = self.q.rotated
        return self.q.from_basis(_perturb(rotated.loc, rotated.scale, rotated.loc.shape))

    def layer(self, func: Layer, x: Tensor, weight: StandIn, bias: Any, *options: Any) -> Tensor | None:
        q, has_own_bias = self.q, getattr(bias, "owner", None) is self
        # Rotating every patch of an image costs far more than drawing a kernel.
        if not (self.is_untouched and func is functional.linear and x.dim() == 2 and has_own_bias == q.bias):
            return None
        self.spent = True
        dtype = product_dtype(len(x), q.rotated.mean)
        inputs = functional.pad(x.to(dtype), (0, 1), value=1.0) if q.bias else x.to(dtype)
        inputs = inputs if q.columns is None else inputs @ _cast(q.columns, dtype)
        variance = (inputs * inputs) @ q.rotated.variance.to(dtype).T + _LEAST_VARIANCE
        output = self.output(inputs @ q.rotated.mean.to(dtype).T, variance)
        output = (output if q.rows is None else output @ _cast(q.rows, dtype).T).to(x.dtype)
        return output if q.bias or bias is None else output + plain(bias)


def _perturb(mean: Tensor, scale: Tensor, shape: torch.Size) -> Tensor:
    return torch.addcmul(mean, scale, normal_noise(shape, mean))


@functools.lru_cache(maxsize=32)
def _cast(basis: Tensor, dtype: torch.dtype) -> Tensor:
    return basis.to(dtype)
