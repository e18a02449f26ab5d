"""A layer's product in the precision and memory layout that a CPU is fastest with."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .stand_in import Layer

__all__ = ["AnyLayout", "product", "product_dtype"]

_LEAST_PRODUCT = 2_000_000
_LEAST_OUTPUTS, _LEAST_CHANNELS = 64, 16


def product(func: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """`func`, which is linear or a convolution, at these arguments. An image may come back with its channels last."""
    dtype = product_dtype(x, weight) if x.dtype != torch.bfloat16 else x.dtype
    inputs, weight, bias = x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)
    if func is functional.conv2d and x.is_cpu and x.dim() == 4:
        # The output follows the kernel's layout, and pooling is five times as fast in this one.
        weight = weight.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
    return func(inputs, weight, bias, *options).to(x.dtype)


class AnyLayout(TorchFunctionMode):
    """Lets a network `view` an image whose channels are last, and keeps them last in a pooling's gradient."""

    def __torch_function__(self, func: Layer, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.view, Tensor.view_as):
            with contextlib.suppress(RuntimeError):
                return func(*args, **(kwargs or {}))
            args = args[0].contiguous(), *args[1:]
        result = func(*args, **(kwargs or {}))
        if func is functional.max_pool2d and result.dim() == 4 and (pixels := result.movedim(1, -1)).is_contiguous():
            # These views cost nothing, and their gradient is laid out as they are. Any other is four times as slow.
            return pixels.view(-1).view(pixels.shape).movedim(-1, 1)
        return result


def product_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """bfloat16 for a wide float32 layer on a processor that has it, where it is about four times as fast.

    Its rounding, a few parts in a thousand, averages out over a wide layer. A narrow one may be a
    regression's output, which needs every digit.
    """
    is_wide = len(weight) >= _LEAST_OUTPUTS if weight.dim() == 2 else min(weight.shape[:2]) >= _LEAST_CHANNELS
    is_wide = is_wide and x.numel() * weight.numel() // max(1, weight.shape[1]) >= _LEAST_PRODUCT
    return (
        torch.bfloat16 if is_wide and weight.dtype == torch.float32 and weight.is_cpu and _is_native() else weight.dtype
    )


@functools.cache
def _is_native() -> bool:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
