"""What a learner must know about raw inputs in order to read new ones the same way."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["Encoding", "Schema", "column_key"]

_LINEAR_RANGE = 20.0
"""Scaled values past this many standard deviations grow only as a logarithm."""


def column_key(name: object) -> str:
    """Column names match whatever their case and spacing."""
    return " ".join(str(name).split()).casefold()


@dataclass(frozen=True)
class Schema:
    """Raw inputs hold a number for each column, and for a text column the number of its category.

    Attributes:
        categories: the values of each text column.
        scaling: standardise "each" feature, "all" with one mean and spread, or `None`.
        image_shape: (channels, height, width), for images.
        task_column: the column that names each row's task. It is no feature.
    """

    columns: tuple[str, ...] = ()
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    scaling: str | None = None
    image_shape: tuple[int, ...] | None = None
    task_column: str | None = None

    def without(self, column: str) -> "Schema":
        categories = {name: values for name, values in self.categories.items() if name != column}
        columns = tuple(name for name in self.columns if name != column)
        return replace(self, columns=columns, categories=categories, task_column=column)

    def numbers(self, raw: Tensor) -> Tensor:
        if self.columns and raw.shape[1:] != (len(self.columns),):
            raise ValueError(f"x has shape {tuple(raw.shape)}, but needs the columns {', '.join(self.columns)}.")
        return raw[:, [name not in self.categories for name in self.columns]] if self.categories else raw

    def indicators(self, raw: Tensor) -> list[Tensor]:
        codes = ((raw[:, self.columns.index(name)].long(), len(values)) for name, values in self.categories.items())
        return [functional.one_hot(code, count) for code, count in codes]


@dataclass(frozen=True, eq=False)
class Encoding:
    """A schema, with the scaling that was fitted on the first task's training rows and on nothing else."""

    schema: Schema
    features: tuple[Tensor, Tensor] | None = None
    targets: tuple[Tensor, Tensor] | None = None

    @classmethod
    def fit(cls, schema: Schema, x: Tensor | None, y: Tensor | None) -> "Encoding":
        """Only what is given is scaled."""
        features = (
            None
            if x is None
            else _moments(schema.numbers(x).flatten() if schema.scaling == "all" else schema.numbers(x))
        )
        return cls(schema, features, None if y is None else _moments(y))

    def inputs(self, raw: Tensor) -> Tensor:
        x = self.schema.numbers(raw)
        if self.features:
            offset, scale = (moment.to(raw.device) for moment in self.features)
            if offset.dim() and x.shape[1:] != offset.shape:
                raise ValueError(
                    f"Rows of x have shape {tuple(x.shape[1:])}, but the learner's had {tuple(offset.shape)}."
                )
            x = (x - offset) / scale
            # A feature that barely moved in the first task would otherwise swamp all others in a later one.
            inside = x.clamp(-_LINEAR_RANGE, _LINEAR_RANGE)
            x = inside + x.sign() * (x - inside).abs().log1p()
        return torch.cat([x, *self.schema.indicators(raw)], 1) if self.schema.categories else x

    def scaled_targets(self, y: Tensor) -> Tensor:
        return (y - self.targets[0].to(y.device)) / self.targets[1].to(y.device) if self.targets else y

    def describe(self) -> dict[str, Any]:
        return vars(self) | {"schema": vars(self.schema) | {"categories": dict(self.schema.categories)}}

    @classmethod
    def restore(cls, described: Mapping[str, Any]) -> "Encoding":
        return cls(Schema(**described["schema"]), described["features"], described["targets"])


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    values = values.double().cpu()
    mean = values.mean(0)
    spread = (values - mean).square().mean(0).sqrt()
    return mean, torch.where(spread > 1e-12 * mean.abs(), spread, mean.abs().clamp(min=1.0))
