"""Recorded operations as a straight-line Python function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .recording import Buffer, Operation, Routes, View

__all__ = ["Source", "write"]

_ELEMENTWISE = {"add", "addcdiv", "addcmul", "div", "exp", "log", "mul", "neg", "reciprocal", "relu", "sqrt", "sub"}
_METHODS = {"addmm", "mm", "mv", *_ELEMENTWISE, *(f"{name}_" for name in _ELEMENTWISE)}
"""For these, the tensor's method takes the operator's arguments, in half the time."""
_RELU_GRADIENT = torch.ops.aten.threshold_backward


class Source(NamedTuple):
    """`text` defines `replay`, which takes `tensors` after its own inputs, and finds `constants` by their names.

    It holds only generated names and whole numbers.
    """

    text: str
    tensors: list[Tensor]
    constants: dict[str, Any]

    def function(self) -> Callable[..., Sequence[Tensor]]:
        scope = dict(self.constants)
        exec(self.text, scope)
        return scope["replay"]


def write(
    given: Sequence[View], operations: Sequence[Operation], outputs: Sequence[View], routes: Routes | None
) -> Source:
    """With `routes`, the source is for a compiler, which lays tensors out as it likes and so needs the true views."""
    writer = _Writer(given, operations, outputs) if routes is None else _PlainWriter(given, operations, outputs, routes)
    lines = [line for operation in operations for line in writer.lines(operation)]
    lines.append(f"return {writer.text(outputs)}")
    arguments = [*(f"given{i}" for i in range(len(given))), *(name for name, _ in writer.tensors.values())]
    text = "\n ".join([f"def replay({', '.join(arguments)}):", *lines])
    return Source(text, [tensor for _, tensor in writer.tensors.values()], writer.constants)


class _Writer:
    def __init__(self, given: Sequence[View], operations: Sequence[Operation], outputs: Sequence[View]) -> None:
        self.names: dict[Any, str] = {view.place: f"given{i}" for i, view in enumerate(given)}
        self.tensors: dict[Any, tuple[str, Any]] = {}
        self.constants: dict[str, Any] = {}
        own = {buffer for operation in operations for buffer in operation.made} - {view.buffer for view in outputs}
        self.last_use = {b: op for op in operations for b in [*op.reads, *op.made] if b is not None and b in own}

    def text(self, value: Any) -> str:
        if isinstance(value, View) and value.outside is None:
            return self.names.get(value.place) or self._view(value)
        if isinstance(value, View | Tensor):
            key, tensor = (value.place, value.outside) if isinstance(value, View) else (id(value), value)
            return self.tensors.setdefault(key, (f"outside{len(self.tensors)}", tensor))[0]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.text, value))}]"
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name

    def _view(self, view: View) -> str:
        return f"{self.names[view.buffer, view.buffer.layout]}.as_strided{view.layout}"

    def lines(self, operation: Operation) -> list[str]:
        spent = [
            b for b in dict.fromkeys([*operation.reads, *operation.made]) if b and self.last_use.get(b) is operation
        ]
        call = self._call(operation, spent)
        names = [self.names.setdefault((b, b.layout), f"made{len(self.names)}") if b else "_" for b in operation.made]
        targets = f"[{', '.join(names)}]" if operation.has_several else names[0]
        # Memory that is freed at once is still in the cache when the next result needs it.
        return [f"{targets} = {call}", *(f"del {self.names[buffer, buffer.layout]}" for buffer in spent)]

    def _call(self, operation: Operation, spent: Sequence[Buffer]) -> str:
        name, args = operation.function.overloadpacket.__name__, list(operation.args)
        is_method = operation.function.namespace == "aten" and name in _METHODS and "out" not in operation.kwargs
        result = operation.made[0]
        spare = [arg for arg in args if isinstance(arg, View) and result and _can_hold(arg, result, operation, spent)]
        if spare and operation.function is _RELU_GRADIENT.default:
            return f"{self.text(_RELU_GRADIENT.grad_input)}({self._arguments(args, {'grad_input': spare[0]})})"
        if not (is_method and isinstance(args[0], View | Tensor)):
            return self._operator(operation)
        if name.rstrip("_") in ("add", "sub", "mul", "div") and type(args[1]) in (int, float):
            args[1] = _as_operand(args[1], operation.reads[0])
        if spare and spare[0] is args[0] and name in (*_ELEMENTWISE, "addmm"):
            name += "_"
        elif spare and name in _ELEMENTWISE:
            return f"{self.text(getattr(torch, name))}({self._arguments(args, operation.kwargs | {'out': spare[0]})})"
        return f"{self.text(args[0])}.{name}({self._arguments(args[1:], operation.kwargs)})"

    def _operator(self, operation: Operation) -> str:
        return f"{self.text(operation.function)}({self._arguments(operation.args, operation.kwargs)})"

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        return ", ".join([*map(self.text, args), *(f"{key}={self.text(value)}" for key, value in kwargs.items())])


class _PlainWriter(_Writer):
    def __init__(
        self, given: Sequence[View], operations: Sequence[Operation], outputs: Sequence[View], routes: Routes
    ) -> None:
        super().__init__(given, operations, outputs)
        self.routes = routes

    def _view(self, view: View) -> str:
        operation, number = self.routes[view.place]
        return self._operator(operation) + (f"[{number}]" if operation.has_several else "")

    def _call(self, operation: Operation, spent: Sequence[Buffer]) -> str:
        return self._operator(operation)


def _as_operand(number: float, beside: Buffer) -> Any:
    """torch would make this tensor anew in every call."""
    is_exact = beside.dtype in (torch.float32, torch.float64)
    return torch.tensor(number, dtype=beside.dtype) if is_exact else number


def _can_hold(view: View, result: Buffer, operation: Operation, spent: Sequence[Buffer]) -> bool:
    """Whether the result can overwrite an argument that nothing will read again."""
    is_alike = view.layout == result.layout and view.buffer.is_like(result)
    return is_alike and view.buffer in spent and operation.reads.count(view.buffer) == 1
