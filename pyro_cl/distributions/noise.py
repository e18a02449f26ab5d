"""Noise for training, where torch's generator would take a quarter of a step on a CPU.

A large draw is made of random rows of a fixed table. Each column holds 4,096 evenly spaced quantiles in an order
of its own, so every number has the right distribution out to 1 in 8,000, and torch's seed still decides the draw.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import special
from torch import Tensor

__all__ = ["gumbel_noise", "normal_noise"]

_ROWS, _COLUMNS, _LEAST_DRAW = 4096, 256, 2048


def normal_noise(shape: Sequence[int], like: Tensor) -> Tensor:
    if _is_tabled(shape, like):
        return _rows(_table("normal", like.dtype), shape)
    return torch.randn(shape, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device).to(like.dtype)


def gumbel_noise(like: Tensor) -> Tensor:
    if _is_tabled(like.shape, like):
        return _rows(_table("gumbel", like.dtype), like.shape)
    return torch.rand_like(like).clamp_(1e-10, 1 - 2**-24).log_().neg_().log_().neg_()


def _is_tabled(shape: Sequence[int], like: Tensor) -> bool:
    return like.is_cpu and math.prod(shape) >= _LEAST_DRAW


def _rows(table: Tensor, shape: Sequence[int]) -> Tensor:
    size = math.prod(shape)
    # Under `vmap`, this copies whole rows where `index_select` would gather single numbers.
    return torch.embedding(table, torch.randint(_ROWS, (-(-size // _COLUMNS),))).view(-1)[:size].view(shape)


@functools.cache
def _table(kind: str, dtype: torch.dtype) -> Tensor:
    levels = (np.arange(_ROWS) + 0.5) / _ROWS
    quantiles = special.ndtri(levels) if kind == "normal" else -np.log(-np.log(levels))
    columns = np.random.default_rng(0).permuted(np.tile(quantiles, (_COLUMNS, 1)), axis=1)
    with torch.inference_mode(False):
        return torch.from_numpy(columns.T.copy()).to(dtype)
