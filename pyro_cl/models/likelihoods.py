"""Likelihoods: callables from a network's outputs to the distribution of its targets."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..settings import check_choice, check_count, check_number

__all__ = ["LOG_NOISE_BASE", "NAMED", "Bernoulli", "Categorical", "Gaussian", "Likelihood", "Poisson", "as_likelihood"]

LOG_NOISE_BASE = math.log(1000)

Likelihood = Callable[[Tensor], Distribution]


class Categorical(nn.Module):
    """The outputs are logits, and the targets class numbers."""

    def forward(self, outputs: Tensor) -> Distribution:
        return _Softmax(outputs)


class _Softmax(dist.Categorical):
    """torch's own constructor normalises the logits in several operations, and this in one."""

    def __init__(self, outputs: Tensor) -> None:
        # Along the last dimension, a few classes would not fill the processor's vectors.
        classes = 0 if outputs.shape[-1] < 32 else -1
        self.logits = self._param = outputs.movedim(-1, classes).log_softmax(classes).movedim(classes, -1)
        self._num_events = outputs.shape[-1]
        Distribution.__init__(self, outputs.shape[:-1], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> dist.Categorical:
        return self if tuple(batch_shape) == self.batch_shape else _Softmax(self.logits.expand(*batch_shape, -1))


class Bernoulli(nn.Module):
    """Each output is the logit of a target that is 0 or 1."""

    def forward(self, outputs: Tensor) -> Distribution:
        return dist.Bernoulli(logits=outputs, validate_args=False)


class Poisson(nn.Module):
    """Each output is the log rate of a count."""

    def forward(self, outputs: Tensor) -> Distribution:
        return dist.Poisson(outputs.exp(), validate_args=False)


class Gaussian(nn.Module):
    """Each output is the mean of a target.

    Args:
        noise: the standard deviation. If unset it is learned, as `1000 ** noise_exponent`: the base lets
            it cross orders of magnitude at a weight's learning rate.
        outputs: how many outputs learn a noise of their own. By default they share one.
    """

    def __init__(self, noise: float | None = None, outputs: int = 1) -> None:
        super().__init__()
        check_number("noise", noise)
        check_count("outputs", outputs)
        self.noise, self.outputs = noise, outputs
        if noise is None:
            self.noise_exponent = nn.Parameter(torch.zeros(outputs))

    def forward(self, outputs: Tensor) -> Distribution:
        noise = self.noise or (LOG_NOISE_BASE * self.noise_exponent).exp()
        return dist.Normal(outputs, noise, validate_args=False)

    def extra_repr(self) -> str:
        return f"noise={self.noise}"


NAMED: dict[str, type[nn.Module]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
    "poisson": Poisson,
}


def as_likelihood(likelihood: str | Likelihood) -> Likelihood:
    """The likelihood of that name, or the callable itself."""
    if callable(likelihood):
        return likelihood
    check_choice("likelihood", likelihood, NAMED)
    return NAMED[likelihood]()
