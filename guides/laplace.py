"""Independent Laplace marginals. Try it with `pyro-cl run --guide guides/laplace.py:Laplace`."""

from dataclasses import dataclass

import pyro.distributions as dist
from torch import nn

import pyro_cl as cl


@dataclass(frozen=True)
class Laplace(cl.Family):
    def build(self, block: cl.Block) -> nn.Module:
        return LaplaceModule(block)


class LaplaceModule(nn.Module):
    def __init__(self, block: cl.Block) -> None:
        super().__init__()
        self.loc = nn.Parameter(block.loc.clone())
        self.log_scale = nn.Parameter((block.scale / 2**0.5).log())

    def forward(self) -> dist.Laplace:
        return dist.Laplace(self.loc, self.log_scale.exp())
