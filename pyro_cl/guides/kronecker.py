"""A Gaussian family that keeps the correlations within each layer."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..distributions.kronecker import KroneckerNormal
from ..distributions.precision import Precision, rotate, unrotate
from ..effects.site import Site, by_layer
from ..settings import check_count
from .family import Block, Family
from .mean_field import LEAST_SCALE, MeanField
from .scales import LogScale

__all__ = ["Kronecker", "Rotated"]


@dataclass(frozen=True)
class Kronecker(Family):
    """Mean-field in the eigenbasis of each layer's input and output-gradient moments over all tasks so far.

    It covers the linear and convolutional layers of a `BayesianNet`. Other sites get `MeanField`.
    After a task, `guide.consolidate(x, y)` moves the basis and sets the variances. `Learner` calls it.

    Args:
        widest: a side of a layer that is longer than this stays diagonal.
    """

    widest: int = 2048

    def __post_init__(self) -> None:
        check_count("widest", self.widest)

    def partition(self, sites: Sequence[Site]) -> list[tuple[Site, ...]]:
        return by_layer(sites)

    def build(self, block: Block) -> nn.Module:
        if block.sites[0].layer is None or len(block.sites[0].shape) < 2:
            return MeanField().build(block)
        return Rotated(block.matrix(block.loc), block.matrix(block.scale), len(block.sites) == 2, self.widest)


class Rotated(nn.Module):
    """The mean and scale of one layer, in its current basis."""

    def __init__(self, loc: Tensor, scale: Tensor, bias: bool, widest: int) -> None:
        super().__init__()
        self.loc, self.scale = nn.Parameter(loc.clone()), LogScale(scale)
        self.bias, self.widest = bias, widest
        self.basis: dict[str, Any] = dict.fromkeys(["rows", "columns", "row_moment", "column_moment"])

    def forward(self) -> KroneckerNormal:
        scale = self.scale() + LEAST_SCALE
        return KroneckerNormal(self.loc, scale, self.basis["rows"], self.basis["columns"], self.bias)

    def precision(self, names: tuple[str, ...]) -> Precision:
        return Precision(names, self().rotated.precision.detach(), **self.basis)

    def set_precision(self, precision: Precision, steps: int = 0) -> None:
        if any(self.basis[side] is not getattr(precision, side) for side in ("rows", "columns")):
            mean = unrotate(self.loc.detach(), self.basis["rows"], self.basis["columns"])
            self.loc.detach().copy_(rotate(mean, precision.rows, precision.columns))
        self.basis = {name: getattr(precision, name) for name in self.basis}
        self.scale.log_scale.detach().copy_(-precision.values.log() / 2)

    def get_extra_state(self) -> dict[str, Any]:
        return dict(self.basis)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.basis = dict(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rotated":
        # A basis is never changed in place. Sharing it lets the KL see that a guide is in its prior's basis.
        memo |= {id(tensor): tensor for tensor in self.basis.values() if tensor is not None}
        copied = memo[id(self)] = object.__new__(Rotated)
        copied.__setstate__(copy.deepcopy(vars(self), memo))
        return copied
