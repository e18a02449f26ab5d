"""The outcome of a comparison, as tables."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas
from scipy import stats

from ..checkpoint import write_atomically
from ..settings import check_choice
from .result import METRICS, Result
from .spreadsheet import csv_bytes

__all__ = ["OUTPUTS", "Candidate", "Report", "half_width", "readable", "summary"]

OUTPUTS = "report.html", "table.csv", "runs.csv"
_FIGURES = [*METRICS, "parameters", "seconds"]


@dataclass(frozen=True)
class Candidate:
    """One point of a grid, with its outcomes on the validation examples."""

    name: str
    settings: dict[str, Any]
    outcomes: Mapping[int, Result | str]
    is_chosen: bool


def half_width(values: Any, confidence: float = 0.95) -> Any:
    """Half the width of Student's interval for the mean of a pandas Series, or of each column of a frame."""
    return values.sem() * stats.t.ppf((1 + confidence) / 2, values.count() - 1)


class Report:
    """What `compare` gives.

    Attributes:
        results: each method's results, by seed.
        failures: a row for each run that failed, with its error.
    """

    def __init__(
        self,
        outcomes: Mapping[str, Mapping[int, Result | str]],
        candidates: Sequence[Candidate] = (),
        baseline: str | None = None,
    ) -> None:
        self.results = {n: {s: o for s, o in own.items() if isinstance(o, Result)} for n, own in outcomes.items()}
        self.candidates, self.baseline = candidates, baseline or next(iter(outcomes))
        every = [(c.name, "validation", c.outcomes) for c in candidates] + [(n, "test", o) for n, o in outcomes.items()]
        failed = [(name, seed, part, o) for name, part, own in every for seed, o in own.items() if isinstance(o, str)]
        self.failures = pandas.DataFrame(failed, columns=["method", "seed", "scored_on", "error"])

    def runs(self) -> pandas.DataFrame:
        """A row for each run that finished."""
        rows = [
            {"method": name, "seed": seed}
            | result.metrics()
            | {"parameters": result.parameters, "seconds": result.seconds}
            for name, own in self.results.items()
            for seed, result in own.items()
        ]
        return pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=["method", "seed", "acc"])

    def table(self, confidence: float = 0.95) -> pandas.DataFrame:
        """A row for each method: the mean of each figure over seeds, and in `*_ci` half its confidence interval."""
        return summary(self.runs(), list(self.results), confidence)

    def differences(self, baseline: str | None = None, confidence: float = 0.95) -> pandas.DataFrame:
        """`table` for each method's figures minus the baseline's, paired by seed."""
        baseline = baseline or self.baseline
        check_choice("baseline", baseline, self.results)
        return summary(self.runs(), list(self.results), confidence, baseline)

    def selection(self) -> pandas.DataFrame:
        """A row for each point of each grid: the settings that vary, and the mean validation ACC."""
        rows = []
        for candidate in self.candidates:
            rivals = [_flat(other.settings) for other in self.candidates if other.name == candidate.name]
            varying = {k: v for k, v in _flat(candidate.settings).items() if any(r.get(k) != v for r in rivals)}
            scores = [outcome.acc for outcome in candidate.outcomes.values() if isinstance(outcome, Result)]
            mean = sum(scores) / len(scores) if scores else math.nan
            rows.append((candidate.name, ", ".join(f"{k}={v}" for k, v in varying.items()), mean, candidate.is_chosen))
        return pandas.DataFrame(rows, columns=["method", "settings", "validation_acc", "chosen"])

    def plot(self, ax: Any = None) -> Any:
        """Mean accuracy on the tasks so far, with a confidence band for each method."""
        from .plots import accuracy

        return accuracy(self, ax)

    def html(self) -> str:
        """The whole report as one page that needs no other file."""
        from .page import page

        return page(self)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write report.html, table.csv and runs.csv."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        contents = self.html().encode(), csv_bytes(self.table().reset_index()), csv_bytes(self.runs())
        for name, content in zip(OUTPUTS, contents, strict=True):
            write_atomically(Path(folder, name), content)

    def failure_lines(self) -> str:
        return "".join(f"\n{row.method}, seed {row.seed}, failed: {row.error}" for row in self.failures.itertuples())

    def __repr__(self) -> str:
        return readable(self.table()).to_string() + self.failure_lines()

    def _repr_html_(self) -> str:
        return readable(self.table()).to_html() + (self.failures.to_html(index=False) if len(self.failures) else "")


def readable(table: pandas.DataFrame) -> pandas.DataFrame:
    """A summary table as text, with each mean and its interval in one cell."""

    def cell(mean: float, half: float, digits: int) -> str:
        return (
            "" if math.isnan(mean) else f"{mean:,.{digits}f}" + ("" if math.isnan(half) else f" ± {half:,.{digits}f}")
        )

    text = table[["seeds"]].astype(str)
    for name in [name for name in _FIGURES if name in table]:
        halves = table[f"{name}_ci"] if name in METRICS else [math.nan] * len(table)
        digits = {"parameters": 0, "seconds": 1}.get(name, 4)
        text[name] = [cell(mean, half, digits) for mean, half in zip(table[name], halves, strict=True)]
    return text


def summary(
    runs: pandas.DataFrame, methods: Sequence[str], confidence: float = 0.95, baseline: str | None = None
) -> pandas.DataFrame:
    """Each method's means and intervals over its `runs`, or those of its paired differences from `baseline`."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie strictly between 0 and 1, not {confidence}.")
    groups = {name: runs[runs["method"] == name].set_index("seed").filter(_FIGURES) for name in methods}
    if baseline is not None:
        groups = {
            name: (rows - groups[baseline]).dropna(how="all") for name, rows in groups.items() if name != baseline
        }
    rows = []
    for group in groups.values():
        row: dict[str, float] = {"seeds": len(group)}
        for name in [name for name in _FIGURES if name in group]:
            values = group[name].astype(float)
            row |= {name: values.mean(), f"{name}_ci": half_width(values, confidence)}
        rows.append(row)
    return pandas.DataFrame(rows, pandas.Index(list(groups), name="method"), None if rows else ["seeds"])


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    parts = [_flat(v, f"{prefix}{k}.") if isinstance(v, dict) else {prefix + k: v} for k, v in settings.items()]
    return {key: value for part in parts for key, value in part.items()}
