"""A model's arguments, taken as a table of rows."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .nested import instances_in, replace_instances

__all__ = ["Call", "count_rows", "rows_per_chunk", "select_rows"]

Call = tuple[tuple[Any, ...], Mapping[str, Any]]
"""A model's positional and keyword arguments."""


def count_rows(call: Call) -> int:
    """The length of the longest tensor, or 1 if there is none."""
    return max((len(tensor) for tensor in instances_in((call[0], dict(call[1])), Tensor) if tensor.dim()), default=1)


def select_rows(call: Call, rows: Tensor) -> Call:
    """`call` with each of its longest tensors cut down to `rows`."""
    size = count_rows(call)

    def cut(tensor: Tensor) -> Tensor:
        return tensor.index_select(0, rows.to(tensor.device)) if tensor.dim() and len(tensor) == size else tensor

    return replace_instances((call[0], dict(call[1])), Tensor, cut)


def rows_per_chunk(row: Tensor) -> int:
    """How many inputs like `row` to put through a network at once. A convolution multiplies an image's size."""
    return max(16, min(1024, (200_000 if row.dim() == 3 else 800_000) // max(1, row.numel())))
