"""The noise that layers add to their outputs in training.

Drawing it anew for every particle would take a quarter of a step. So particle p gives row i of a batch the
noise of row p + i of one table. The particles of one row are still independent, as are the rows of one particle.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

__all__ = ["Layouts", "OutputNoise", "noise_tables", "standard_normal"]

Layouts = dict[str, tuple[torch.Size, torch.dtype, torch.device]]
"""The output of each layer when it last ran."""


def standard_normal(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32), device=device).to(dtype)


def noise_tables(layouts: Layouts, count: int) -> dict[str, Tensor]:
    """Each layer's noise for `count` particles, with one row to spare for a slightly larger batch."""
    return {
        name: standard_normal((shape[0] + count, *shape[1:]), dtype, device).unfold(0, shape[0] + 1, 1).movedim(-1, 1)
        for name, (shape, dtype, device) in layouts.items()
    }


class OutputNoise:
    """One particle's noise: from its part of the tables where that fits, and otherwise new."""

    def __init__(self, tables: Mapping[str, Tensor], layouts: Layouts) -> None:
        self.tables, self.layouts = tables, layouts

    def __call__(self, name: str, like: Tensor) -> Tensor:
        self.layouts[name] = like.shape, like.dtype, like.device
        table = self.tables.get(name)
        if table is None or len(table) < len(like) or (table.shape[1:], table.dtype) != (like.shape[1:], like.dtype):
            return standard_normal(like.shape, like.dtype, like.device)
        return table[: len(like)]
