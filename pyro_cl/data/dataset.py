"""A data set before it is cut into tasks."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .examples import Examples, check_finite
from .schema import Schema

__all__ = ["Dataset", "held_out", "labelled"]

_MOST_OBVIOUS_CLASSES = 20
MOST_NUMBERS = 2_000_000_000
"""The most input numbers that a data set may hold."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test examples, with raw inputs.

    Attributes:
        classes: the label that each class number stands for, or `None` in regression.
    """

    name: str
    train: Examples
    test: Examples
    classes: tuple[int | str, ...] | None = None
    schema: Schema = field(default_factory=Schema)


def held_out(labels: np.ndarray, is_class: bool, fraction: float = 0.2) -> np.ndarray:
    """Which rows are for testing, where there is no official split: a fixed share of each class."""
    order, is_test = np.random.default_rng(0).permutation(len(labels)), np.zeros(len(labels), bool)
    order = order[np.argsort(labels[order], kind="stable")] if is_class else order
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if is_class else [order]:
        is_test[rows[: min(len(rows) - 1, max(1, round(fraction * len(rows))))]] = True
    return is_test


def labelled(
    name: str, x: Tensor, labels: Any, schema: Schema, regression: bool | None, test: float | np.ndarray
) -> Dataset:
    """A data set of all rows, where `test` is the fraction to hold out or says which rows are."""
    labels = np.asarray(labels)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if not labels.ndim or not x.dim() or len(x) != len(labels) or len(x) < 2:
        raise ValueError(
            f"{name} needs two rows or more, each with a label: it has shapes {tuple(x.shape)} and {labels.shape}."
        )
    check_finite(x, name)
    if labels.dtype.kind == "f":
        check_finite(torch.tensor(labels), f"The label of {name}")
    classes, y = (None, labels.astype(np.float64)) if _is_regression(labels, regression) else _classes(labels)
    is_test = torch.as_tensor(test if isinstance(test, np.ndarray) else held_out(y, classes is not None, test))
    whole = Examples(x, torch.as_tensor(y))
    return Dataset(name, whole.select(~is_test), whole.select(is_test), classes, schema)


def _is_regression(labels: np.ndarray, asked: bool | None) -> bool:
    is_numeric = labels.dtype.kind in "iuf"
    if asked and not is_numeric:
        raise ValueError(f"Regression needs numeric labels, and one of these is {str(labels.flat[0])!r}.")
    if asked is not None or not is_numeric:
        return bool(asked)
    if labels.ndim > 1 or (labels != np.round(labels)).any():
        return True
    if (count := len(np.unique(labels))) > _MOST_OBVIOUS_CLASSES:
        raise ValueError(
            f"The labels are {count} different whole numbers, which could be classes or amounts. "
            "Say which with regression=True or False (--regression or --classification)."
        )
    return False


def _classes(labels: np.ndarray) -> tuple[tuple[int | str, ...], np.ndarray]:
    if labels.ndim > 1:
        raise ValueError("Classification needs one label for each row, not one-hot rows.")
    is_whole = labels.dtype.kind in "iuf" and (labels == np.round(labels)).all()
    classes, numbers, counts = np.unique(
        labels.astype(int if is_whole else str), return_inverse=True, return_counts=True
    )
    spellings: dict[str, str] = {}
    for label in map(str, classes):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"The labels {other!r} and {label!r} differ only in case. Spell them alike, or rename one."
            )
    if counts.min() < 2:
        raise ValueError(
            f"The label {str(classes[counts.argmin()])!r} has only one row. Is it a typo, or a row of totals?"
        )
    return tuple(classes.tolist()), numbers
