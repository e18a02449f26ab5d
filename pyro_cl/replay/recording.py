"""The operations that one call makes, as reads and writes of blocks of memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # the import that torch's "Extending" notes give

from ..effects.nested import instances_in, replace_instances

__all__ = ["Buffer", "Operation", "Recording", "Routes", "View"]

_ESCAPES = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__}
"""These read a tensor's numbers without an operation."""

_aten, _NOTHING = torch.ops.aten, torch.empty(0)

_RESIZING = _aten.resize_, _aten.resize_as_, _aten.set_
_SHAPE_ONLY = {
    getattr(_aten, form.format(fill)) for form in ("{}_like", "new_{}") for fill in ("empty", "full", "ones", "zeros")
}
"""These take no numbers from their tensor. Autograd starts with one, which must not tie every gradient to the loss."""


@dataclass(eq=False)
class Buffer:
    """One block of memory. Unless `is_made`, it was there before, and `tensor` is the first that was seen on it."""

    tensor: Tensor
    is_made: bool
    layout: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def can_change(self) -> bool:
        """Whether it outlives the call, and counts its changes."""
        return not (self.is_made or self.tensor.is_inference())

    def is_like(self, other: "Buffer") -> bool:
        return (self.dtype, self.device) == (other.dtype, other.device)


class View(NamedTuple):
    """A tensor as a place in a buffer, so that a chain of views needs no operations of its own."""

    buffer: Buffer
    layout: tuple[Any, ...]
    outside: Tensor | None

    @property
    def place(self) -> tuple[Buffer, tuple[Any, ...]]:
        return self.buffer, self.layout


@dataclass(eq=False)
class Operation:
    """`made` has an entry for each of its results: the new buffer, or `None`."""

    function: Any
    args: Any
    kwargs: Any
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    made: list[Buffer | None] = field(default_factory=list)
    is_random: bool = False
    has_several: bool = False


Routes = dict[tuple[Buffer, tuple[Any, ...]], tuple[Operation, int]]
"""For the place of each view, the operation that first gave it, and which of its results it was."""


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


class Recording(TorchDispatchMode):
    """Notes what a call does, and changes nothing about it.

    Attributes:
        inputs: the buffers of the tensors that will be others in each replay.
        inspected: the buffers whose numbers reached Python, or decided a shape.
        is_whole: false if the call did something that a replay could not.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Results are not held, so the call needs no more memory than it would unrecorded.
        self.buffers: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        self.operations: list[Operation] = []
        self.routes: Routes = {}
        self.inspected: set[Buffer] = set()
        self.is_whole = True
        self.generator_state = _generator_state()
        self.inputs = [self._add(tensor, is_made=True) for tensor in inputs]
        self.is_whole &= len(self.buffers) == len(inputs)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self, _Escapes(self):
            yield
        self._check_generator()

    def _check_generator(self) -> None:
        """Seeding, and activation checkpointing, move the generator without an operation."""
        self.is_whole &= torch.equal(self.generator_state, _generator_state())

    def buffer(self, tensor: Tensor) -> Buffer:
        return self.buffers.get(tensor.untyped_storage()) or self._add(tensor, is_made=False)

    def view(self, tensor: Tensor) -> View:
        buffer = self.buffer(tensor)
        self.is_whole &= tensor.dtype == buffer.dtype and not (tensor.is_conj() or tensor.is_neg())
        return View(buffer, _layout(tensor), None if buffer.is_made else tensor.detach())

    def _add(self, tensor: Tensor, is_made: bool) -> Buffer:
        buffer = Buffer(_NOTHING if is_made else tensor, is_made, _layout(tensor), tensor.dtype, tensor.device)
        self.buffers[tensor.untyped_storage()] = buffer
        return buffer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_whole:
            return func(*args, **kwargs)
        given = instances_in([args, kwargs], Tensor)
        if not all(map(_is_plain, given)):
            self.abandon()
            return func(*args, **kwargs)
        if func is _aten.lift_fresh.default:  # a literal, which the call may go on to change
            func = _aten.clone.default
        reads = [self.buffer(tensor) for tensor in given]
        if func.overloadpacket in _SHAPE_ONLY and len(given) == 1:
            operation = Operation(func, args, kwargs)
        else:
            views, keyword_views = replace_instances((args, kwargs), Tensor, self.view)
            operation = Operation(func, views, keyword_views, reads)
        if torch.Tag.nondeterministic_seeded in func.tags:
            operation.is_random = True
            self._check_generator()
        result = func(*args, **kwargs)
        self.generator_state = _generator_state() if operation.is_random else self.generator_state
        self._note(operation, args, kwargs, result)
        return result

    def _note(self, operation: Operation, args: Any, kwargs: Any, result: Any) -> None:
        func, schema = operation.function, operation.function._schema.arguments
        named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        written = [named.get(a.name) for a in schema if a.alias_info is not None and a.alias_info.is_write]
        changes_view = torch.Tag.inplace_view in func.tags
        if not all(map(_is_plain, instances_in(result, Tensor))) or func.overloadpacket in _RESIZING:
            return self.abandon()
        if changes_view:
            operation.function = getattr(_aten, func.overloadpacket.__name__.rstrip("_"))
        else:
            operation.writes = [self.buffer(tensor) for tensor in instances_in(written, Tensor)]
        operation.has_several = isinstance(result, tuple | list)
        for part in result if operation.has_several else [result]:
            is_new = isinstance(part, Tensor) and part.untyped_storage() not in self.buffers
            operation.made.append(self._add(part, is_made=True) if is_new else None)
        if _depends_on_numbers(func, args, result):
            self.inspected.update(operation.reads)
        if operation.writes or any(operation.made) or result is None:
            return self.operations.append(operation)
        for number, part in enumerate(instances_in(result, Tensor)):
            self.routes.setdefault((self.buffer(part), _layout(part)), (operation, number))
        return None

    def behind_inspected(self) -> list[Tensor]:
        """The tensors from before the call that the inspected numbers came from."""
        sources = set(self.inspected)
        for operation in reversed(self.operations):
            if not sources.isdisjoint([*operation.made, *operation.writes]):
                sources.update(operation.reads)
        return [buffer.tensor for buffer in sources if buffer.can_change]

    def abandon(self) -> None:
        self.is_whole = False
        self.buffers.clear()
        self.operations.clear()
        self.routes.clear()


class _Escapes(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ESCAPES:
            self.recording.abandon()
        return func(*args, **(kwargs or {}))


def _generator_state() -> Tensor:
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])])


def _depends_on_numbers(func: Any, args: Any, result: Any) -> bool:
    if func is _aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    is_tagged = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
    return is_tagged or isinstance(result, bool | int | float) or func is _aten._pack_padded_sequence.default


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_meta or tensor._is_zerotensor()
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not is_special
