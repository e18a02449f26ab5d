"""The outcome of one method on one stream with one seed."""

import json
import math
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..checkpoint import write_atomically
from ..settings import as_plain
from .scores import calibration_error

if TYPE_CHECKING:
    import pandas

__all__ = ["METRICS", "Result"]

METRICS = "acc", "bwt", "forward_transfer", "forgetting", "nll", "calibration_error", "coverage"
_FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Scores as fractions. In regression, R^2 takes the place of accuracy throughout.

    Attributes:
        accuracy_matrix: R, where R[t, i] is the accuracy on task i after learning task t.
        untrained: the accuracy on each task before any training.
        nll: the final negative log likelihood per example, averaged over tasks.
        bins: the final predictions of all tasks in 15 bins: count, sum of confidence, number right.
        coverage: in regression, the final fraction of targets inside their 90% interval.
        parameters: how many numbers the final state holds.
        config: the model, method, stream, seed and versions, and each task's resolved settings.
        logs: each task's losses per example, over its steps.
    """

    accuracy_matrix: np.ndarray
    untrained: np.ndarray
    nll: float
    bins: np.ndarray | None
    coverage: float | None
    scenario: str
    tasks: list[str]
    parameters: int
    seconds: float
    config: dict[str, Any]
    logs: list[list[dict[str, float]]]

    @property
    def acc(self) -> float:
        """mean_i R[T, i]"""
        return float(self.accuracy_matrix[-1].mean())

    @property
    def bwt(self) -> float:
        """Backward transfer: mean_{i<T} R[T, i] - R[i, i]"""
        return _mean((self.accuracy_matrix[-1] - self.accuracy_matrix.diagonal())[:-1])

    @property
    def forgetting(self) -> float:
        """mean_{i<T} max_{i<=t<T} R[t, i] - R[T, i]"""
        matrix = self.accuracy_matrix
        return _mean([matrix[i:-1, i].max() - matrix[-1, i] for i in range(len(matrix) - 1)])

    @property
    def forward_transfer(self) -> float:
        """mean_{i>1} R[i-1, i] - untrained[i]"""
        return _mean(self.accuracy_matrix.diagonal(1) - self.untrained[1:])

    @property
    def calibration_error(self) -> float | None:
        return None if self.bins is None else calibration_error(self.bins)

    def metrics(self) -> dict[str, float]:
        """Every summary figure that applies."""
        return {name: value for name in METRICS if (value := getattr(self, name)) is not None}

    def table(self) -> "pandas.DataFrame":
        """R, with a row for each task learned."""
        import pandas

        return pandas.DataFrame(self.accuracy_matrix, pandas.Index(self.tasks, name="after"), self.tasks)

    def plot(self, ax: Any = None) -> Any:
        """Each task's accuracy from the time that it is learned, and their mean."""
        from .plots import accuracy

        return accuracy(self, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        content = {"format": _FORMAT} | self.metrics() | {f.name: getattr(self, f.name) for f in fields(self)}
        strict = json.loads(json.dumps(as_plain(content)), parse_constant=lambda _: None)  # JSON has no NaN
        write_atomically(Path(path), json.dumps(strict, indent=1).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Result":
        try:
            content = json.loads(Path(path).read_bytes())
            if content["format"] > _FORMAT:
                raise ValueError("it has a newer format, so upgrade pyro-cl")
            values = {f.name: content[f.name] for f in fields(cls)}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a result that this pyro-cl can read: {error}.") from error
        for name in ("accuracy_matrix", "untrained", "bins"):
            values[name] = None if values[name] is None else np.array(values[name], dtype=float)
        values["nll"] = math.inf if values["nll"] is None else values["nll"]
        return cls(**values)

    def __repr__(self) -> str:
        figures = ", ".join(f"{name} {value:.4f}" for name, value in self.metrics().items())
        return f"Result({self.scenario}: {figures})"

    def _repr_html_(self) -> str:
        import html

        return f"<p>{html.escape(repr(self))}</p>{self.table().to_html(float_format='{:.3f}'.format)}"


def _mean(values: Any) -> float:
    """A single task has had no chance to transfer or forget, so the mean over none is 0."""
    return float(np.mean(values)) if len(values) else 0.0
