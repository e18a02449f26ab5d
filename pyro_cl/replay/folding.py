"""Pairs of recorded operations as one. Autograd leaves many, and each costs a pass over memory."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ..effects.nested import instances_in
from .recording import Buffer, Operation, View

__all__ = ["folded"]

_aten = torch.ops.aten
_TIMES = _aten.mul.Tensor, _aten.mul.Scalar


def folded(operations: Sequence[Operation], outputs: Sequence[View]) -> list[Operation]:
    """`operations` with the same results, up to rounding and in the same layouts. Some are left with no reader."""
    readers = Counter([*(buffer for op in operations for buffer in op.reads), *(view.buffer for view in outputs)])
    folder, result = _Folder(), []
    for recorded in operations:
        operation = folder.fold(recorded) if _is_simple(recorded) else recorded
        if operation.writes:  # What was read before a write cannot be read after it.
            folder.makers = {b: op for b, op in folder.makers.items() if set(op.reads).isdisjoint(operation.writes)}
        if _is_simple(operation) and (made := operation.made[0]) and readers[made] == 1:
            folder.makers[made] = operation
        result.append(operation)
    return result


def _is_simple(operation: Operation) -> bool:
    """Whether it makes one tensor, with no options, from tensors of that one's floating type."""
    if operation.kwargs or operation.writes or len(operation.made) != 1 or not (made := operation.made[0]):
        return False
    return made.dtype.is_floating_point and all(buffer.dtype == made.dtype for buffer in operation.reads)


class _Folder:
    """`makers` has the operations whose result one later operation reads, which could do their work itself."""

    def __init__(self) -> None:
        self.makers: dict[Buffer, Operation] = {}

    def fold(self, operation: Operation) -> Operation:
        function, (made,) = operation.function, operation.made
        assert made is not None
        if function not in (*_TIMES, _aten.add.Tensor, _aten.div.Tensor, _aten.mm.default) or len(operation.args) != 2:
            return operation
        left, right = (view if (scaled := self._scaled(view))[1] != 1 else scaled[0] for view in operation.args)
        if not (isinstance(left, View) and isinstance(right, View)):
            return _making(made, function, left, right)
        if function is _aten.mm.default and left.layout[0][1] == 1 and right.layout[1][1] == left.layout[1][0] == 1:
            return _making(made, _aten.mul.Tensor, left, right)  # an outer product
        if function is _aten.div.Tensor and left.layout == made.layout:
            divisor, factor = self._scaled(right)
            if factor not in (0, 1):
                zero = torch.zeros((), dtype=made.dtype, device=made.device)
                return _making(made, _aten.addcdiv.default, zero, left, divisor, value=1 / factor)
        if function is _aten.add.Tensor:
            sums = [self._sum(made, *pair) for pair in ((left, right), (right, left))]
            return min(filter(None, sums), key=lambda op: op.function is _aten.addmm.default, default=operation)
        return _making(made, function, left, right)

    def _sum(self, made: Buffer, base: View, term: View) -> Operation | None:
        maker = self._maker(term)
        if not (maker and base.layout == term.layout == made.layout):
            return None
        if maker.function is _aten.mm.default:
            return _making(made, _aten.addmm.default, base, *maker.args)
        if maker.function in _TIMES and all(isinstance(factor, View) for factor in maker.args):
            (first, one), (second, other) = map(self._scaled, maker.args)
            return _making(made, _aten.addcmul.default, base, first, second, value=one * other)
        return None

    def _scaled(self, view: Any) -> tuple[Any, float]:
        """`view` as another in the same layout, times a number."""
        maker = self._maker(view)
        if maker and len(maker.args) == 2 and type(number := maker.args[1]) in (int, float):
            is_multiple = maker.function in _TIMES or (maker.function is _aten.pow.Tensor_Scalar and number == 1)
            if is_multiple and maker.args[0].layout == view.layout:
                return maker.args[0], number
        return view, 1

    def _maker(self, view: Any) -> Operation | None:
        return self.makers.get(view.buffer) if isinstance(view, View) and view.layout == view.buffer.layout else None


def _making(made: Buffer, function: Any, *args: Any, **kwargs: Any) -> Operation:
    return Operation(function, args, kwargs, [view.buffer for view in instances_in(args, View)], made=[made])
