"""The true Fisher information: per example, with labels from the model. Every method that needs one uses this."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Categorical, Distribution

from ..distributions.gaussian import without_events
from ..distributions.precision import Precision
from .calls import Call, count_rows, select_rows
from .gradients import ExampleGradients, Gradients
from .site import Site
from .substitution import Substitution
from .survey import is_data

__all__ = ["MEASURING", "Chunk", "Curvature", "model_chunk"]

MEASURING = ContextVar("measuring", default=False)
"""Set while curvature is measured, when a network must run as it predicts although gradients are on."""

Chunk = tuple[Callable[[Mapping[str, Tensor], Tensor], Distribution], int, Tensor | None]
"""A function from weights and row numbers to those rows' likelihood, how many rows there are, and any fixed labels."""


def model_chunk(model: Callable[..., Any], sites: Mapping[str, Site], call: Call) -> Chunk:
    """The rows of one call of a Pyro model."""

    def likelihood(values: Mapping[str, Tensor], rows: Tensor) -> Distribution:
        args, kwargs = select_rows(call, rows)
        with poutine.block(), Substitution(sites, values) as run:
            model(*args, **kwargs)
        messages = [*run.others.values(), *filter(is_data, run.observations.values())]
        if len(messages) != 1:
            raise ValueError("Curvature needs a model with one observed site, and the sites of the guide's task.")
        return messages[0]["fn"]

    return likelihood, count_rows(call), None


class Curvature:
    """The Fisher of some examples at the weights `values`, summed over the examples.

    Args:
        chunks: gives the examples. It is called once for each pass.
        smoothing: the share of a classifier's label distribution that is made uniform, and of each layer's
            curvature that is spread evenly over its units. The plain Fisher is blind to the logits of a sure
            classifier and to units that are switched off, and a later task drifts along just those.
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
        return [total.lerp(total.mean(0, keepdim=True), self.smoothing) for total in totals]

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
