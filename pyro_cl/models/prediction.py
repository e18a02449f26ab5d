"""A predictive distribution: the average of the likelihoods of several draws of the weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution

from ..distributions.constrained import quantiles
from ..distributions.gaussian import without_events
from ..distributions.mixture import MixtureDistribution

__all__ = ["ClassPrediction", "Prediction", "ValuePrediction", "average"]

Draws = Iterable[tuple[float, Distribution]]


def average(draws: Draws) -> "Prediction":
    """The prediction of weighted likelihoods. Their weights must add up to 1."""
    draws = ((weight, without_events(likelihood)) for weight, likelihood in draws if weight > 0)
    first = next(draws)
    if isinstance(first[1], Categorical | Bernoulli):
        return ClassPrediction.average(chain([first], draws), is_binary=isinstance(first[1], Bernoulli))
    return ValuePrediction([first, *draws])


class ClassPrediction:
    """Class probabilities and their uncertainty, in nats.

    Attributes:
        log_probs: classes last. A Bernoulli target counts as the two classes 0 and 1.
        expected_entropy: the average entropy of the single draws: the noise that more data would not remove.
        classes: the label that each class number stands for, if they are not the numbers themselves.
    """

    def __init__(self, log_probs: Tensor, expected_entropy: Tensor, is_binary: bool = False) -> None:
        self.log_probs, self.expected_entropy, self.is_binary = log_probs, expected_entropy, is_binary
        self.classes: Sequence[int | str] | None = None

    @classmethod
    def average(cls, draws: Draws, is_binary: bool) -> "ClassPrediction":
        """Sums as it goes, so that memory does not grow with the number of draws."""
        terms = _class_terms(draws, is_binary)
        log_probs, entropy = next(terms)
        for more_log_probs, more_entropy in terms:
            log_probs, entropy = torch.logaddexp(log_probs, more_log_probs), entropy + more_entropy
        return cls(log_probs.log_softmax(-1), entropy, is_binary)

    def shaped(self, shape: Sequence[int]) -> "ClassPrediction":
        """This prediction for targets that have `shape` in each row."""
        if not self.is_binary:
            return self
        full = (len(self.log_probs), *shape)
        return ClassPrediction(self.log_probs.reshape(*full, 2), self.expected_entropy.reshape(full), True)

    @property
    def probs(self) -> Tensor:
        """The probability of each class or, for a Bernoulli target, of a 1."""
        return self.log_probs[..., 1].exp() if self.is_binary else self.log_probs.exp()

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def stddev(self) -> Tensor:
        return (self.probs * (1 - self.probs)).sqrt()

    @property
    def mode(self) -> Tensor:
        """The number of the most probable class."""
        return self.log_probs.argmax(-1)

    @property
    def labels(self) -> list[int | str]:
        """The most probable class of each row, as the training data named it."""
        classes = self.classes or range(self.log_probs.shape[-1])  # Spare outputs have no label yet.
        return [classes[k] for k in self.log_probs[..., : len(classes)].argmax(-1).flatten().tolist()]

    @property
    def entropy(self) -> Tensor:
        return _entropy(self.log_probs)

    @property
    def mutual_information(self) -> Tensor:
        """The part of the entropy that comes from uncertainty about the weights."""
        return (self.entropy - self.expected_entropy).clamp(min=0)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.log_probs.gather(-1, y.long().reshape(*self.log_probs.shape[:-1], 1)).squeeze(-1)

    def __repr__(self) -> str:
        return f"ClassPrediction(probs of shape {tuple(self.probs.shape)})"


def _class_terms(draws: Draws, is_binary: bool) -> Iterator[tuple[Tensor, Tensor]]:
    for weight, likelihood in draws:
        logits = likelihood.logits  # type: ignore[attr-defined]
        log_probs = torch.nn.functional.logsigmoid(torch.stack([-logits, logits], -1)) if is_binary else logits
        yield log_probs + math.log(weight), weight * _entropy(log_probs)


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp(min=torch.finfo(log_probs.dtype).min)).sum(-1)


class ValuePrediction:
    """A numeric target's predictive distribution. Its spread includes the likelihood's own noise."""

    def __init__(
        self,
        draws: Sequence[tuple[float, Distribution]],
        shape: Sequence[int] | None = None,
        units: tuple[Tensor | float, Tensor | float] = (0.0, 1.0),
    ) -> None:
        self.draws, self.units = draws, units
        components = [likelihood for _, likelihood in draws]
        first = components[0].mean
        self.shape = first.shape if shape is None else torch.Size(shape)
        logits = torch.tensor([weight for weight, _ in draws]).to(first).log()
        batch = components[0].batch_shape
        self.mixture = MixtureDistribution(logits.view(-1, *[1] * len(batch)).expand(-1, *batch), components)

    def shaped(self, shape: Sequence[int]) -> "ValuePrediction":
        """This prediction for targets that have `shape` in each row."""
        return ValuePrediction(self.draws, (self.shape[0], *shape), self.units)

    def rescaled(self, offset: Tensor | float, scale: Tensor | float) -> "ValuePrediction":
        """The prediction of `offset + scale * target`."""
        return ValuePrediction(self.draws, self.shape, (offset, scale))

    @cached_property
    def mean(self) -> Tensor:
        return self.units[0] + self.units[1] * self.mixture.mean.reshape(self.shape)

    @cached_property
    def stddev(self) -> Tensor:
        return self.units[1] * self.mixture.stddev.reshape(self.shape)

    @property
    def variance(self) -> Tensor:
        return self.stddev.square()

    @property
    def epistemic_stddev(self) -> Tensor:
        """The part of the spread that comes from uncertainty about the weights."""
        deviations = (self.mixture.locs - self.mixture.mean).square().flatten(1)
        weights = self.mixture.weights.reshape(len(deviations), -1)[:, :1]
        return self.units[1] * (weights * deviations).sum(0).sqrt().reshape(self.shape)

    def interval(self, probability: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds this much of the distribution."""
        if not 0 < probability < 1:
            raise ValueError(f"probability must lie strictly between 0 and 1, not {probability}.")
        ends = quantiles(self.mixture, [(1 - probability) / 2, (1 + probability) / 2]).reshape(2, *self.shape)
        low, high = self.units[0] + self.units[1] * ends
        return low, high

    def log_prob(self, y: Tensor) -> Tensor:
        """The log density of each target on its own."""
        standard = (y.reshape(self.shape) - self.units[0]) / self.units[1]
        density = self.mixture.log_prob(standard.reshape(self.mixture.shape()))
        density = density if self.mixture.event_shape else density.reshape(self.shape)
        return density - torch.as_tensor(self.units[1]).to(density).log()

    def __repr__(self) -> str:
        return f"ValuePrediction(mean of shape {tuple(self.shape)})"


Prediction = ClassPrediction | ValuePrediction
