"""The stochastic training loop that all methods share."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..elbo.terms import Terms
from ..replay.replayed import LEAST_REPLAYED
from .episode import Episode
from .stepper import Stepper

__all__ = ["descend", "not_finite", "progress_bar", "report"]

_WINDOW = 25
"""Losses are read in windows of this many steps, because reading one makes a GPU wait."""


def descend(
    parameters: Iterable[Tensor],
    loss: Callable[..., Tensor | Terms],
    batches: Iterable[Sequence[Tensor]],
    episode: Episode,
    *,
    steps: int,
    lr: float,
    optimizer: str = "adam",
    schedule: str = "constant",
    rates: Mapping[Tensor, Tensor] | None = None,
    foreign: Any = None,
    compiled: bool = False,
) -> None:
    """Take a step down the loss of each of `batches`.

    Args:
        loss, rates: as for `Stepper`.
        foreign: whatever brings users' code into `loss`. If it is given, steps are replayed where they can be.
    """
    parameters = list(parameters)
    replay = {"foreign": foreign, "compiled": compiled} if foreign is not None and steps >= LEAST_REPLAYED else None
    stepper = Stepper(loss, parameters, episode.size, optimizer, rates or {}, replay)
    window: list[Any] = []
    # Freeing one large block tells glibc to keep a step's memory, instead of faulting it in again every step.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    with progress_bar(episode, steps) as bar:
        for step, batch in enumerate(batches):
            decay = (1 + math.cos(math.pi * step / steps)) / 2 if schedule == "cosine" else 1.0
            is_logged = len(window) + 1 == _WINDOW or step + 1 == steps
            window.append(stepper(batch, lr * decay, with_kl=is_logged))
            if is_logged:
                report(window, episode, bar)
                window = []
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise not_finite(episode, "the gradient of the last step")


def progress_bar(episode: Episode, steps: int) -> tqdm:
    return tqdm(total=steps, desc=f"task {episode.number + 1}", unit="step", leave=False, disable=not episode.progress)


def report(window: Sequence[Any], episode: Episode, bar: tqdm) -> None:
    """Add the mean of some steps' losses to the episode's log, or refuse one that is not finite.

    The KL is the last step's: no other step works out its value.
    """
    if isinstance(window[0], Terms):
        fits = torch.stack([terms.log_likelihood for terms in window])
        kl = window[-1].kl.to(fits).expand_as(fits)
        table = torch.stack([window[-1].kl_weight * kl - fits, fits, kl], 1) / episode.size
    else:
        table = torch.stack(list(window))[:, None]
    if not table[:, 0].isfinite().all():
        raise not_finite(episode, _blame(window))
    row = dict(zip(["loss", "log_likelihood", "kl"], table.mean(0).tolist(), strict=False))
    episode.log.append({"step": (episode.log[-1]["step"] if episode.log else 0) + len(window)} | row)
    bar.set_postfix(loss=row["loss"], refresh=False)
    bar.update(len(window))


def _blame(window: Sequence[Any]) -> str:
    if not isinstance(window[0], Terms):
        return "the likelihood of site 'obs'"
    return next(terms for terms in window if not terms.loss.isfinite()).blame()


def not_finite(episode: Episode, cause: str) -> FloatingPointError:
    return FloatingPointError(
        f"The loss of task {episode.number + 1} is not finite, because of {cause}. Lower lr, or rescale the data."
    )
