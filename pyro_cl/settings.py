"""Immutable settings that can be stored as plain data, and checks on their values."""

import math
from collections.abc import Collection, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

__all__ = ["Settings", "as_plain", "check_choice", "check_count", "check_number", "from_plain", "is_described"]


class Settings:
    """The base of families, scales and methods. Subclasses are frozen dataclasses."""

    def describe(self) -> dict[str, Any]:
        """These settings as plain data, as results and checkpoints store them."""
        return {"kind": type(self).__name__} | {name: as_plain(value) for name, value in vars(self).items()}


def as_plain(value: Any) -> Any:
    """`value` as JSON holds it. A class or a function becomes its name."""
    if isinstance(value, Settings):
        return value.describe()
    if isinstance(value, Mapping):
        return {str(key): as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__name__", None) or repr(value)


def from_plain(value: Any) -> Any:
    """Undo `as_plain`. Only classes that are already defined are built: stored data imports nothing."""
    if isinstance(value, list):
        return tuple(from_plain(item) for item in value)
    if not isinstance(value, dict):
        return value
    fields = {name: from_plain(item) for name, item in value.items()}
    if not isinstance(fields.get("kind"), str):
        return fields
    kind = fields.pop("kind")
    classes = {cls.__name__: cls for cls in _descendants(Settings)}
    if kind not in classes:
        raise ValueError(f"The stored settings use {kind}, which is not defined. Import or define it first.")
    return classes[kind](**fields)


def is_described(value: Any, stored: Any) -> bool:
    """Whether `value` agrees with everything in `stored`, which may come from before a setting existed."""
    value = as_plain(value)
    if isinstance(value, dict) and isinstance(stored, dict):
        return all(key in value and is_described(value[key], item) for key, item in stored.items())
    return bool(value == stored)


def _descendants(cls: type) -> Iterator[type]:
    children: list[type] = cls.__subclasses__()
    for child in children:
        yield child
        yield from _descendants(child)


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number from `least` up. `None` stands for an unset value and passes."""
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_number(name: str, value: object, *, zero: bool = False, below: float = math.inf) -> None:
    """Refuse anything but a finite positive number, or zero where `zero` is set. `None` passes."""
    if value is None or (isinstance(value, Real) and (0 < float(value) < below or (zero and value == 0))):
        return
    bounds = ("0 or more" if zero else "above 0") + (f" and below {below:g}" if below < math.inf else "")
    raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse anything but one of `choices`. `None` passes."""
    if value is not None and value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
