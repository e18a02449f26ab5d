"""How linear and convolutional layers run while point estimates train: with dropout, and by the fastest product."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..effects.products import product
from ..effects.stand_in import Layer, Owner, StandIn
from ..models.net import BayesianNet
from ..models.network import Weights

__all__ = ["TrainingLayers", "layer_order"]

_INPUT_SHARE = 0.4
"""The first layer's inputs are data, and are dropped at this share of the rate: 0.2 where the rest have 0.5."""


class TrainingLayers(Owner):
    """Drop-transfer (Lee et al. 2017): a layer uses ref + mask (w - ref) / (1 - p), with a mask entry per input node.

    Each example has its own mask. A weight with no reference has 0, which is ordinary dropout.
    """

    def __init__(self, model: BayesianNet, values: Weights, rate: float, reference: Mapping[str, Tensor]) -> None:
        self.values, self.rate, self.reference = values, rate, reference
        self.kernels = [name for name in model.network.layers() if name.endswith("weight")]
        self.is_first = True

    def weights(self) -> Weights:
        """The weights for one pass."""
        self.is_first = True
        return self.values | {name: self.stand_in(name) for name in self.kernels}

    def value(self, name: str) -> Tensor:
        return self.values[name]

    def layer(self, func: Layer, x: Tensor, weight: StandIn, bias: Any, *options: Any) -> Tensor:
        if not self.rate:
            return product(func, x, self.values[weight.site], bias, *options)
        rate, self.is_first = self.rate * (_INPUT_SHARE if self.is_first else 1.0), False
        nodes = x.shape if func is functional.linear else (*x.shape[:2], *[1] * (x.dim() - 2))
        kept = x * (torch.rand(nodes, device=x.device) >= rate) / (1 - rate)
        output = product(func, kept, self.values[weight.site], bias, *options)
        if weight.site in self.reference:
            output = output + product(func, x - kept, self.reference[weight.site], None, *options)
        return output


def layer_order(model: BayesianNet, weights: Mapping[str, Tensor], x: Tensor, head: int) -> list[list[str]]:
    """The trainable parameters of each module, in the order that the modules run, which need not be as defined."""
    used: dict[str, None] = {}

    class Recorder(Owner):
        def value(self, name: str) -> Tensor:
            used[name] = None
            return weights[name]

    with torch.no_grad():
        model.network.outputs({**weights, **{n: Recorder().stand_in(n) for n in model.trainable(head)}}, x, head)
    modules: dict[str, list[str]] = {}
    for name in used:
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    return list(modules.values())
