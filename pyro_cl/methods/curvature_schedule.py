"""When VCL measures curvature: now and then while it fits a task, and once more at the end."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..effects.calls import Call
from ..guides.guide import Guide
from ..guides.kronecker import Rotated
from ..guides.natural import takes_curvature
from .episode import Episode

__all__ = ["CurvatureSchedule"]

_STEPS_BETWEEN, _ROWS_WHILE_FITTING, _ROWS_AT_THE_END = 25, 256, 30_000
_LEAST_ROWS, _ROWS_PER_STEP = 5_000, 128
"""A short fit gets a short last pass, which would otherwise cost more than its steps."""


class CurvatureSchedule:
    """With `throughout`, scales follow the curvature and take no gradient steps."""

    def __init__(self, guide: Guide, episode: Episode, weight: float, smoothing: float, throughout: bool) -> None:
        self.episode, self.throughout = episode, throughout
        self.weight, self.smoothing, self.rows = weight, smoothing, _LEAST_ROWS
        self.variances = guide.natural_variances(takes_curvature if throughout else lambda m: isinstance(m, Rotated))
        for scale in self.variances.scales() if throughout else []:
            scale.requires_grad_(False)

    def before_step(self, guide: Guide, step: int) -> None:
        self.rows = max(self.rows, _ROWS_PER_STEP * step)
        if self.throughout and step % _STEPS_BETWEEN == 0:
            chunks = self.episode.chunks(_ROWS_WHILE_FITTING)
            self.variances.follow(lambda: self._calls(chunks), self._weight_of(chunks), self.smoothing)

    def after_task(self, guide: Guide) -> None:
        chunks = self.episode.chunks(min(_ROWS_AT_THE_END, self.rows))
        self.variances.consolidate(lambda: self._calls(chunks), self._weight_of(chunks), self.smoothing)
        guide.needs_curvature = False

    def _calls(self, chunks: Sequence[Tensor]) -> Iterator[Call]:
        return ((self.episode.examples.batch(rows), {"head": self.episode.head}) for rows in chunks)

    def _weight_of(self, chunks: Sequence[Tensor]) -> float:
        return self.weight * self.episode.size / sum(map(len, chunks))
