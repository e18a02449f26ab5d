"""Local reparameterisation (Kingma et al. 2015): draw a layer's output in place of its weights.

A linear or convolutional layer that is the first to touch a weight draws its output from the weight's
moments. Any other use draws the weight itself.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from ..distributions.joint import Factor
from ..distributions.kronecker import KroneckerNormal
from ..distributions.noise import normal_noise
from .products import product, product_dtype
from .stand_in import Layer, Owner, ReusedWeight, StandIn, plain

__all__ = ["can_defer", "defer"]

_LEAST_VARIANCE = 1e-20  # The square root has no gradient at 0, which an all-zero input gives.
_MOST_LOCAL_PIXELS = 1_000_000
_HALVED = WeakTensorKeyDictionary()


def can_defer(factor: Factor) -> bool:
    is_diagonal = isinstance(factor.distribution, Normal) and len(factor.shapes) == 1
    return is_diagonal or isinstance(factor.distribution, KroneckerNormal)


def defer(factors: Iterable[Factor], training: bool) -> dict[str, Tensor]:
    """Stand-ins for one particle's draw of `factors`."""
    run = _Run(training)
    draws = [(_KroneckerDraw if isinstance(f.distribution, KroneckerNormal) else _Draw)(f, run) for f in factors]
    return {name: draw.stand_in(name) for draw in draws for name in draw.factor.shapes}


@dataclass
class _Run:
    training: bool
    has_drawn: bool = False


class _Draw(Owner):
    def __init__(self, factor: Factor, run: _Run) -> None:
        self.factor, self.run = factor, run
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

    def layer(self, func: Layer, x: Tensor, weight: StandIn, bias: Any, *options: Any) -> Tensor:
        is_local = self.is_untouched and self._suits(func, x, self.factor.shapes[weight.site])
        self.run.has_drawn = True
        if is_local and (output := self.local(func, x, bias, *options)) is not None:
            self.spent = True
            return output
        return product(func, x, plain(weight), plain(bias), *options)

    def _suits(self, func: Layer, x: Tensor, shape: torch.Size) -> bool:
        # The steps of a sequence must see one draw, as must the pixels of an image. Training a convolution
        # gives that up for far less noise in its gradient, unless that would double a step's cost.
        if func is not functional.linear:
            return self.run.training and x.numel() // shape[1] * shape[0] <= _MOST_LOCAL_PIXELS
        # In a prediction, the first layer's moments serve every draw. After it, many rows can share their weights.
        return x.dim() == 2 and (self.run.training or not self.run.has_drawn or len(x) < 2 * min(shape))

    def local(self, func: Layer, x: Tensor, bias: Any, *options: Any) -> Tensor | None:
        """A draw of the layer's output."""
        owner = getattr(bias, "owner", None)
        if type(owner) is _Draw and owner.is_untouched:
            owner.spent = True
            bias, bias_variance = owner.q.mean, owner.q.variance
        else:
            bias, bias_variance = plain(bias), self.q.loc.new_full(self.q.loc.shape[:1], _LEAST_VARIANCE)
        inputs = x.to(product_dtype(x, self.q.mean))
        mean = product(func, inputs, self.cast(self.q.mean, inputs), bias, *options)
        variance = product(func, inputs.square(), self.cast(self.q.variance, inputs), bias_variance, *options)
        return self.output(mean, variance).to(x.dtype)

    def cast(self, moment: Tensor, like: Tensor) -> Tensor:
        return moment.to(like.dtype) if self.run.training else _cast(moment, like.dtype)

    def output(self, mean: Tensor, variance: Tensor) -> Tensor:
        # A prediction is about each row alone, so the rows can share noise. Gradients gain from their own.
        return _perturb(mean, variance.sqrt(), mean.shape if self.run.training else mean.shape[1:])


class _KroneckerDraw(_Draw):
    """The same in the rotated basis, where the weights are independent."""

    def draw(self) -> Tensor:
        rotated = self.q.rotated
        return self.q.from_basis(_perturb(rotated.loc, rotated.scale, rotated.loc.shape))

    def local(self, func: Layer, x: Tensor, bias: Any, *options: Any) -> Tensor | None:
        q = self.q
        # Rotating every patch of an image costs far more than drawing a kernel.
        if func is not functional.linear or (getattr(bias, "owner", None) is self) != q.bias:
            return None
        dtype = product_dtype(x, q.rotated.mean)
        inputs = functional.pad(x.to(dtype), (0, 1), value=1.0) if q.bias else x.to(dtype)
        inputs = inputs if q.columns is None else inputs @ _cast(q.columns, dtype)
        variance = inputs.square() @ self.cast(q.rotated.variance, inputs).T + _LEAST_VARIANCE
        output = self.output(inputs @ self.cast(q.rotated.mean, inputs).T, variance)
        output = (output if q.rows is None else output @ _cast(q.rows, dtype).T).to(x.dtype)
        return output if q.bias or bias is None else output + plain(bias)


def _perturb(mean: Tensor, scale: Tensor, shape: torch.Size) -> Tensor:
    return torch.addcmul(mean, scale, normal_noise(shape, mean))


def _cast(fixed: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor that never changes, such as a basis, in half precision if asked. The copy lives as long as it does."""
    if fixed.dtype != dtype and fixed not in _HALVED:
        _HALVED[fixed] = fixed.to(dtype)
    return fixed if fixed.dtype == dtype else _HALVED[fixed]
