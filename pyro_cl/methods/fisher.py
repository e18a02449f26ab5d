"""A network's Fisher information at a point estimate."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..data.examples import Examples, as_tensor
from ..distributions.precision import Precision, as_matrix
from ..effects.calls import rows_per_chunk
from ..effects.curvature import Chunk, Curvature
from ..effects.site import by_layer
from ..guides.kronecker import Kronecker
from ..models.net import BayesianNet
from ..settings import check_count
from .episode import Episode

__all__ = ["STRUCTURES", "fisher", "task_precisions"]

STRUCTURES = "diagonal", "kronecker"


def fisher(
    model: BayesianNet,
    x: Any,
    y: Any = None,
    *,
    head: int | None = None,
    weights: Mapping[str, Tensor] | None = None,
    batch_size: int | None = None,
) -> dict[str, Tensor]:
    """The diagonal of the Fisher information per example, by parameter.

    Args:
        y: labels to use in place of the model's own, which gives the empirical Fisher.
        weights: where to take it. By default, at the network's own weights.
        batch_size: how many examples are in memory at once. It does not change the answer.
    """
    check_count("batch_size", batch_size)
    weights, head = model.network.tensors() | dict(weights or {}), model.network.head_number(head)
    names = model.trainable(head)
    x = model.network.inputs(as_tensor(x, "x"), weights[names[0]])
    examples = Examples(x, x.new_zeros(len(x)) if y is None else as_tensor(y, "y").to(x.device))
    chunks = torch.arange(len(x), device=x.device).split(batch_size or rows_per_chunk(x[0]))
    curvature = Curvature(weights, partial(_chunks, model, examples, chunks, head, y is not None))
    sums = curvature.in_bases([_zero((name,), weights) for name in names])
    return {name: total.view_as(weights[name]) / len(x) for name, total in zip(names, sums, strict=True)}


def task_precisions(
    model: BayesianNet,
    weights: Mapping[str, Tensor],
    episode: Episode,
    structure: str,
    smoothing: float = 0.0,
    onto: Sequence[Precision] = (),
) -> list[Precision]:
    """A task's Fisher per example for each block that it uses, added to that block of `onto`."""
    sites = [model.site(name, weights[name]) for name in model.trainable(episode.head)]
    blocks = by_layer(sites) if structure == "kronecker" else [(site,) for site in sites]
    earlier = {precision.names: precision for precision in onto}
    priors = [earlier.get(names := tuple(site.name for site in block)) or _zero(names, weights) for block in blocks]
    chunks = partial(_chunks, model, episode.examples, episode.chunks(), episode.head, False)
    curvature = Curvature(weights, chunks, smoothing)
    if structure == "kronecker":
        widest = [
            Kronecker().widest if block[0].layer is not None and len(block[0].shape) > 1 else 0 for block in blocks
        ]
        priors = curvature.rebased(priors, 1 / episode.size, widest)
    sums = curvature.in_bases(priors)
    return [prior.with_values(prior.values + total / episode.size) for prior, total in zip(priors, sums, strict=True)]


def _zero(names: tuple[str, ...], weights: Mapping[str, Tensor]) -> Precision:
    return Precision(names, torch.zeros_like(as_matrix([weights[name] for name in names])))


def _chunks(
    model: BayesianNet, examples: Examples, chunks: Sequence[Tensor], head: int, labels: bool
) -> Iterator[Chunk]:
    def likelihood(x: Tensor, values: Mapping[str, Tensor], rows: Tensor) -> Distribution:
        outputs = model.network.outputs(values, x.index_select(0, rows.to(x.device)), head)
        return model.network.distribution(values, outputs)

    for x, y in map(examples.batch, chunks):
        yield partial(likelihood, x), len(x), y if labels else None
