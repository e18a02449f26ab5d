"""What we know about a latent site."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import torch
from torch.distributions import Transform, biject_to, constraints

from ..distributions.unconstrained import is_real

__all__ = ["HINT", "Hint", "Patterns", "Site", "by_layer", "matching"]

Patterns = str | Iterable[str]

HINT = "pyro_cl"
"""The key of a `Hint` in a sample statement's `infer` dictionary."""


@dataclass(frozen=True)
class Hint:
    """What a network tells guides about one of its weights, whose prior depends on no other site."""

    start: torch.Tensor
    layer: str | None
    is_random: bool


@dataclass(frozen=True)
class Site:
    """A latent site of a model.

    Attributes:
        shape: that of its unconstrained value, with subsampled plates at their full size.
        batch_dims: how many leading dimensions of `shape` are batch dimensions in the model.
        layer: the linear or convolutional layer whose weight or bias it is, if any.
    """

    name: str
    shape: torch.Size
    support: constraints.Constraint
    batch_dims: int = 0
    plates: tuple[str, ...] = ()
    layer: str | None = None

    @cached_property
    def transform(self) -> Transform:
        return biject_to(self.support)

    @cached_property
    def is_real(self) -> bool:
        return is_real(self.support)


def by_layer(sites: Iterable[Site]) -> list[tuple[Site, ...]]:
    """Each layer's weight with its bias, and every other site alone."""
    blocks: dict[tuple[bool, str], list[Site]] = {}
    for site in sites:
        blocks.setdefault((False, site.name) if site.layer is None else (True, site.layer), []).append(site)
    return [tuple(sorted(block, key=lambda site: -len(site.shape))) for block in blocks.values()]


def matching(patterns: Patterns, names: Iterable[str], kind: str, later: bool = False) -> list[str]:
    """The names that equal a pattern or match it as a shell glob. A pattern that matches none is an error.

    With `later`, a pattern with a `*` may match none, because its names are still to come.
    """
    names, found = list(names), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not matches and not (later and "*" in pattern):
            listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
            advice = f" For one that only a later task has, write '{pattern}*'." if later else ""
            raise ValueError(f"{pattern!r} matches no {kind}. There are: {listed}.{advice}")
        found |= matches
    return [name for name in names if name in found]
