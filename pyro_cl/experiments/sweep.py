"""A comparison that is described as data, such as a TOML file."""

import functools
import itertools
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..data.builtin import NAMED
from ..data.stream import Stream
from ..methods.method import Method
from ..models.net import BayesianNet
from .compare import compare
from .networks import with_resnet_features
from .report import Report
from .specs import build_method, build_model, stream_builder

__all__ = ["Sweep", "build_sweep", "read_sweep"]

_TABLES = "stream", "model", "methods", "settings"
_OPTIONS = "seeds", "baseline", "draws"


class Sweep(NamedTuple):
    """The arguments of `compare`."""

    model: BayesianNet
    methods: dict[str, list[Method]]
    streams: Callable[[int], Stream]
    options: dict[str, Any]

    def run(self, **options: Any) -> Report:
        return compare(self.model, self.methods, self.streams, **self.options | options)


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


def build_sweep(sweep: Mapping[str, Any]) -> Sweep:
    """Every method gets those of `settings` that it does not set itself."""
    if unknown := sweep.keys() - {*_TABLES, *_OPTIONS}:
        raise ValueError(f"A sweep has no key {min(unknown)!r}. It takes {', '.join(_TABLES + _OPTIONS)}.")
    stream, model, specs, settings = tables = [sweep.get(name, {}) for name in _TABLES]
    if not all(isinstance(table, dict) for table in tables) or not all(isinstance(m, dict) for m in specs.values()):
        raise ValueError(
            "In a sweep, stream, model and settings are tables, and methods holds a table for each method."
        )
    methods = {name: _candidates(settings | spec) for name, spec in specs.items()}
    has_grid = any(len(candidates) > 1 for candidates in methods.values())
    raw = stream_builder(({"validation": 0.1} if has_grid else {}) | stream)
    is_transfer = model.get("net") == "resnet18"
    streams = functools.cache(lambda seed: with_resnet_features(raw(seed)) if is_transfer else raw(seed))
    return Sweep(build_model(model, raw(0)), methods, streams, {k: sweep[k] for k in _OPTIONS if k in sweep})


def _candidates(spec: Mapping[str, Any]) -> list[Method]:
    fixed = dict(spec)
    axes = fixed.pop("grid", {})
    if not isinstance(axes, dict) or not all(isinstance(values, list) and values for values in axes.values()):
        raise ValueError("A grid gives each of its settings a list of values, such as grid.lr = [0.001, 0.003].")
    return [build_method(fixed | dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]
