"""A replayed step under `torch.compile`, which fuses its passes over memory."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .source import Source

__all__ = ["compiled"]

Function = Callable[..., Sequence[Tensor]]

_KNOWN: dict[str, Function] = {}
"""By their source, so that the tasks and seeds of one process share a compilation."""

_MOST_KNOWN = 32


def compiled(source: Source) -> Function:
    key = f"{source.text}{source.constants}{torch.get_num_threads()}"
    if key not in _KNOWN:
        if len(_KNOWN) == _MOST_KNOWN:
            del _KNOWN[next(iter(_KNOWN))]
        _KNOWN[key] = _Compiled(source.function())
    return _KNOWN[key]


class _Compiled:
    def __init__(self, function: Function) -> None:
        # torch's own generator stays in use, so that a seed gives the same noise as without compiling.
        options: dict[str, Any] = {"fallback_random": True, "size_asserts": False}
        self.plain, self.function = function, torch.compile(function, dynamic=False, options=options)

    def __call__(self, *values: Tensor) -> Sequence[Tensor]:
        try:
            return self.function(*values)
        except torch._dynamo.exc.TorchDynamoException as error:
            warnings.warn(f"The step runs uncompiled. Is a C++ compiler installed? {str(error)[:200]}", stacklevel=1)
            self.function = self.plain
            return self.plain(*values)
