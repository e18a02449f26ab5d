"""Separate maximum-likelihood fits, for the components of a mixture to start from."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from ..effects.prior import Model
from ..effects.substitution import Substitution
from ..effects.survey import Start, Survey

__all__ = ["Batches", "maximum_likelihood_fits"]

Batches = Callable[[], Iterable[tuple[tuple[Any, ...], Mapping[str, Any]]]]
"""Gives the model's positional and keyword arguments for each step of one fit."""


def maximum_likelihood_fits(model: Model, found: Survey, batches: Batches, count: int) -> dict[str, Tensor]:
    """`count` fits from different starting points, stacked by site."""
    fits = [_fit(model, found, batches) for _ in range(count)]
    return {name: torch.stack([fit[name] for fit in fits]) for name in found.sites}


def _fit(model: Model, found: Survey, batches: Batches) -> dict[str, Tensor]:
    values = {name: _redraw(start).requires_grad_() for name, start in found.starts.items()}
    groups = [{"params": [values[name]], "lr": 1e-3 if s.is_weight else 0.05} for name, s in found.starts.items()]
    optimizer = torch.optim.Adam(groups, fused=True)
    for args, kwargs in batches():
        with torch.enable_grad(), poutine.block(), Substitution(found.sites, values) as run:
            model(*args, **kwargs)
            loss = -run.log_likelihood()
        if not loss.requires_grad:
            raise ValueError("init='fits' needs a model with observations. Use init='jitter'.")
        optimizer.zero_grad()
        loss.backward(inputs=list(values.values()))
        optimizer.step()
    return {name: value.detach() for name, value in values.items()}


def _redraw(start: Start) -> Tensor:
    if start.is_weight:  # A shuffle is a new draw from whatever initialiser the layer used.
        return start.loc.flatten()[torch.randperm(start.loc.numel())].view_as(start.loc)
    return start.loc + start.spread * torch.randn_like(start.loc)
