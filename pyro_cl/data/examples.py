"""Labelled examples, served in batches without copying the data that they come from."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

__all__ = ["Examples", "as_examples", "as_tensor", "check_finite"]


class Examples:
    """Inputs and their targets.

    Args:
        inputs: a tensor, or a function from row numbers to a batch of inputs.
        rows: which rows of `inputs` the targets `y` belong to. By default, all in order.

    Attributes:
        transforms: applied to each batch of inputs, so that a permuted task needs no copy of the data.
    """

    def __init__(self, inputs: Tensor | Callable[[Tensor], Tensor], y: Tensor, rows: Tensor | None = None) -> None:
        self.inputs, self.y = inputs, y
        self.transforms: tuple[Callable[[Tensor], Tensor], ...] = ()
        self.rows = torch.arange(len(y), device=y.device) if rows is None else rows

    def __len__(self) -> int:
        return len(self.y)

    @property
    def x(self) -> Tensor:
        """All inputs, as a new tensor."""
        return self.batch(slice(None))[0]

    def batch(self, index: Tensor | slice) -> tuple[Tensor, Tensor]:
        rows = self.rows[index]
        x = self.inputs.index_select(0, rows) if isinstance(self.inputs, Tensor) else self.inputs(rows).to(rows.device)
        for transform in self.transforms:
            x = transform(x)
        return x, self.y[index]

    def select(self, index: Tensor) -> "Examples":
        return self.replace(y=self.y[index], rows=self.rows[index])

    def then(self, transform: Callable[[Tensor], Tensor]) -> "Examples":
        """These examples with one more transform of their inputs."""
        return self.replace(transforms=(*self.transforms, transform))

    def replace(self, **changes: Any) -> "Examples":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def to(self, device: torch.device) -> "Examples":
        inputs = self.inputs.to(device) if isinstance(self.inputs, Tensor) else self.inputs
        return self.replace(inputs=inputs, y=self.y.to(device), rows=self.rows.to(device))

    def __repr__(self) -> str:
        return f"Examples({len(self):,} rows)"


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        return torch.as_tensor(np.array(values))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a rectangular array of numbers.") from None


def check_finite(values: Tensor, name: str) -> None:
    if values.is_floating_point() and not values.sum().isfinite() and not values.isfinite().all():
        row = int((~values.isfinite()).reshape(len(values) if values.dim() else 1, -1).any(1).nonzero()[0])
        raise ValueError(f"{name} holds NaN or infinity, first in row {row}. Remove such rows, or fill them in.")


def as_examples(x: Any, y: Any = None) -> Examples:
    """Checked examples from two arrays, or from a torch `Dataset` or `DataLoader` of pairs."""
    if isinstance(x, Examples | data.Dataset | data.DataLoader):
        if y is not None:
            raise ValueError(f"A {type(x).__name__} holds its own targets. Pass no y, and pass the head as head=.")
        examples = x if isinstance(x, Examples) else _from_loader(x)
    elif y is None:
        raise ValueError("An update needs targets: pass x and y, a task, or a torch Dataset or DataLoader.")
    else:
        x, y = as_tensor(x, "x"), as_tensor(y, "y")
        if not x.dim() or not y.dim() or len(x) != len(y):
            raise ValueError(f"x has shape {tuple(x.shape)} and y {tuple(y.shape)}. They need one row per example.")
        check_finite(x, "x")
        examples = Examples(x, y)
    if not len(examples):
        raise ValueError("The task is empty: it needs at least one example.")
    check_finite(examples.y, "y")
    return examples


def _from_loader(source: data.Dataset | data.DataLoader) -> Examples:
    loader = source if isinstance(source, data.DataLoader) else data.DataLoader(source, batch_size=256)
    dataset = loader.dataset
    if isinstance(dataset, data.IterableDataset) or loader.batch_size is None:
        pairs = [_pair(batch) for batch in loader]
        return as_examples(*(torch.cat(side) for side in zip(*pairs, strict=True))) if pairs else _empty()

    # Inputs stay in the data set, so that they need not fit in memory and augmentation goes on working.
    def load(rows: Tensor) -> tuple[Tensor, Tensor]:
        return _pair(loader.collate_fn([dataset[row] for row in rows.tolist()]))

    def checked_targets(rows: Tensor) -> Tensor:
        x, y = load(rows)
        check_finite(x, f"The data set, from item {int(rows[0])} on,")
        return y

    with torch.random.fork_rng(devices=[]):  # How the loader would shuffle must not change the result.
        rows = torch.tensor(sorted(int(row) for row in loader.sampler))
    if not len(rows):
        return _empty()
    return Examples(lambda rows: load(rows)[0], torch.cat([checked_targets(part) for part in rows.split(256)]), rows)


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ValueError("A Dataset or DataLoader must give pairs of an input and its target.")
    return as_tensor(batch[0], "x"), as_tensor(batch[1], "y")


def _empty() -> Examples:
    return Examples(torch.empty(0), torch.empty(0))
