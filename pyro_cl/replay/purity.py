"""Whether Python code must do the same thing each time that it is called on tensors of the same shapes."""

import dis
import enum
import functools
import numbers
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

__all__ = ["python_state"]

_TRUSTED = "torch", "torchvision", "pyro", "pyro_cl", "math", "operator", "_operator", "itertools", "functools"
"""Packages whose own code keeps no state between the steps of a fit, and takes its randomness from torch."""

_HARMLESS = (
    abs,
    all,
    any,
    divmod,
    getattr,
    hasattr,
    isinstance,
    issubclass,
    len,
    max,
    min,
    next,
    pow,
    round,
    sorted,
    sum,
)
_PLAIN = numbers.Number, str, bytes, range, slice, enum.Enum, torch.dtype, torch.device, types.NoneType, np.generic
_BUILDING = "__init__", "__post_init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"
_MOST_OBJECTS = 100_000


class _Opaque(Exception):
    pass


def python_state(root: Any) -> list[Any] | None:
    """All that the code of `root` can reach apart from tensors' numbers, or `None` if some of it cannot be seen.

    A call that leaves this as it was has no counter, clock or generator outside torch, and so the next call
    will take the same path. An iterator, numpy's generator or `time` cannot be seen into.
    """
    state: list[Any] = []
    seen: dict[int, Any] = {}
    waiting = [root]
    try:
        while waiting:
            value = waiting.pop()
            if isinstance(value, _PLAIN) or value is Ellipsis:
                state.append(repr(value))
            elif id(value) not in seen:
                seen[id(value)] = value
                parts = list(_parts(value))
                state.append((type(value), len(parts)))
                waiting += parts
            if len(seen) + len(waiting) > _MOST_OBJECTS:
                return None
    except _Opaque:
        return None
    return state


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield id(value)  # `self.count = self.count + 1` makes another
    elif isinstance(value, np.ndarray):
        yield hash(value.tobytes())
    elif isinstance(value, dict | types.MappingProxyType):
        yield from (part for pair in value.items() for part in pair)
    elif isinstance(value, list | tuple | set | frozenset):
        yield from value
    elif isinstance(value, types.ModuleType):
        if not _is_trusted(value.__name__):
            raise _Opaque
    elif isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, type):
        for base in (base for base in value.__mro__ if not _is_trusted(base.__module__, "builtins", "abc", "typing")):
            yield from (part for name, part in vars(base).items() if _is_behaviour(name, part))
    elif not _is_harmless_native(value):
        has_hidden_state = not hasattr(value, "__dict__") or type(value).__new__ is not object.__new__
        if isinstance(value, Iterator) or (has_hidden_state and not _is_trusted(type(value).__module__)):
            raise _Opaque
        yield from (type(value), getattr(value, "__dict__", None))


def _is_behaviour(name: str, part: Any) -> bool:
    """Whether a class attribute can count once the instance is built."""
    is_special = name.startswith("__") or name == "_abc_impl"
    return not is_special or (name not in _BUILDING and isinstance(part, types.FunctionType))


def _is_harmless_native(value: Any) -> bool:
    if not isinstance(value, types.BuiltinFunctionType | types.MethodDescriptorType | np.ufunc):
        return False
    module = getattr(value, "__module__", None) or getattr(value, "__objclass__", type(None)).__module__
    if not (_is_trusted(module) or isinstance(value, np.ufunc) or value in _HARMLESS):
        raise _Opaque
    return True


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            yield None
    if _is_trusted(function.__globals__.get("__name__", "")):
        return
    yield from (function.__defaults__, function.__kwdefaults__, vars(function))
    scope = function.__builtins__ | function.__globals__  # type: ignore[attr-defined]
    for path in _global_paths(function.__code__):
        value = scope.get(path[0])
        for name in path[1:]:  # Of a module, only what the code names can count.
            value = getattr(value, name, None) if isinstance(value, types.ModuleType) else value
        yield value


@functools.lru_cache(maxsize=1024)
def _global_paths(code: types.CodeType) -> list[list[str]]:
    """Each global that `code` loads, with the attributes that it then takes from it."""
    paths: list[list[str]] = []
    is_chain = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and not _is_trusted(instruction.argval):
            raise _Opaque
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            paths.append([instruction.argval])
        elif is_chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1].append(instruction.argval)
        else:
            is_chain = False
            continue
        is_chain = True
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return paths + [path for part in inner for path in _global_paths(part)]


def _is_trusted(module: str, *others: str) -> bool:
    return module.partition(".")[0] in (*_TRUSTED, *others)
