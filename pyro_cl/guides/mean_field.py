"""The diagonal Gaussian family."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..distributions.diagonal import DiagonalNormal
from ..distributions.precision import Precision, as_matrix
from .family import Block, Family
from .scales import FullScale, LogScale, Scale

__all__ = ["LEAST_SCALE", "Diagonal", "MeanField", "diagonal_of"]

LEAST_SCALE = 1e-9
"""A floor under every standard deviation, so that its square is never 0 in float32."""


def diagonal_of(modules: Sequence[Any]) -> DiagonalNormal:
    """The distribution of one `Diagonal`, or those of several stacked."""
    stack: Any = torch.stack if len(modules) > 1 else operator.itemgetter(0)
    if isinstance(modules[0].scale, LogScale):
        variance = _Variances.apply(*(module.scale.log_scale for module in modules))
    else:
        variance = stack([module.scale() for module in modules]).square() + LEAST_SCALE**2
    return DiagonalNormal(stack([module.loc for module in modules]), variance=variance)


class _Variances(torch.autograd.Function):
    """exp(2 log_scale) with its floor, stacked if there are several, in half the passes that autograd would make."""

    @staticmethod
    def forward(ctx: Any, *log_scales: Tensor) -> Tensor:
        ctx.count = len(log_scales)
        scales = torch.stack(log_scales).exp_() if ctx.count > 1 else log_scales[0].exp()
        variances = torch.addcmul(scales.new_full((), LEAST_SCALE**2), scales, scales)
        ctx.save_for_backward(variances)
        return variances

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        by_log_scale = torch.addcmul(grad.new_zeros(()), grad, ctx.saved_tensors[0], value=2)
        return by_log_scale.unbind() if ctx.count > 1 else (by_log_scale,)


@dataclass(frozen=True)
class MeanField(Family):
    """q = N(mu, diag(sigma^2)), with `scale` giving sigma."""

    scale: Scale = field(default_factory=FullScale)

    def __post_init__(self) -> None:
        if not isinstance(self.scale, Scale):
            raise ValueError(f"scale must be a Scale such as cl.FullScale(), not {self.scale!r}.")

    def build(self, block: Block) -> nn.Module:
        return Diagonal(block.loc, self.scale.build(block.scale))


class Diagonal(nn.Module):
    def __init__(self, loc: Tensor, scale: nn.Module) -> None:
        super().__init__()
        self.loc, self.scale = nn.Parameter(loc.clone()), scale

    def forward(self) -> DiagonalNormal:
        return diagonal_of([self])

    def precision(self, names: tuple[str, ...]) -> Precision:
        return Precision(names, as_matrix([self().precision.detach()]))

    def set_precision(self, precision: Precision, steps: int = 200) -> None:
        """A scale that is not free for each weight gets as near as `steps` steps of a least-squares fit take it."""
        target = -precision.values.log().view_as(self.loc) / 2
        if isinstance(self.scale, LogScale):
            self.scale.log_scale.detach().copy_(target)
            return
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in self.scale.named_parameters()}
        # The long steps of a quasi-Newton fit would switch a neural scale's few units off for good.
        optimizer = torch.optim.Adam(leaves.values(), lr=0.02)
        with torch.enable_grad():
            for _ in range(steps):
                optimizer.zero_grad()
                fitted = torch.func.functional_call(self.scale, leaves, ()) + LEAST_SCALE
                (fitted.log() - target).square().mean().backward()
                optimizer.step()
