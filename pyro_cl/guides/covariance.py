"""Gaussian families with correlations across all of a model's sites."""

from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

from ..settings import check_count
from .family import Block, JointFamily
from .mean_field import LEAST_SCALE

__all__ = ["FullCovariance", "LowRankCovariance"]

_MOST_COORDINATES = 10_000


@dataclass(frozen=True)
class FullCovariance(JointFamily):
    """q = N(mu, L L^T), for up to 10,000 latent numbers."""

    def build(self, block: Block) -> nn.Module:
        if block.loc.numel() > _MOST_COORDINATES:
            raise ValueError(
                f"FullCovariance takes at most {_MOST_COORDINATES:,} latent numbers, and the model has "
                f"{block.loc.numel():,}. Use LowRankCovariance or, for a network, Kronecker."
            )
        if isinstance(block.previous, MultivariateNormal):
            return _Dense(block.loc.flatten(), block.previous.scale_tril)
        return _Dense(block.loc.flatten(), block.scale.flatten().diag())


@dataclass(frozen=True)
class LowRankCovariance(JointFamily):
    """q = N(mu, diag(sigma^2) + F F^T), where F has `rank` columns."""

    rank: int = 4

    def __post_init__(self) -> None:
        check_count("rank", self.rank)

    def build(self, block: Block) -> nn.Module:
        return _LowRank(block.loc.flatten(), block.scale.flatten(), self.rank)


class _Dense(nn.Module):
    """L = diag(sigma) (I + a strictly lower matrix), so that a step means the same at any scale."""

    def __init__(self, loc: Tensor, root: Tensor) -> None:
        super().__init__()
        self.loc = nn.Parameter(loc.clone())
        self.log_scale = nn.Parameter(root.diagonal().log())
        self.lower = nn.Parameter((root / root.diagonal()[:, None]).tril(-1))

    def forward(self) -> dist.MultivariateNormal:
        scale = self.log_scale.exp() + LEAST_SCALE
        root = scale[:, None] * self.lower.tril(-1) + scale.diag()
        return dist.MultivariateNormal(self.loc, scale_tril=root, validate_args=False)


class _LowRank(nn.Module):
    def __init__(self, loc: Tensor, scale: Tensor, rank: int) -> None:
        super().__init__()
        self.loc = nn.Parameter(loc.clone())
        self.log_scale = nn.Parameter(scale.log())
        # F is in units of sigma. It starts off 0, where its gradient vanishes.
        self.factor = nn.Parameter(0.1 * torch.randn(len(loc), rank).to(loc) / rank**0.5)

    def forward(self) -> dist.LowRankMultivariateNormal:
        scale = self.log_scale.exp() + LEAST_SCALE
        factor = scale[:, None] * self.factor
        return dist.LowRankMultivariateNormal(self.loc, factor, scale.square(), validate_args=False)
