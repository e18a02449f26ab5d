"""One standard deviation for each row of a weight. Use it as `cl.MeanField(RowScale())`, or in a `cl.Mixture`."""

from dataclasses import dataclass

from torch import Tensor, nn

import pyro_cl as cl


@dataclass(frozen=True)
class RowScale(cl.Scale):
    def build(self, initial: Tensor) -> nn.Module:
        return RowScaleModule(initial) if initial.dim() > 1 else cl.FullScale().build(initial)


class RowScaleModule(nn.Module):
    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self.shape = initial.shape
        self.log_scale = nn.Parameter(initial.log().mean(tuple(range(1, initial.dim())), keepdim=True))

    def forward(self) -> Tensor:
        return self.log_scale.exp().expand(self.shape)
