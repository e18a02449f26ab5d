"""A Gaussian likelihood's noise, from rows that the network does not train on.

A network's own residuals are too small, the more so under a tempered posterior, and would make every
predictive interval too narrow.
"""

from typing import Any

import torch

from ..guides.guide import Guide
from ..models.likelihoods import LOG_NOISE_BASE
from ..models.net import BayesianNet
from ..models.network import NOISE
from .episode import Episode
from .point import likelihood_at
from .predictive import mean_branches
from .state import State

__all__ = ["HeldOutNoise"]

_SHARE, _MOST_ROWS, _LEAST_TASK, _STEPS_BETWEEN = 0.15, 1000, 20, 25


class HeldOutNoise:
    """Keeps the model's noise at the root mean square of the held-out residuals of all tasks so far.

    Attributes:
        episode: the task without its held-out rows. A tiny task holds none out, and reuses its own.
    """

    def __init__(self, model: BayesianNet, state: State, episode: Episode) -> None:
        self.model, self.earlier = model, state.get("residuals", {"squares": 0.0, "rows": 0})
        count = min(_MOST_ROWS, round(_SHARE * episode.size)) if episode.size >= _LEAST_TASK else 0
        held, self.episode = episode.holding_out(count)
        self.x, self.y = (held if count else episode.examples).batch(slice(None))
        self.residuals = self.earlier

    def before_step(self, guide: Guide, step: int) -> None:
        if step % _STEPS_BETWEEN == 0:
            self.after_task(guide)

    @torch.no_grad()
    def after_task(self, guide: Guide) -> None:
        model, noise = self.model, self.model.values[NOISE]
        branches = mean_branches(guide.joint())
        mean: Any = sum(
            w * likelihood_at(model, model.values | means, self.x, self.episode.head).mean for w, means in branches
        )
        errors = (mean - self.y.view_as(mean)).reshape(len(self.y), -1, len(noise))
        squares, rows = (self.earlier["squares"] + errors.square().mean(1).sum(0), self.earlier["rows"] + len(self.y))
        self.residuals = {"squares": squares, "rows": rows}
        noise.copy_((squares / rows).clamp(min=1e-12).log() / (2 * LOG_NOISE_BASE))
