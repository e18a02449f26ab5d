"""A tensor that stands in for a weight, so that its owner can take over the layer that uses it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .nested import replace_instances

__all__ = ["CONVOLUTIONS", "Layer", "Owner", "ReusedWeight", "StandIn", "plain"]

CONVOLUTIONS = functional.conv1d, functional.conv2d, functional.conv3d

_NOTHING = torch.empty(0)

Layer = Callable[..., Tensor]


class ReusedWeight(Exception):
    """Weights were used in a way that their owner's short cut cannot account for. The arguments name them."""


class Owner:
    def stand_in(self, name: str) -> Tensor:
        tensor = StandIn(_NOTHING, requires_grad=False)
        tensor.owner, tensor.site = self, name
        return tensor

    def value(self, name: str) -> Tensor:
        """The real weight, for a use that `layer` does not take over."""
        raise NotImplementedError

    def layer(self, func: Layer, x: Tensor, weight: "StandIn", bias: Any, *options: Any) -> Tensor | None:
        """The output of a linear or convolutional layer, or `None` to have it computed from `value`."""
        return None

    def other(self, func: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The same for any other function whose `weight` argument is this owner's."""
        return None


class StandIn(nn.Parameter):
    """It is empty, so code that gets round `__torch_function__` fails loudly."""

    owner: Owner
    site: str

    @classmethod
    def __torch_function__(cls, func: Layer, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, output = kwargs or {}, None
        if func is functional.linear or func in CONVOLUTIONS:
            if not kwargs and len(args) >= 3 and isinstance(args[1], cls) and not isinstance(args[0], cls):
                output = args[1].owner.layer(func, *args)
        elif isinstance(kwargs.get("weight"), cls):
            output = kwargs["weight"].owner.other(func, args, kwargs)
        return func(*plain(args), **plain(kwargs)) if output is None else output


def plain(value: Any) -> Any:
    """`value` with real weights in place of its stand-ins."""
    return replace_instances(value, StandIn, lambda weight: weight.owner.value(weight.site))
