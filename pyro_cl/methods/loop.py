"""The stochastic training loop that all methods share."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..elbo.terms import Terms
from .episode import Episode

__all__ = ["descend", "not_finite", "progress_bar", "report"]

_WINDOW = 25
"""Losses are read in windows of this many steps, because reading one makes a GPU wait."""


def descend(
    parameters: Iterable[Tensor],
    losses: Iterable[Tensor | Terms],
    episode: Episode,
    *,
    steps: int,
    lr: float,
    optimizer: str = "adam",
    schedule: str = "constant",
    rates: Mapping[Tensor, Tensor | float] | None = None,
) -> None:
    """Take a step down each of `losses`, which must be computed lazily.

    Args:
        losses: losses per example, or an ELBO's terms for the whole task.
        rates: factors on some parameters' learning rates. They scale the update: Adam undoes a scaled gradient.
    """
    parameters, rates = list(parameters), rates or {}
    uneven = {parameter: 1 - rate for parameter, rate in rates.items() if isinstance(rate, Tensor)}
    by_rate: dict[float, list[Tensor]] = {}
    for parameter in parameters:
        by_rate.setdefault(1.0 if parameter in uneven else float(rates.get(parameter, 1.0)), []).append(parameter)
    # A new optimiser for each task: old momentum would move weights that this task does not use.
    make: Callable[..., torch.optim.Optimizer] = torch.optim.Adam if optimizer == "adam" else torch.optim.SGD
    stepper = make([{"params": group} for group in by_rate.values()], lr=lr, fused=True)
    window: list[Any] = []
    # Freeing one large block tells glibc to keep a step's memory, instead of faulting it in again every step.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    with progress_bar(episode, steps) as bar:
        for step, loss in zip(itertools.count(), losses):
            decay = (1 + math.cos(math.pi * step / steps)) / 2 if schedule == "cosine" else 1.0
            for group, rate in zip(stepper.param_groups, by_rate, strict=True):
                group["lr"] = lr * rate * decay
            (loss.loss / episode.size if isinstance(loss, Terms) else loss).backward()
            before = [parameter.detach().clone() for parameter in uneven]
            stepper.step()
            for (parameter, held_back), old in zip(uneven.items(), before, strict=True):
                parameter.detach().lerp_(old, held_back)
            for parameter in parameters:
                parameter.grad = None
            window.append(loss.detach())
            if len(window) == _WINDOW or step + 1 == steps:
                report(window, episode, bar)
                window = []
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise not_finite(episode, "the gradient of the last step")


def progress_bar(episode: Episode, steps: int) -> tqdm:
    return tqdm(total=steps, desc=f"task {episode.number + 1}", unit="step", leave=False, disable=not episode.progress)


def report(window: Sequence[Any], episode: Episode, bar: tqdm) -> None:
    """Add the mean of some steps' losses to the episode's log, or refuse one that is not finite."""
    if isinstance(window[0], Terms):
        table = torch.stack([torch.stack([t.loss, t.log_likelihood, t.kl.to(t.loss)]) for t in window]) / episode.size
    else:
        table = torch.stack(list(window))[:, None]
    for loss, is_finite in zip(window, table[:, 0].isfinite().tolist(), strict=True):
        if not is_finite:
            raise not_finite(episode, loss.blame() if isinstance(loss, Terms) else "the likelihood of site 'obs'")
    row = dict(zip(["loss", "log_likelihood", "kl"], table.mean(0).tolist(), strict=False))
    episode.log.append({"step": (episode.log[-1]["step"] if episode.log else 0) + len(window)} | row)
    bar.set_postfix(loss=row["loss"], refresh=False)
    bar.update(len(window))


def not_finite(episode: Episode, cause: str) -> FloatingPointError:
    return FloatingPointError(
        f"The loss of task {episode.number + 1} is not finite, because of {cause}. Lower lr, or rescale the data."
    )
