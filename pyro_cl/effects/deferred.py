"""Local reparameterisation (Kingma et al. 2015): draw a layer's output instead of its weights.

The network gets a `Deferred` tensor in place of each weight. A linear or convolutional layer that is the
first to touch it draws its output from the weight's moments. Any other use draws the weight itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal
from torch.nn import functional

from ..distributions.joint import Factor

__all__ = ["CONVOLUTIONS", "Deferred", "ReusedWeight", "can_defer", "defer", "replace_tensors"]

CONVOLUTIONS = functional.conv1d, functional.conv2d, functional.conv3d
_LEAST_VARIANCE = 1e-20  # The square root has no gradient at 0, which an all-zero input gives.


class ReusedWeight(Exception):
    """A weight was used again after its layer's output had been drawn, so the two uses cannot agree."""


class _Draw:
    """One particle's draw of a factor, not yet made."""

    def __init__(self, factor: Factor, training: bool) -> None:
        self.factor, self.training = factor, training
        self.values: dict[str, Tensor] | None = None
        self.spent = False

    @property
    def is_untouched(self) -> bool:
        return self.values is None and not self.spent

    def value(self, name: str) -> Tensor:
        if self.spent:
            raise ReusedWeight(*self.factor.shapes)
        if self.values is None:
            q: Any = self.factor.distribution
            self.values = self.factor.split(torch.addcmul(q.loc, q.scale, self.noise(q.loc.shape, q.loc)))
        return self.values[name]

    @staticmethod
    def noise(shape: torch.Size, like: Tensor) -> Tensor:
        return torch.randn(shape, dtype=like.dtype, device=like.device)

    def output_noise(self, like: Tensor) -> Tensor:
        # A prediction is about each row alone, so the rows can share noise. Gradients gain from their own.
        return self.noise(like.shape if self.training else like.shape[1:], like)


class Deferred(Tensor):
    """Stands in for a weight. It is empty, so code that gets round `__torch_function__` fails loudly."""

    draw: _Draw
    site: str

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and _is_local(func, args):
            return _draw_output(func, *args)
        args, kwargs = replace_tensors((args, kwargs or {}), cls, lambda weight: weight.draw.value(weight.site))
        return func(*args, **kwargs)


def can_defer(factor: Factor) -> bool:
    return isinstance(factor.distribution, Normal) and len(factor.shapes) == 1


def defer(factor: Factor, training: bool) -> dict[str, Tensor]:
    draw, weights = _Draw(factor, training), {}
    for name in factor.shapes:
        weight = weights[name] = Deferred()
        weight.draw, weight.site = draw, name
    return dict(weights)


def replace_tensors(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`value` with each instance of `kind` in its lists, tuples and dictionaries replaced."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(replace_tensors(item, kind, replace) for item in value)
    if type(value) is dict:
        return {key: replace_tensors(item, kind, replace) for key, item in value.items()}
    return value


def _is_local(func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    if len(args) < 3 or not isinstance(args[1], Deferred) or isinstance(args[0], Deferred):
        return False
    draw = args[1].draw
    # The steps of a sequence must see one draw, as must the pixels of an image. Training a convolution
    # gives that up for far less noise in its gradient; a prediction does not.
    fits = args[0].dim() == 2 if func is functional.linear else func in CONVOLUTIONS and draw.training
    return fits and draw.is_untouched


def _draw_output(func: Callable[..., Tensor], x: Tensor, weight: Deferred, bias: Any, *options: Any) -> Tensor:
    bias_mean, bias_variance = bias, None
    if isinstance(bias, Deferred) and bias.draw.is_untouched:
        bias_mean, bias_variance = _spend(bias)
    mean, variance = _spend(weight)
    if bias_variance is None:
        bias_variance = variance.new_full(variance.shape[:1], _LEAST_VARIANCE)
    output = func(x, mean, bias_mean, *options)
    spread = func(x * x, variance, bias_variance, *options).sqrt()
    return torch.addcmul(output, spread, weight.draw.output_noise(output))


def _spend(weight: Deferred) -> tuple[Tensor, Tensor]:
    weight.draw.spent = True
    return weight.draw.factor.distribution.mean, weight.draw.factor.distribution.variance
