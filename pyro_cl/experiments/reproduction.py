"""The outcome of one of the shipped experiments, as tables and a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import pandas

from ..checkpoint import write_atomically
from .page import document, image
from .report import OUTPUTS, Report, readable, summary
from .spreadsheet import csv_bytes
from .three_modes import Fits

__all__ = ["OUTPUTS", "Part", "Reproduction"]


@dataclass(frozen=True, eq=False)
class Part:
    """One sweep of an experiment.

    Attributes:
        runs: a row for each run, and for each seed of each further merge.
        published: the paper's ACC in percent, or a remark on it, by method.
        versus: the methods that paired differences are taken from.
        curves: from `merge_curves`.
    """

    name: str
    folder: str
    report: Report
    runs: pandas.DataFrame
    published: Mapping[str, Any]
    versus: Sequence[str]
    curves: pandas.DataFrame | None

    def table(self) -> pandas.DataFrame:
        table = summary(self.runs, list(dict.fromkeys([*self.report.results, *self.runs["method"]])))
        return table.assign(published=[str(self.published.get(method, "")) for method in table.index])

    def readable(self) -> pandas.DataFrame:
        table = self.table()
        text = readable(table).drop(columns=["forward_transfer", "forgetting"], errors="ignore")
        return text.assign(**{"published ACC, %": table["published"]}) if self.published else text

    def plot_curves(self, ax: Any) -> Any:
        assert self.curves is not None
        for name, own in self.curves[self.curves["scored_on"] == "test"].groupby("method", sort=False):
            ax.plot(own.groupby("alpha")["acc"].mean(), label=name)
        ax.set(xlabel="alpha, the newest task's share", ylabel="mean test accuracy")
        ax.legend(frameon=False, fontsize="small")
        return ax

    def html(self) -> str:
        report, parts = self.report, [f"<h2>{escape(self.name)}</h2>", self.readable().rename_axis(None).to_html()]
        for baseline in self.versus if sum(map(bool, report.results.values())) > 1 else []:
            parts += [f"<p>Paired differences from {escape(baseline)}:</p>"]
            parts += [readable(report.differences(baseline)).filter(["acc", "bwt", "nll"]).rename_axis(None).to_html()]
        parts += [image(report.plot, "Mean score over the tasks so far", wide=True)]
        parts += [] if self.curves is None else [image(self.plot_curves, "Accuracy over alpha", wide=True)]
        parts += [f'<p><a href="{self.folder}/report.html">Settings, failures and each method in detail</a></p>']
        return "\n".join(parts)


@dataclass(frozen=True, eq=False, repr=False)
class Reproduction:
    """What `reproduce` gives."""

    title: str
    note: str
    parts: Sequence[Part]
    fits: Fits | None = None

    @property
    def failures(self) -> int:
        return sum(len(part.report.failures) for part in self.parts)

    def runs(self) -> pandas.DataFrame:
        """A row for each part, method and seed."""
        return self._joined({part.name: part.runs for part in self.parts})

    def table(self) -> pandas.DataFrame:
        """A row for each part and method, as from `Report.table`, with the published ACC."""
        return self._joined({part.name: part.table().reset_index() for part in self.parts})

    def _joined(self, frames: Mapping[str, pandas.DataFrame]) -> pandas.DataFrame:
        if self.fits:
            return self.fits.table()
        return pandas.concat(frames, names=["part"]).reset_index("part").reset_index(drop=True)

    def html(self) -> str:
        body = [f"<p>{escape(self.note)}</p>", *(part.html() for part in self.parts)]
        if self.fits:
            body += [self.fits.table().round(4).to_html(index=False), image(self.fits.plot, "The fits", wide=True)]
        return document(self.title, body)

    def save(self, folder: Path) -> None:
        contents = self.html().encode(), csv_bytes(self.table()), csv_bytes(self.runs().round(5))
        for name, content in zip(OUTPUTS, contents, strict=True):
            write_atomically(folder / name, content)

    def __repr__(self) -> str:
        tables = [f"{part.name}\n{part.readable().to_string()}{part.report.failure_lines()}" for part in self.parts]
        return "\n\n".join([self.title, *tables, *([self.fits.table().round(4).to_string()] if self.fits else [])])
