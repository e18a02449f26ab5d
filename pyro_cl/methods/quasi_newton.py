"""L-BFGS on an ELBO whose noise is held fixed, which converges on a small model at any scale of data."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..effects.isolation import seeded
from ..elbo.terms import Terms
from .episode import Episode
from .loop import not_finite, progress_bar, report

__all__ = ["converge"]

_ROUND = 25
_TOLERANCE = 1e-4
"""In nats. Missing a Gaussian's mean by a tenth of its standard deviation costs 5e-3."""


def converge(parameters: Sequence[Tensor], evaluate: Callable[[], Terms], episode: Episode, iterations: int) -> None:
    """Minimise the loss of `evaluate` until it stops falling, in at most `iterations` steps."""
    seed = int(torch.randint(2**31, ()))

    def terms() -> Terms:
        with seeded(seed):
            return evaluate()

    first = terms().detach()
    if not first.loss.isfinite():
        raise not_finite(episode, first.blame())
    best, stalls = first.loss.item(), 0

    def closure() -> Tensor:
        optimizer.zero_grad()
        try:
            loss = terms().loss
            loss.backward()
            if loss.isfinite() and all(p.grad is None or p.grad.isfinite().all() for p in parameters):
                return loss
        except (torch.linalg.LinAlgError, ValueError):
            pass
        # The line search stepped out of range. A wall sends it back.
        optimizer.zero_grad()
        return torch.tensor(best + 10 * abs(best) + 1e3)

    def restart() -> torch.optim.LBFGS:
        options = {"max_iter": min(_ROUND, iterations), "max_eval": 3 * _ROUND, "tolerance_change": 1e-12}
        return torch.optim.LBFGS(parameters, line_search_fn="strong_wolfe", **options)  # type: ignore[arg-type]

    optimizer = restart()
    with progress_bar(episode, iterations) as bar:
        for _ in range(max(1, iterations // _ROUND)):
            optimizer.step(closure)
            reached = terms().detach()
            report([reached] * min(_ROUND, iterations), episode, bar)
            gain, best = best - reached.loss.item(), reached.loss.item()
            stalls = stalls + 1 if gain < _TOLERANCE else 0
            if stalls == 2:
                break
            if stalls:  # Stale curvature can stall a search far from the optimum.
                optimizer = restart()
    optimizer.zero_grad()
    if gain > 100 * _TOLERANCE:
        warnings.warn(
            f"Task {episode.number + 1} had not converged after {iterations} steps. Raise epochs, or rescale the data.",
            stacklevel=2,
        )
