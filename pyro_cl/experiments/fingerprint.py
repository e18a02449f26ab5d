"""A checksum of what an experiment's settings do not show: its data, and its model's own numbers."""

import zlib
from typing import Any

import torch
from torch import Tensor

from ..data.stream import Stream
from ..effects.isolation import isolated, seeded
from ..effects.substitution import Substitution
from ..effects.survey import survey
from ..intake import own_tensor
from ..models.net import BayesianNet

__all__ = ["fingerprint"]


def fingerprint(model: Any, stream: Stream) -> dict[str, int]:
    parts = [part for task in stream for part in (task.train, task.validation, task.test) if part is not None]
    sources = {id(part.inputs): part.inputs for part in parts if isinstance(part.inputs, Tensor)}
    data = [*sources.values(), *(tensor for part in parts for tensor in (part.y, part.rows))]
    return {"data": _checksum(data), "model": _checksum(_behaviour(model, stream))}


def _behaviour(model: Any, stream: Stream) -> list[Tensor]:
    """A network's pretrained and frozen weights, or the densities that another model gives."""
    if not isinstance(model, BayesianNet):
        return _densities(model, stream)
    with seeded("fingerprint"):
        first, second = model.initial_values(), model.initial_values()
    return [tensor for name, tensor in first.items() if torch.equal(tensor, second[name])]


def _densities(model: Any, stream: Stream) -> list[Tensor]:
    args = own_tensor(stream[0].train.x), own_tensor(stream[0].train.y)
    with isolated("fingerprint"), torch.no_grad():
        found = survey(model, args, {})
        with Substitution(found.sites, {name: start.redraw() for name, start in found.starts.items()}) as run:
            model(*args)
        # In half precision, so that the order of a sum does not change it.
        return [term.bfloat16()[None] for term in (run.log_likelihood(), *map(run.log_prior, run.latents))]


def _checksum(tensors: list[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
