"""A checksum of what an experiment's settings do not show: its data, and any weights that it was given."""

import zlib
from typing import Any

import torch
from torch import Tensor

from ..data.stream import Stream
from ..effects.isolation import seeded
from ..models.net import BayesianNet

__all__ = ["fingerprint"]


def fingerprint(model: Any, stream: Stream) -> dict[str, int]:
    parts = [part for task in stream for part in (task.train, task.validation, task.test) if part is not None]
    sources = {id(part.inputs): part.inputs for part in parts if isinstance(part.inputs, Tensor)}
    data = [*sources.values(), *(tensor for part in parts for tensor in (part.y, part.rows))]
    return {"data": _checksum(data), "given weights": _checksum(_given_weights(model))}


def _given_weights(model: Any) -> list[Tensor]:
    if not isinstance(model, BayesianNet):
        return []
    with seeded("fingerprint"):
        first, second = model.initial_values(), model.initial_values()
    return [tensor for name, tensor in first.items() if torch.equal(tensor, second[name])]


def _checksum(tensors: list[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
