"""The modes of a mixture of diagonal Gaussians (Lee et al. 2017, appendix A)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["find_modes", "ridgeline"]

_STEPS, _MOST_STARTS, _MOST_NUMBERS = 2000, 400, 20_000_000


def ridgeline(locs: Any, scales: Any, alphas: Any) -> Tensor:
    """theta(alpha) = (sum_k alpha_k P_k)^-1 sum_k alpha_k P_k mu_k, which passes through every critical point.

    Args:
        locs, scales: the components' means and standard deviations, components first.
        alphas: `(..., K)` shares. For two components, the second one's share alone will do.

    >>> ridgeline([0.0, 3.0], [1.0, 1.0], [[1.0, 0.0], [0.5, 0.5]]).tolist()
    [0.0, 1.5]
    """
    locs, scales = _components(locs, scales)
    alphas = torch.as_tensor(alphas, dtype=locs.dtype, device=locs.device)
    if len(locs) == 2 and alphas.dim() < 2:
        alphas = torch.stack([1 - alphas, alphas], -1)
    if alphas.shape[-1:] != locs.shape[:1]:
        raise ValueError(f"alphas must have {len(locs)} shares in its last dimension, not shape {tuple(alphas.shape)}.")
    precisions = scales**-2
    return torch.tensordot(alphas, precisions * locs, 1) / torch.tensordot(alphas, precisions, 1)


def find_modes(locs: Any, scales: Any, weights: Any = None) -> tuple[Tensor, Tensor]:
    """The modes, highest first, and the shares alpha at which the ridgeline meets them.

    A point of the ridgeline is critical where alpha equals the components' responsibilities for it.
    That equation is iterated from many starts, and minima and saddles are left out.
    """
    locs, scales = _components(locs, scales)
    count, shape = len(locs), locs.shape[1:]
    locs, scales = locs.reshape(count, -1), scales.reshape(count, -1)
    weights = torch.ones(count) if weights is None else torch.as_tensor(weights)
    if weights.shape != (count,) or not (weights > 0).all():
        raise ValueError(f"weights must be {count} positive numbers.")

    def log_joint(points: Tensor) -> Tensor:
        squares = ((points[:, None] - locs) / scales).square().sum(-1)
        return weights.to(locs).log() - scales.log().sum(-1) - squares / 2

    starts = np.random.default_rng(0).dirichlet([0.3] * count, min(_MOST_STARTS, _MOST_NUMBERS // locs.numel()))
    alphas = torch.cat([torch.eye(count), torch.full((1, count), 1 / count), torch.as_tensor(starts)]).to(locs)
    for _ in range(_STEPS):
        alphas, before = log_joint(ridgeline(locs, scales, alphas)).softmax(-1), alphas
        if (alphas - before).abs().max() < 1e-12:
            break
    points = ridgeline(locs, scales, alphas)
    found: list[int] = []
    for i in log_joint(points).logsumexp(-1).argsort(descending=True).tolist():
        width = (alphas[i] @ scales**-2).rsqrt()
        is_new = all(((points[i] - points[j]) / width).norm() > 0.05 for j in found)
        if is_new and _is_maximum(points[i], alphas[i], locs, scales):
            found.append(i)
    return points[found].view(-1, *shape), alphas[found]


def _components(locs: Any, scales: Any) -> tuple[Tensor, Tensor]:
    locs, scales = (torch.as_tensor(values, dtype=torch.float64) for values in (locs, scales))
    if not locs.dim() or locs.shape != scales.shape or not (scales > 0).all():
        raise ValueError("locs and scales must have one shape, with the components first, and scales must be positive.")
    return locs, scales


def _is_maximum(point: Tensor, alphas: Tensor, locs: Tensor, scales: Tensor) -> bool:
    """The Hessian there is sum_k alpha_k (g_k g_k^T - P_k), and its sign follows from a K x K matrix."""
    pulls = alphas.sqrt()[:, None] * (locs - point) / scales**2 / (alphas @ scales**-2).sqrt()
    return bool(torch.linalg.eigvalsh(pulls @ pulls.T)[-1] <= 1 + 1e-4)
