"""A finite mixture with the relaxed draws of Phan et al. (2022), Algorithm 1."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints
from torch.distributions.utils import lazy_property

from .diagonal import DiagonalNormal, blend
from .gaussian import is_elementwise, value_shape

__all__ = ["MixtureDistribution"]


class MixtureDistribution(dist.TorchDistribution):
    """q = sum_k pi_k q_k. Only `rsample` is relaxed: everything else describes the true mixture.

    Args:
        logits: `(K,)` for one gate over the whole value, or `(K, *shape)` for a gate per coordinate.
        components: K distributions of one shape.
        temperature: that of the relaxed gate.
        estimator: how training treats the gate: "relaxed", "straight-through" or "exact".
        shared: whether the gate is the one that all shared mixtures of a `Joint` have in common.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(
        self,
        logits: Tensor,
        components: Sequence[Distribution],
        temperature: Tensor | float = 1.0,
        estimator: str = "relaxed",
        shared: bool = False,
    ) -> None:
        self.logits, self.components = logits, tuple(components)
        self.temperature, self.estimator, self.shared = temperature, estimator, shared
        shape = value_shape(components[0])
        gated = logits.dim() - 1
        super().__init__(shape[:gated], shape[gated:], validate_args=False)

    def replace(self, **changes: Any) -> "MixtureDistribution":
        names = ("logits", "components", "temperature", "estimator", "shared")
        return MixtureDistribution(**{name: getattr(self, name) for name in names} | changes)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    @lazy_property
    def log_weights(self) -> Tensor:
        return self.logits.log_softmax(0)

    @property
    def weights(self) -> Tensor:
        return self.log_weights.exp()

    @property
    def locs(self) -> Tensor:
        """The components' means, stacked."""
        return torch.stack([component.mean for component in self.components])

    @property
    def scales(self) -> Tensor:
        """The components' standard deviations, stacked."""
        return torch.stack([component.stddev for component in self.components])

    @property
    def mean(self) -> Tensor:
        return self._blend(self.weights, self.locs)

    @property
    def variance(self) -> Tensor:
        return self._blend(self.weights, self.scales.square() + (self.locs - self.mean).square())

    def draw_gate(self, sample_shape: Sequence[int] = (), hard: bool = False) -> Tensor:
        """A Gumbel-softmax draw, components first. A hard one is one-hot, with the relaxed gradient."""
        temperature = torch.as_tensor(self.temperature, device=self.logits.device)
        logits = self.logits.movedim(0, -1).float()
        relaxed = dist.RelaxedOneHotCategorical(temperature, logits=logits, validate_args=False)
        gate = relaxed.rsample(torch.Size(sample_shape)).movedim(-1, 0).to(self.logits.dtype)
        if hard:
            gate = torch.zeros_like(gate).scatter(0, gate.argmax(0, keepdim=True), 1.0) + (gate - gate.detach())
        return gate

    def given(self, gate: Tensor) -> Normal:
        """Algorithm 1's draw given its gate y, which is exactly N(sum y_k mu_k, sum y_k^2 sigma_k^2)."""
        loc = self._blend(gate, [component.mean for component in self.components])
        variance = self._blend(gate.square(), [component.variance for component in self.components])
        return DiagonalNormal(loc, variance=variance)

    def _blend(self, gate: Tensor, values: Tensor | Sequence[Tensor]) -> Tensor:
        if gate.dim() == 1:
            return blend(gate, list(values))
        weights = gate.view(gate.shape + (1,) * self.event_dim).unbind(0)
        total = weights[0] * values[0]
        for weight, value in zip(weights[1:], values[1:], strict=True):
            total = torch.addcmul(total, weight, value)
        return total

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        gate = self.draw_gate(sample_shape, hard=self.estimator != "relaxed")
        if isinstance(self.components[0], Normal):
            return self.given(gate).rsample()
        return self.sample_given(gate, sample_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self.sample_given(self.draw_gate(sample_shape, hard=True), sample_shape)

    def sample_given(self, gate: Tensor, sample_shape: Sequence[int]) -> Tensor:
        return self._blend(gate, [part.rsample(torch.Size(sample_shape)) for part in self.components])

    def __call__(self, sample_shape: Sequence[int] = ()) -> Tensor:
        # `pyro.sample` calls this, and would otherwise take relaxed draws for draws from the mixture.
        return self.sample(sample_shape)

    def component_log_probs(self, value: Tensor) -> Tensor:
        """log q_k(value) for each gate, components first."""
        summed = self.event_dim - len(self.components[0].event_shape)
        stacked = torch.stack([component.log_prob(value) for component in self.components])
        return stacked.flatten(-summed).sum(-1) if summed else stacked

    def mix(self, log_probs: Tensor) -> Tensor:
        """log sum_k pi_k exp(log_probs[k])."""
        padding = (1,) * (log_probs.dim() - self.logits.dim())
        return (log_probs + self.log_weights.reshape(-1, *padding, *self.batch_shape)).logsumexp(0)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.mix(self.component_log_probs(value))

    def cdf(self, value: Tensor) -> Tensor:
        """Each coordinate's own distribution function."""
        return self._blend(self.weights, [part.cdf(value) for part in self._coordinates()])

    def icdf(self, value: Tensor) -> Tensor:
        """Each coordinate's own quantile, by bisection between the components' quantiles."""
        low, high = torch.stack([part.icdf(value) for part in self._coordinates()]).aminmax(dim=0)
        for _ in range(50):
            middle = (low + high) / 2
            below = self.cdf(middle) < value
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return (low + high) / 2

    def _coordinates(self) -> list[Distribution]:
        return [part if is_elementwise(part) else Normal(part.mean, part.stddev) for part in self.components]

    def __repr__(self) -> str:
        return f"MixtureDistribution({len(self.components)} components, shape {tuple(self.shape())})"
