"""Scores along the curve between IMM's networks."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ..data.stream import Task
from ..learner import Learner
from ..settings import check_choice
from .scores import score

if TYPE_CHECKING:
    import pandas

__all__ = ["alpha_curve"]


def alpha_curve(
    learner: Learner, tasks: Iterable[Task], alphas: Iterable[float] | None = None, score_on: str = "validation"
) -> "pandas.DataFrame":
    """Accuracy and NLL of each task at each alpha, with no retraining.

    Under mode-IMM with two tasks, this follows the ridgeline of appendix A of Lee et al. (2017).
    """
    import pandas

    check_choice("score_on", score_on, ["validation", "test"])
    parts = [(task, getattr(task, score_on)) for task in tasks]
    if any(part is None for _, part in parts):
        raise ValueError(
            "The tasks have no validation examples. Make the stream with validation=0.1, or pass score_on='test'."
        )
    rows = []
    for alpha in np.linspace(0, 1, 21).tolist() if alphas is None else alphas:
        merged = learner.retuned(alpha=alpha)
        predictors = {head: merged.predictor(head) for head in {task.head for task, _ in parts}}
        for task, part in parts:
            scored = score(predictors[task.head](part.x), part.y, task.scored, full=False)
            rows.append((alpha, task.name, scored.accuracy, scored.nll))
    return pandas.DataFrame(rows, columns=["alpha", "task", "accuracy", "nll"])
