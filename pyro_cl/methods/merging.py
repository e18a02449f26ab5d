"""Merging Gaussians over weights into one (Lee et al. 2017). The weights `alphas` add up to 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..distributions.precision import Precision

__all__ = ["merged_mean", "merged_mode", "merged_variance", "summed_precision"]

_ITERATIONS, _TOLERANCE = 50, 1e-6


def merged_mean(alphas: Sequence[float], means: Sequence[Tensor]) -> Tensor:
    """sum_k alpha_k mu_k. Summed as offsets, so that a weight on which all agree stays exactly as it is."""
    return means[0] + sum(alpha * (mean - means[0]) for alpha, mean in zip(alphas, means, strict=True))


def merged_variance(alphas: Sequence[float], means: Sequence[Tensor], variances: Sequence[Tensor]) -> Tensor:
    """sum_k alpha_k (Sigma_k + (mu_k - mu)^2): the mixture's own variance."""
    mean = merged_mean(alphas, means)
    return torch.stack([a * (v + (m - mean).square()) for a, m, v in zip(alphas, means, variances, strict=True)]).sum(0)


def summed_precision(alphas: Sequence[float], precisions: Sequence[Precision]) -> Precision:
    """sum_k alpha_k P_k: exact if they are diagonal, and otherwise projected into the basis of all their moments."""
    moments = [
        sum(a * moment for a, p in zip(alphas, precisions, strict=True) if (moment := getattr(p, side)) is not None)
        for side in ("row_moment", "column_moment")
    ]
    zero = Precision(precisions[0].names, torch.zeros_like(precisions[0].values))
    basis = zero.rebased(*(moment if isinstance(moment, Tensor) else None for moment in moments))
    parts = [alpha * p.in_basis(basis.rows, basis.columns) for alpha, p in zip(alphas, precisions, strict=True)]
    return basis.with_values(torch.stack(parts).sum(0))


def merged_mode(alphas: Sequence[float], means: Sequence[Tensor], precisions: Sequence[Precision]) -> Tensor:
    """(sum_k alpha_k P_k)^-1 sum_k alpha_k P_k mu_k, by conjugate gradients. Diagonal precisions take one step."""

    def times(offsets: Sequence[Tensor]) -> Tensor:
        return torch.stack([a * p.times(x) for a, p, x in zip(alphas, precisions, offsets, strict=True)]).sum(0)

    nearly, mode = summed_precision(alphas, precisions), merged_mean(alphas, means)
    residual = times([mean - mode for mean in means])
    direction = nearly.solve(residual)
    if nearly.rows is nearly.columns is None:
        return mode + direction
    size = first = (residual * direction).sum()
    for _ in range(_ITERATIONS):
        if size <= _TOLERANCE * first:
            break
        pushed = times([direction] * len(alphas))
        step = size / (direction * pushed).sum()
        mode, residual = mode + step * direction, residual - step * pushed
        preconditioned = nearly.solve(residual)
        size, last = (residual * preconditioned).sum(), size
        direction = preconditioned + size / last * direction
    return mode
