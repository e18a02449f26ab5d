"""L-BFGS on an ELBO whose noise is held fixed, which converges on a small model at any scale of data."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from ..effects.isolation import seeded
from ..elbo.terms import Terms
from ..replay.replayed import Replayed
from .episode import Episode
from .loop import not_finite, progress_bar, report

__all__ = ["converge"]

_ROUND, _PROBES = 60, 3
_TOLERANCE = 1e-4
"""In nats. Missing a Gaussian's mean by a tenth of its standard deviation costs 5e-3."""
_ROUNDING = 3e-6
"""The share of a float32 loss below which a change in it may be rounding alone."""


def converge(
    parameters: Sequence[Tensor], evaluate: Callable[[], Terms], episode: Episode, iterations: int, foreign: Any
) -> None:
    """Minimise the loss of `evaluate` until it stops falling, in at most `iterations` steps.

    `foreign` is as for `loop.descend`.
    """
    objective = _Objective([parameter for parameter in parameters if parameter.numel()], evaluate, foreign)
    if not (first := objective.terms()).loss.isfinite():
        raise not_finite(episode, first.blame())
    point = objective.point()
    units, gain = np.full_like(point, 0.1), np.inf
    with progress_bar(episode, iterations) as bar:
        while iterations > 0 and gain > _TOLERANCE:
            point, units, gain, steps = _round(objective, point, units, min(_ROUND, iterations))
            iterations -= steps
            objective.move_to(point)
            report([objective.terms().detach()] * steps, episode, bar)
    if gain > 100 * _TOLERANCE:
        warnings.warn(f"Task {episode.number + 1} has not converged. Raise epochs, or rescale the data.", stacklevel=2)


class _Objective:
    """The loss and its gradient as a function of one flat vector."""

    def __init__(self, parameters: Sequence[Tensor], evaluate: Callable[[], Terms], foreign: Any) -> None:
        self.parameters, self.evaluate = parameters, evaluate
        self.slope = self._slope if foreign is None else Replayed(self._slope, parameters, foreign)
        self.seed = int(torch.randint(2**31, ()))

    def terms(self) -> Terms:
        with seeded(self.seed):
            return self.evaluate()

    def point(self) -> np.ndarray:
        return _flat(self.parameters).cpu().numpy()

    def move_to(self, point: np.ndarray) -> None:
        parts = torch.from_numpy(point).split([parameter.numel() for parameter in self.parameters])
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.detach().copy_(part.view_as(parameter))

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray] | None:
        """`None` where the point is out of range."""
        self.move_to(point)
        try:
            with seeded(self.seed):
                loss, gradient = (part.cpu().numpy() for part in self.slope().values())
        except (torch.linalg.LinAlgError, ValueError):
            return None
        return (float(loss), gradient) if np.isfinite(loss) and np.isfinite(gradient).all() else None

    def _slope(self) -> dict[str, Tensor]:
        loss = self.evaluate().loss
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return {"loss": loss.detach().double(), "gradient": _flat(gradients)}


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def _round(
    objective: _Objective, start: np.ndarray, units: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray, float, int]:
    """Some steps from `start`. Gives the new point, the units that it used, the fall in loss and the steps taken."""
    if (here := objective(start)) is None:
        raise FloatingPointError(
            "The gradient of the loss is not finite. Rescale the data, or look for a NaN in the model."
        )
    level, slope = here
    units = _equilibrated(objective, start, slope, units)

    def change(offset: np.ndarray) -> tuple[float, np.ndarray]:
        if (there := objective(start + units * offset)) is None:
            return 10 * abs(level) + 1e3, np.zeros_like(offset)  # a wall, which sends the line search back
        rise, integral = there[0] - level, (there[1] + slope) @ (units * offset) / 2
        # Where rounding hides a change in the loss, the gradients still show it.
        return integral if abs(rise - integral) < _ROUNDING * abs(level) else rise, units * there[1]

    options = {"maxiter": steps, "maxcor": 40, "ftol": 0.0, "gtol": 1e-4}
    found = optimize.minimize(change, np.zeros_like(start), jac=True, method="L-BFGS-B", options=options)
    return start + units * found.x, units, -found.fun, max(1, found.nit)


def _equilibrated(objective: _Objective, point: np.ndarray, slope: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Units in which each coordinate has a curvature nearer 1, from how the gradient answers random nudges."""
    nudges = 0.1 * np.random.choice([-1.0, 1.0], (_PROBES, len(point)))
    answers = [units * (there[1] - slope) / 0.1 for nudge in nudges if (there := objective(point + units * nudge))]
    if not answers:
        return units / 10
    curvature = np.sqrt(np.mean(np.square(answers), 0))
    return np.where(curvature > 0, units / np.sqrt(curvature.clip(min=1e-2)), units)
