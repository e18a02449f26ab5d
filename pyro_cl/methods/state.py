"""What a method keeps between tasks."""

from typing import Any

from torch import Tensor

from ..effects.nested import instances_in, replace_instances
from ..effects.posterior import Posterior

__all__ = ["State", "tensors_in"]

State = dict[str, Any]
"""Tensors, posteriors and plain data, in dictionaries and lists."""


def tensors_in(state: State) -> list[Tensor]:
    opened = replace_instances(
        state, Posterior, lambda posterior: [dict(fit.module.state_dict()) for fit in posterior.fits]
    )
    return instances_in(opened, Tensor)
