"""The true Fisher information: per example, with labels from the model. Every method that needs one uses this."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution

from ..distributions.gaussian import without_events
from ..distributions.precision import Precision
from .gradients import ExampleGradients, Gradients

__all__ = ["MEASURING", "Chunk", "Curvature"]

MEASURING = ContextVar("measuring", default=False)
"""Set while curvature is measured, when a network must run as it predicts although gradients are on."""

FLOOR = [0.0]

Chunk = tuple[Callable[[Mapping[str, Tensor], Tensor], Distribution], int, Tensor | None]
"""A function from weights and row numbers to those rows' likelihood, how many rows there are, and any fixed labels."""


class Curvature:
    """The Fisher of some examples at the weights `values`, summed over the examples.

    Args:
        chunks: gives the examples. It is called once for each pass.
        smoothing: how much of a classifier's label distribution to replace with a uniform one. A sure
            classifier has next to no curvature, which would leave its logits free to drift.
    """

    def __init__(
        self, values: Mapping[str, Tensor], chunks: Callable[[], Iterable[Chunk]], smoothing: float = 0.0
    ) -> None:
        self.values, self.chunks, self.smoothing = values, chunks, smoothing

    def in_bases(self, precisions: Sequence[Precision]) -> list[Tensor]:
        """The Fisher's diagonal in the basis of each precision."""
        totals = [torch.zeros_like(precision.values) for precision in precisions]
        for number, gradients in self._gradients(precisions):
            totals[number] += gradients.squares(precisions[number].rows, precisions[number].columns)
        return [total.lerp(total.mean(0, keepdim=True), FLOOR[0]) for total in totals]

    def rebased(self, priors: Sequence[Precision], weight: float, widest: Sequence[int]) -> list[Precision]:
        """Each prior, projected into the eigenbasis of its own moments plus `weight` times these examples'.

        A side of block i that is longer than `widest[i]` stays diagonal.
        """
        turned = [i for i, prior in enumerate(priors) if min(prior.values.shape) <= widest[i] > 0]
        moments: dict[int, list[Any]] = {i: [None, None] for i in turned}
        for number, gradients in self._gradients([priors[i] for i in turned]) if turned else []:
            i = turned[number]
            for side, size in enumerate(priors[i].values.shape):
                if size <= widest[i]:
                    moment = weight * gradients.moment(side)
                    moments[i][side] = moment if moments[i][side] is None else moments[i][side] + moment
        return [prior.rebased(*moments[i]) if i in moments else prior for i, prior in enumerate(priors)]

    def _gradients(self, precisions: Sequence[Precision]) -> Iterator[tuple[int, Gradients]]:
        gradients = ExampleGradients(self.values, [precision.names for precision in precisions])
        for chunk in self.chunks():
            yield from gradients(_Scores(chunk, self.smoothing), chunk[1])


class _Scores:
    """Log likelihoods at labels that are drawn on the first call, which covers all rows, and then kept."""

    def __init__(self, chunk: Chunk, smoothing: float) -> None:
        self.likelihood, _, self.labels = chunk
        self.smoothing = smoothing
        self.signed: Tensor | None = None

    def __call__(self, values: Mapping[str, Tensor], rows: Tensor) -> Tensor:
        token = MEASURING.set(True)
        try:
            likelihood = without_events(self.likelihood(values, rows))
        finally:
            MEASURING.reset(token)
        if self.labels is None and isinstance(likelihood, Categorical):
            self.signed = self._signed(likelihood.probs.detach()) if self.signed is None else self.signed
            return (self.signed[rows] * likelihood.logits).flatten(1).sum(1)
        self.labels = likelihood.sample() if self.labels is None else self.labels
        return likelihood.log_prob(self.labels[rows].view(likelihood.batch_shape + likelihood.event_shape))

    def _signed(self, probs: Tensor) -> Tensor:
        """Every label at once, weighted by +-sqrt(p). Its square has the mean of one drawn label's, but
        it does not hang on drawing a rare label."""
        probs = probs.lerp(torch.full_like(probs, 1 / probs.shape[-1]), self.smoothing)
        signed = probs.sqrt() * (2 * (torch.rand_like(probs) < 0.5) - 1)
        return signed - probs * signed.sum(-1, keepdim=True)
