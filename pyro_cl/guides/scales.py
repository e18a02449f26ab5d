"""Ways to parameterise the standard deviations of a diagonal Gaussian."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..settings import Settings, check_count

__all__ = ["FullScale", "LogScale", "LowRankScale", "NeuralScale", "Scale"]


class Scale(Settings):
    """A subclass is a frozen dataclass that defines `build`."""

    def build(self, initial: Tensor) -> nn.Module:
        """A module whose `forward()` returns a positive tensor that starts near `initial`."""
        raise NotImplementedError(f"{type(self).__name__} must define build(initial).")


@dataclass(frozen=True)
class FullScale(Scale):
    """A free standard deviation for each weight."""

    def build(self, initial: Tensor) -> nn.Module:
        return LogScale(initial)


@dataclass(frozen=True)
class _FactorisedScale(Scale):
    rank: int = 4

    def __post_init__(self) -> None:
        check_count("rank", self.rank)

    def build(self, initial: Tensor) -> nn.Module:
        if initial.dim() >= 2:
            module = self.factorise(initial)
            if sum(parameter.numel() for parameter in module.parameters()) < initial.numel():
                return module
        return LogScale(initial)

    def factorise(self, initial: Tensor) -> nn.Module:
        raise NotImplementedError


@dataclass(frozen=True)
class LowRankScale(_FactorisedScale):
    """sigma = U V^T with positive factors.

    A kernel is flattened to a matrix. Biases, and matrices that this would not shrink, keep a full scale.
    """

    def factorise(self, initial: Tensor) -> nn.Module:
        return _LowRank(initial, self.rank)


@dataclass(frozen=True)
class NeuralScale(_FactorisedScale):
    """log sigma_ij^2 = MLP(U_i, V_j), with layers of sizes (2 rank, rank, rank, 1) (Phan et al. 2022).

    A kernel is flattened to a matrix. Biases, and matrices that this would not shrink, keep a full scale.
    """

    def factorise(self, initial: Tensor) -> nn.Module:
        return _Neural(initial, self.rank)


class LogScale(nn.Module):
    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(initial.log().contiguous())

    def forward(self) -> Tensor:
        return self.log_scale.exp()


class _LowRank(nn.Module):
    def __init__(self, initial: Tensor, rank: int) -> None:
        super().__init__()
        self.shape = initial.shape
        logs = initial.log().flatten(1)
        offset = (logs.mean() + math.log(rank)) / 2
        # Equal columns would get equal gradients, and the rank would stay 1.
        self.log_rows, self.log_columns = (
            nn.Parameter(side[:, None] - offset + 0.1 * torch.randn(len(side), rank).to(side))
            for side in (logs.mean(1), logs.mean(0))
        )

    def forward(self) -> Tensor:
        return (self.log_rows.exp() @ self.log_columns.exp().T).view(self.shape)


class _Neural(nn.Module):
    def __init__(self, initial: Tensor, rank: int) -> None:
        super().__init__()
        self.shape = initial.shape
        self.rows, self.columns = (nn.Parameter(0.3 * torch.randn(n, rank)) for n in initial.flatten(1).shape)
        self.first, self.second, self.last = (nn.Linear(2 * rank, rank), nn.Linear(rank, rank), nn.Linear(rank, 1))
        with torch.no_grad():
            # With so few units, a negative bias can leave a whole layer dead from the start.
            self.first.bias.fill_(0.3)
            self.second.bias.fill_(0.3)
            self.to(initial)
            self.last.bias.add_(2 * (initial.log().mean() - self().log().mean()))

    def forward(self) -> Tensor:
        # The first layer is applied to U and V apart, so no tensor of all pairs of rows is ever built.
        from_rows, from_columns = self.first.weight.chunk(2, 1)
        rows = torch.addmm(self.first.bias[:, None], from_rows, self.rows.T)
        hidden = (rows[:, :, None] + (from_columns @ self.columns.T)[:, None]).flatten(1).relu()
        hidden = torch.addmm(self.second.bias[:, None], self.second.weight, hidden).relu()
        return torch.addmm(self.last.bias / 2, self.last.weight / 2, hidden).exp().view(self.shape)
