"""Separate fits for the components of a mixture to start from."""

from collections.abc import Callable, Iterable

import torch
from pyro import poutine
from torch import Tensor

from ..distributions.precision import Precision, as_matrix
from ..effects.calls import Call
from ..effects.curvature import Curvature, model_chunk
from ..effects.prior import Model
from ..effects.substitution import Substitution
from ..effects.survey import Survey

__all__ = ["Batches", "Fits", "separate_fits"]

Batches = Callable[[], Iterable[Call]]
"""Gives the model's arguments for each step of one fit."""

Fits = list[dict[str, Tensor]]
"""Means by site and, for Laplace fits, standard deviations by site."""


def separate_fits(model: Model, found: Survey, batches: Batches, count: int, laplace: bool) -> Fits:
    """`count` maximum-likelihood fits or, with `laplace`, modes with their scales. Each moment is stacked."""
    fits = [_fit(model, found, batches, laplace) for _ in range(count)]
    return [
        {name: torch.stack([fit[name] for fit in moment]) for name in found.sites} for moment in zip(*fits, strict=True)
    ]


@torch.enable_grad()
def _fit(model: Model, found: Survey, batches: Batches, laplace: bool) -> Fits:
    values = {name: start.redraw().requires_grad_() for name, start in found.starts.items()}
    groups = [{"params": [values[name]], "lr": 1e-3 if s.is_weight else 0.05} for name, s in found.starts.items()]
    optimizer = torch.optim.Adam(groups, fused=True)

    def score(call: Call) -> tuple[Tensor, Substitution]:
        with poutine.block(), Substitution(found.sites, values) as run:
            model(*call[0], **call[1])
        return -sum((run.log_prior(name) for name in run.latents if laplace), run.log_likelihood()), run

    for call in batches():
        loss, run = score(call)
        if not loss.requires_grad:
            raise ValueError("init='fits' needs a model with observations. Use init='laplace' or 'jitter'.")
        optimizer.zero_grad()
        loss.backward(inputs=list(values.values()))
        optimizer.step()
    means = {name: value.detach() for name, value in values.items()}
    if not laplace:
        return [means]
    if all(start.is_weight for start in found.starts.values()):
        weight = next(iter(run.observations.values()))["scale"]
        widths = {name: start.prior_scale for name, start in found.starts.items() if start.prior_scale is not None}
        priors = [Precision((name,), as_matrix([width**-2])) for name, width in widths.items()]
        fishers = Curvature(means, lambda: [model_chunk(model, found.sites, call)]).in_bases(priors)
        curvatures = [prior.values + weight * fisher for prior, fisher in zip(priors, fishers, strict=True)]
    else:
        curvatures = _hessian_diagonals(score(call)[0], list(values.values()))
    scales = {name: c.view_as(means[name]).rsqrt() for name, c in zip(means, curvatures, strict=True)}
    # Short of a mode, the curvature may be negative.
    return [means, {name: scale.where(scale.isfinite(), found.starts[name].spread) for name, scale in scales.items()}]


def _hessian_diagonals(loss: Tensor, values: list[Tensor]) -> list[Tensor]:
    def diagonal(slope: Tensor, value: Tensor) -> Tensor:
        rows = (
            torch.autograd.grad(part, value, retain_graph=True, materialize_grads=True)[0] for part in slope.flatten()
        )
        return torch.stack([row.flatten()[i] for i, row in enumerate(rows)]).detach()

    return list(map(diagonal, torch.autograd.grad(loss, values, create_graph=True), values))
