"""Pairs of recorded operations as one. Autograd leaves many, and each costs a pass over memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..effects.nested import instances_in, replace_instances
from .recording import Buffer, Operation, View

__all__ = ["folded"]

_aten = torch.ops.aten
_TIMES = _aten.mul.Tensor, _aten.mul.Scalar


def folded(operations: Sequence[Operation], outputs: Sequence[View]) -> list[Operation]:
    """`operations` with the same results, up to rounding and in the same layouts. Some are left with no reader."""
    results = {view.buffer for view in outputs}
    fixed = results | {buffer for operation in operations for buffer in operation.writes}
    operations = list(_without_copies(operations, fixed))
    readers = Counter([*(buffer for operation in operations for buffer in operation.reads), *results])
    folder, done = _Folder(), []
    for recorded in operations:
        operation = folder.fold(recorded) or recorded
        if operation.writes:  # What was read before a write cannot be read after it.
            folder.makers = {b: op for b, op in folder.makers.items() if set(op.reads).isdisjoint(operation.writes)}
        if (made := _only_result(operation)) and readers[made] == 1:
            folder.makers[made] = operation
        done.append(operation)
    return done


def _without_copies(operations: Sequence[Operation], fixed: set[Buffer]) -> Iterator[Operation]:
    """The readers of a copy read its original, unless either is among `fixed`."""
    originals: dict[Buffer, Buffer] = {}

    def moved(view: View) -> View:
        return view._replace(buffer=originals.get(view.buffer, view.buffer))

    for recorded in operations:
        args, kwargs = replace_instances((recorded.args, recorded.kwargs), View, moved)
        operation = replace(recorded, args=args, kwargs=kwargs, reads=[originals.get(b, b) for b in recorded.reads])
        made = _only_result(operation)
        if made and _factor(operation) == 1:
            source = operation.reads[0]
            if source.is_made and source.layout == made.layout and fixed.isdisjoint([source, made]):
                originals[made] = source
                continue
        yield operation


def _only_result(operation: Operation) -> Buffer | None:
    """The one tensor that it makes, if it takes no options and only tensors of that one's floating type."""
    if operation.kwargs or operation.writes or len(operation.made) != 1 or not (made := operation.made[0]):
        return None
    return made if made.dtype.is_floating_point and all(map(made.is_like, operation.reads)) else None


def _factor(operation: Operation) -> float | None:
    """The number that it multiplies a tensor by, if that is all that it does and the layout stays."""
    function, args = operation.function, operation.args
    if function is _aten.clone.default or (function is _aten.pow.Tensor_Scalar and args[1] == 1):
        factor = 1
    elif function in _TIMES and type(args[1]) in (int, float):
        factor = args[1]
    else:
        return None
    return factor if operation.made[0] and args[0].layout == operation.made[0].layout else None


class _Folder:
    """`makers` has the operations whose result one later operation reads, which could do their work itself."""

    def __init__(self) -> None:
        self.makers: dict[Buffer, Operation] = {}

    def fold(self, operation: Operation) -> Operation | None:
        made, function = _only_result(operation), operation.function
        if not made or [type(arg) for arg in operation.args] != [View, View]:
            return None
        left, right = operation.args
        if function is _aten.mm.default and left.layout[0][1] == left.layout[1][0] == right.layout[1][1] == 1:
            return _making(made, _aten.mul.Tensor, left, right)  # an outer product
        if function is _aten.div.Tensor and left.layout == made.layout:
            divisor, factor = self._scaled(right)
            if factor not in (0, 1):
                zero = torch.zeros((), dtype=made.dtype, device=made.device)
                return _making(made, _aten.addcdiv.default, zero, left, divisor, value=1 / factor)
        if function is _aten.add.Tensor and left.layout == right.layout == made.layout:
            sums = filter(None, [self._sum(made, left, right), self._sum(made, right, left)])
            # Where either side could fold, the elementwise product saves more than the matrix product.
            return min(sums, key=lambda option: option.function is _aten.addmm.default, default=None)
        return None

    def _sum(self, made: Buffer, base: View, term: View) -> Operation | None:
        maker = self._maker(term)
        if maker and maker.function is _aten.mm.default:
            return _making(made, _aten.addmm.default, base, *maker.args)
        if maker and maker.function in _TIMES and isinstance(maker.args[1], View):
            (first, one), (second, other) = map(self._scaled, maker.args)
            return _making(made, _aten.addcmul.default, base, first, second, value=one * other)
        return None

    def _scaled(self, view: View) -> tuple[View, float]:
        """`view` as another, times a number."""
        maker = self._maker(view)
        return (maker.args[0], factor) if maker and (factor := _factor(maker)) is not None else (view, 1)

    def _maker(self, view: View) -> Operation | None:
        return self.makers.get(view.buffer) if view.layout == view.buffer.layout else None


def _making(made: Buffer, function: Any, *args: Any, **kwargs: Any) -> Operation:
    return Operation(function, args, kwargs, [view.buffer for view in instances_in(args, View)], made=[made])
