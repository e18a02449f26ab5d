"""Independent Student-t marginals. Two of them have no closed-form KL, so from the second task on it is sampled."""

from dataclasses import dataclass

import pyro.distributions as dist
from torch import nn

import pyro_cl as cl


@dataclass(frozen=True)
class StudentT(cl.Family):
    df: float = 5.0

    def build(self, block: cl.Block) -> nn.Module:
        return StudentTModule(block, self.df)


class StudentTModule(nn.Module):
    def __init__(self, block: cl.Block, df: float) -> None:
        super().__init__()
        self.df = df
        self.loc, self.log_scale = nn.Parameter(block.loc.clone()), nn.Parameter(block.scale.log())

    def forward(self) -> dist.StudentT:
        return dist.StudentT(self.df, self.loc, self.log_scale.exp())
