"""How linear and convolutional layers run while point estimates train: with dropout, and in bfloat16 where wide."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..effects.half_precision import product_dtype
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

    def weights(self, rows: int) -> Weights:
        """The weights for one pass over this many rows."""
        self.is_first = True
        return self.values | {n: self.stand_in(n) for n in self.kernels if self.rate or self._is_wide(n, rows)}

    def _is_wide(self, name: str, rows: int) -> bool:
        return self.values[name].dim() == 2 and product_dtype(rows, self.values[name]) != self.values[name].dtype

    def value(self, name: str) -> Tensor:
        return self.values[name]

    def layer(self, func: Layer, x: Tensor, weight: StandIn, bias: Any, *options: Any) -> Tensor:
        kernel, is_linear = self.values[weight.site], func is functional.linear
        dtype = product_dtype(len(x), kernel) if is_linear else x.dtype
        inputs, bias = x.to(dtype), bias if bias is None else bias.to(dtype)
        if not self.rate:
            return func(inputs, kernel.to(dtype), bias, *options).to(x.dtype)
        rate, self.is_first = self.rate * (_INPUT_SHARE if self.is_first else 1.0), False
        nodes = x.shape if is_linear else (*x.shape[:2], *[1] * (x.dim() - 2))
        kept = (x * (torch.rand(nodes, device=x.device) >= rate) / (1 - rate)).to(dtype)
        output = func(kept, kernel.to(dtype), bias, *options).to(x.dtype)
        if weight.site in self.reference:
            output = output + func(inputs - kept, self.reference[weight.site].to(dtype), None, *options)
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
