"""The experiments that ship with the package. Each is a TOML file of sweeps, which `compare` runs.

A file has a `title`, a `note`, and a table of `parts`. Each part is a sweep, and takes what it leaves out from the
top of the file. A part may also list `published` figures by method, `merges` for `merge_curves`, and in
`versus` the methods that paired differences are taken from.
"""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas

from ..checkpoint import write_atomically
from ..settings import check_choice
from .catalogue import experiment, names
from .folder import claimed
from .merges import merge_curves, merge_runs
from .reproduction import OUTPUTS, Part, Reproduction
from .spreadsheet import csv_bytes
from .sweep import build_sweep
from .three_modes import fit_three_modes

__all__ = ["quickened", "reproduce", "sweeps_of"]

_CURVES = "alpha.csv"
_QUICK_SHARE, _QUICK_TASKS, _QUICK_DRAWS = 0.15, 3, 4


def reproduce(
    name: str, out: str | os.PathLike[str], *, quick: bool = False, parts: Iterable[str] | None = None, **options: Any
) -> Reproduction:
    """Run one of the experiments that `pyro-cl reproduce` lists. Repeating the call resumes it.

    Args:
        out: the folder for its tables and report, with a folder in it for each part.
        quick: one seed, few epochs, at most three permuted tasks, and the middle of each grid.
        parts: the parts to run, by default all.
        options: `workers`, `client`, `device` and `progress`, as for `compare`.
    """
    check_choice("name", name, names())
    spec, folder = experiment(name), Path(out)
    sweeps = sweeps_of(spec)
    chosen = list(sweeps if parts is None else [parts] if isinstance(parts, str) else parts)
    for part in chosen:
        check_choice("part", part, sweeps)
    with claimed(folder, {"experiment": name, "quick": quick}, list(OUTPUTS)):
        done = [_run(part, quickened(sweeps[part]) if quick else sweeps[part], folder, options) for part in chosen]
        fits = fit_three_modes(**spec["three_modes"]) if "three_modes" in spec else None
        reproduction = Reproduction(spec["title"] + (", a quick run" if quick else ""), spec["note"], done, fits)
        reproduction.save(folder)
    return reproduction


def _run(name: str, spec: Mapping[str, Any], out: Path, options: Mapping[str, Any]) -> Part:
    folder = out / re.sub(r"\W+", "-", name.lower())
    sweep = build_sweep({key: value for key, value in spec.items() if key not in ("published", "merges", "versus")})
    report = sweep.run(out=folder, **options)
    runs, curves = report.runs(), None
    if "merges" in spec and not len(report.failures):
        if not (folder / _CURVES).exists():
            write_atomically(folder / _CURVES, csv_bytes(merge_curves(sweep, report, folder, spec["merges"])))
        curves = pandas.read_csv(folder / _CURVES)
        runs = pandas.concat([runs, merge_runs(curves)]).drop_duplicates(["method", "seed"])
    return Part(
        name, folder.name, report, runs, spec.get("published", {}), spec.get("versus", [report.baseline]), curves
    )


def sweeps_of(spec: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each part of an experiment, with what it takes from the top of its file."""
    shared = {key: value for key, value in spec.items() if key not in ("title", "note", "parts")}
    return {name: _merged(shared, part) for name, part in spec.get("parts", {}).items()}


def _merged(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    nested = {k: _merged(base[k], v) for k, v in own.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return {**base, **own, **nested}


def quickened(sweep: Mapping[str, Any]) -> dict[str, Any]:
    methods = {}
    for name, own in sweep["methods"].items():
        spec = sweep.get("settings", {}) | own
        spec |= {key: values[len(values) // 2] for key, values in spec.pop("grid", {}).items()}
        methods[name] = spec | {"epochs": _QUICK_SHARE * spec.get("epochs", 10)}
    stream = sweep["stream"] | ({"tasks": _QUICK_TASKS} if sweep["stream"]["stream"] == "permuted" else {})
    return {**sweep, "stream": stream, "methods": methods, "settings": {}, "seeds": 1, "draws": _QUICK_DRAWS}
