"""Finding and replacing things inside lists, tuples and dictionaries."""

from collections.abc import Callable
from typing import Any

__all__ = ["instances_in", "replace_instances"]


def replace_instances(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`value` with each instance of `kind` in its lists, tuples and dictionaries replaced."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(replace_instances(item, kind, replace) for item in value)
    if type(value) is dict:
        return {key: replace_instances(item, kind, replace) for key, item in value.items()}
    return value


def instances_in(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    replace_instances(value, kind, found.append)
    return found
