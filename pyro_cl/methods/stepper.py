"""One optimiser step after another, replayed where the loss allows it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..elbo.terms import Terms
from ..replay.replayed import Replayed

__all__ = ["Stepper"]

_FIT = "fit"


class Stepper:
    """A new one for each task: old momentum would move weights that the task does not use.

    Args:
        loss: from a batch's tensors to a loss per example, or to an ELBO's terms for a task of `size` examples.
        rates: factors on some parameters' learning rates. They scale the update: Adam undoes a scaled gradient.
        replay: `foreign` and `compiled`, as for `Replayed`, or `None` to run every step in full.
    """

    def __init__(
        self,
        loss: Callable[..., Tensor | Terms],
        parameters: Sequence[Tensor],
        size: int,
        optimizer: str,
        rates: Mapping[Tensor, Tensor],
        replay: Mapping[str, Any] | None,
    ) -> None:
        self.lr = torch.ones((), device=parameters[0].device)
        make: Callable[..., torch.optim.Optimizer] = torch.optim.Adam if optimizer == "adam" else torch.optim.SGD
        held_back = {parameter: 1 - rate for parameter, rate in rates.items()}
        self.step = _Step(loss, parameters, size, make(parameters, lr=self.lr, fused=True), held_back)
        self.replayed = replay and Replayed(self.step, [*parameters, self.lr], **replay)

    def __call__(self, batch: Sequence[Tensor], lr: float, with_kl: bool) -> Tensor | Terms:
        """The loss before the step. Without `with_kl` it may lack the KL, whose value no gradient needs."""
        self.lr.fill_(lr)
        results = self.replayed(*batch, wanted=None if with_kl else (_FIT,)) if self.replayed else self.step(*batch)
        if self.step.terms is None:
            return results[_FIT]
        divergences = {key[0]: term for key, term in results.items() if key != _FIT}
        return replace(self.step.terms, log_likelihood=results[_FIT], divergences=divergences)


@dataclass
class _Step:
    """One step in full. It stands apart so that no cycle keeps the optimiser's memory after the task."""

    loss: Callable[..., Tensor | Terms]
    parameters: Sequence[Tensor]
    size: int
    optimizer: torch.optim.Optimizer
    held_back: Mapping[Tensor, Tensor]
    terms: Terms | None = None

    def __call__(self, *batch: Tensor) -> dict[Any, Tensor]:
        loss = self.loss(*batch)
        results: dict[Any, Tensor]
        if isinstance(loss, Terms):
            self.terms = loss.detach()
            results = {_FIT: self.terms.log_likelihood} | {(name,): kl for name, kl in self.terms.divergences.items()}
            loss = loss.loss / self.size
        else:
            results = {_FIT: loss.detach()}
        gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            # A fused optimiser reads both in the order of their memory.
            is_alike = gradient is None or gradient.stride() == parameter.stride()
            parameter.grad = gradient if is_alike else torch.empty_like(parameter).copy_(gradient)
        before = [parameter.detach().clone() for parameter in self.held_back]
        self.optimizer.step()
        for (parameter, held_back), old in zip(self.held_back.items(), before, strict=True):
            parameter.detach().lerp_(old, held_back)
        for parameter in self.parameters:
            parameter.grad = None
        return results
