"""When a layer's products can run in bfloat16."""

import functools

import torch
from torch import Tensor

__all__ = ["product_dtype"]

_LEAST_PRODUCT = 2_000_000
_LEAST_OUTPUTS = 64


def product_dtype(rows: int, weight: Tensor) -> torch.dtype:
    """bfloat16 for a wide float32 layer on a processor that has it, where it is about four times as fast.

    Its rounding, a few parts in a thousand, averages out over a wide layer. A narrow one may be a
    regression's output, which needs every digit.
    """
    is_wide = len(weight) >= _LEAST_OUTPUTS and rows * weight.numel() >= _LEAST_PRODUCT
    return (
        torch.bfloat16 if is_wide and weight.dtype == torch.float32 and weight.is_cpu and _is_native() else weight.dtype
    )


@functools.cache
def _is_native() -> bool:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
