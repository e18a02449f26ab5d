"""A comparison that is described as data, such as a TOML file."""

import itertools
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..data.builtin import NAMED
from .compare import compare
from .report import Report
from .specs import build_method, build_model, stream_builder

__all__ = ["read_sweep", "run_sweep"]

_TABLES = "stream", "model", "methods"
_OPTIONS = "seeds", "baseline", "draws"


def read_sweep(path: Path) -> dict[str, Any]:
    """A relative `data` path in the file counts from the file's folder."""
    try:
        sweep = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    stream = sweep.get("stream")
    if isinstance(stream, dict) and isinstance(stream.get("data"), str) and (path.parent / stream["data"]).exists():
        stream["data"] = str(path.parent / stream["data"]) if stream["data"] not in NAMED else stream["data"]
    return sweep


def run_sweep(sweep: Mapping[str, Any], **options: Any) -> Report:
    """Run `compare` on a sweep. `options` go to it as they are."""
    if unknown := sweep.keys() - {*_TABLES, *_OPTIONS}:
        raise ValueError(f"A sweep has no key {min(unknown)!r}. It takes {', '.join(_TABLES + _OPTIONS)}.")
    tables = [sweep.get(name, {}) for name in _TABLES]
    if not all(isinstance(table, dict) for table in tables) or not all(isinstance(m, dict) for m in tables[2].values()):
        raise ValueError("In a sweep, stream and model are tables, and methods holds a table for each method.")
    methods = {name: _candidates(spec) for name, spec in tables[2].items()}
    has_grid = any(len(candidates) > 1 for candidates in methods.values())
    streams = stream_builder(({"validation": 0.1} if has_grid else {}) | tables[0])
    given = {name: sweep[name] for name in _OPTIONS if name in sweep}
    return compare(build_model(tables[1], streams(0)), methods, streams, **given | options)


def _candidates(spec: Mapping[str, Any]) -> list[Any]:
    fixed = dict(spec)
    axes = fixed.pop("grid", {})
    if not isinstance(axes, dict) or not all(isinstance(values, list) and values for values in axes.values()):
        raise ValueError("A grid gives each of its settings a list of values, such as grid.lr = [0.001, 0.003].")
    return [build_method(fixed | dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]
