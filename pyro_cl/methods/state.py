"""What a method keeps between tasks."""

from typing import Any

from torch import Tensor

from ..effects.posterior import Posterior
from ..effects.stand_in import replace_tensors

__all__ = ["State", "tensors_in"]

State = dict[str, Any]
"""Tensors, posteriors and plain data, in dictionaries and lists."""


def tensors_in(state: State) -> list[Tensor]:
    found: list[Tensor] = []
    opened = replace_tensors(
        state, Posterior, lambda posterior: [dict(fit.module.state_dict()) for fit in posterior.fits]
    )
    replace_tensors(opened, Tensor, found.append)
    return found
