"""The diagonal Gaussian family."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..distributions.diagonal import DiagonalNormal
from ..distributions.precision import Precision, as_matrix
from .family import Block, Family
from .scales import FullScale, LogScale, Scale

__all__ = ["LEAST_SCALE", "Diagonal", "MeanField", "diagonal_of"]

LEAST_SCALE = 1e-9
"""A floor under every standard deviation, so that its square is never 0 in float32."""


def diagonal_of(modules: Sequence["Diagonal"]) -> DiagonalNormal:
    """The distribution of one module, or those of several stacked."""

    def gather(tensors: list[Tensor]) -> Tensor:
        return torch.stack(tensors) if len(modules) > 1 else tensors[0]

    if isinstance(modules[0].scale, LogScale):
        variance = (2 * gather([module.scale.log_scale for module in modules])).exp_()  # type: ignore[misc]
    else:
        variance = gather([module.scale() for module in modules]).square()
    return DiagonalNormal(gather([module.loc for module in modules]), variance=variance + LEAST_SCALE**2)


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

    def set_precision(self, precision: Precision) -> None:
        self.scale.get_parameter("log_scale").detach().copy_(-precision.values.log().view_as(self.loc) / 2)
