"""Other merges of the networks that a sweep's IMM runs have trained, and their curves over alpha."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from ..learner import Learner
from .alpha import alpha_curve
from .compare import run_folder
from .report import Report
from .run import CHECKPOINT
from .sweep import Sweep

__all__ = ["merge_curves", "merge_runs"]

_ALPHAS = np.array([2, 4, 6, 8, 9, 10, 11, 12, 13, 14, 16, 18]) / 20


def merge_curves(sweep: Sweep, report: Report, folder: Path, merges: Mapping[str, Any]) -> pandas.DataFrame:
    """The mean scores over tasks at each alpha, for each seed of each merge.

    Args:
        folder: where `sweep` ran.
        merges: by name, the settings to retune, and in "of" the method whose networks are merged.
    """
    curves = []
    for name, spec in merges.items():
        changes = dict(spec)
        method = changes.pop("of")
        for seed in report.results[method]:
            path = run_folder(folder, list(sweep.methods).index(method), 0, seed, "test") / CHECKPOINT
            learner, stream = Learner.load(path, sweep.model).retuned(**changes), sweep.streams(seed)
            alphas = sorted({*_ALPHAS.tolist(), 1 / len(stream)})
            for part in ["validation", "test"] if stream[0].validation else ["test"]:
                curve = alpha_curve(learner, stream, alphas, part).groupby("alpha", as_index=False)[["accuracy", "nll"]]
                means = curve.mean().rename(columns={"accuracy": "acc"})
                curves.append(
                    means.assign(method=name, seed=seed, scored_on=part, even=means["alpha"] == 1 / len(stream))
                )
    return pandas.concat(curves, ignore_index=True)


def merge_runs(curves: pandas.DataFrame) -> pandas.DataFrame:
    """Test scores of each merge: untuned, with equal shares, and tuned, at each run's best alpha on validation data."""
    rows = []
    for name, own in curves.groupby("method", sort=False):
        test, validation = own[own["scored_on"] == "test"], own[own["scored_on"] == "validation"]
        rows.append(test[test["even"]])
        if len(validation):
            best = validation.loc[validation.groupby("seed")["acc"].idxmax(), ["seed", "alpha"]]
            rows.append(test.merge(best).assign(method=f"{name}, tuned"))
    return pandas.concat(rows)[["method", "seed", "acc", "nll"]]
