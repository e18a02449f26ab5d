"""A finite mixture with the relaxed draws of Phan et al. (2022), Algorithm 1."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints
from torch.distributions.utils import lazy_property

from .diagonal import DiagonalNormal, blended, weighted_sum
from .gaussian import is_elementwise, value_shape
from .noise import gumbel_noise

__all__ = ["ComponentMoments", "MixtureDistribution"]


class ComponentMoments:
    """For a distribution that has `components`."""

    components: Any

    @property
    def locs(self) -> Tensor:
        """The components' means, stacked."""
        return torch.stack([component.mean for component in self.components])

    @property
    def scales(self) -> Tensor:
        """The components' standard deviations, stacked."""
        return torch.stack([component.stddev for component in self.components])


class MixtureDistribution(ComponentMoments, dist.TorchDistribution):
    """q = sum_k pi_k q_k. Only `rsample` is relaxed: everything else describes the true mixture.

    Args:
        logits: `(K,)` for one gate over the whole value, or `(K, *shape)` for a gate per coordinate.
        components: K distributions of one shape, or one Normal that has them stacked along its first dimension.
        temperature: that of the relaxed gate.
        estimator: how training treats the gate: "relaxed", "straight-through" or "exact".
        shared: whether the gate is the one that all shared mixtures of a `Joint` have in common.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(
        self,
        logits: Tensor,
        components: Sequence[Distribution] | Normal,
        temperature: Tensor | float = 1.0,
        estimator: str = "relaxed",
        shared: bool = False,
    ) -> None:
        self.logits, self.count, self._given = logits, len(logits), components
        self.temperature, self.estimator, self.shared = temperature, estimator, shared
        shape = components.batch_shape[1:] if isinstance(components, Normal) else value_shape(components[0])
        gated = logits.dim() - 1
        super().__init__(shape[:gated], shape[gated:], validate_args=False)

    def replace(self, **changes: Any) -> "MixtureDistribution":
        fields = {name: getattr(self, name) for name in ("logits", "temperature", "estimator", "shared")}
        fields["components"] = self._given
        return MixtureDistribution(**fields | changes)

    @lazy_property
    def components(self) -> tuple[Distribution, ...]:
        if not isinstance(self._given, Normal):
            return tuple(self._given)
        return tuple(
            DiagonalNormal(loc, variance=v) for loc, v in zip(self._given.loc, self._given.variance, strict=True)
        )

    @lazy_property
    def stacked(self) -> Normal | None:
        """Diagonal Gaussian components as one Normal, so that an operation covers all of them."""
        if isinstance(self._given, Normal):
            return self._given
        if not all(isinstance(component, Normal) for component in self._given):
            return None
        return DiagonalNormal(self.locs, variance=torch.stack([component.variance for component in self._given]))

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    @lazy_property
    def log_weights(self) -> Tensor:
        return self.logits.log_softmax(0)

    @lazy_property
    def weights(self) -> Tensor:
        return self.log_weights.exp()

    @property
    def mean(self) -> Tensor:
        return self._blend(self.weights, self.locs)

    @property
    def variance(self) -> Tensor:
        return self._blend(self.weights, self.scales.square() + (self.locs - self.mean).square())

    def draw_gate(self, sample_shape: Sequence[int] = (), hard: bool = False) -> Tensor:
        """A Gumbel-softmax draw, components first. A hard one is one-hot, with the relaxed gradient."""
        temperature, logits = torch.as_tensor(self.temperature, device=self.logits.device), self.logits.float()
        if sample_shape:
            relaxed = dist.RelaxedOneHotCategorical(temperature, logits=logits.movedim(0, -1), validate_args=False)
            gate = relaxed.rsample(torch.Size(sample_shape)).movedim(-1, 0).to(self.logits.dtype)
        else:  # A step's one draw is the same, in a third of the operations and with the components kept first.
            gate = ((gumbel_noise(logits) + logits) / temperature).softmax(0).to(self.logits.dtype)
        if hard:
            gate = torch.zeros_like(gate).scatter(0, gate.argmax(0, keepdim=True), 1.0) + (gate - gate.detach())
        return gate

    def given(self, gate: Tensor) -> Normal:
        """Algorithm 1's draw given its gate y, which is exactly N(sum y_k mu_k, sum y_k^2 sigma_k^2)."""
        assert self.stacked is not None
        if gate.shape == self.stacked.batch_shape:
            return blended(gate, self.stacked)
        variance = self._blend(gate * gate, self.stacked.variance)
        return DiagonalNormal(self._blend(gate, self.stacked.loc), variance=variance)

    def _blend(self, gate: Tensor, values: Tensor | list[Tensor]) -> Tensor:
        """sum_k gate[k] values[k]"""
        values = values if isinstance(values, Tensor) else torch.stack(values)
        if gate.dim() == 1:
            return weighted_sum(gate, values)
        gate = gate.view(gate.shape + (1,) * self.event_dim)
        depth = max(gate.dim(), values.dim())
        gate, values = (
            t if t.dim() == depth else t.view(self.count, *[1] * (depth - t.dim()), *t.shape[1:])
            for t in (gate, values)
        )
        return (gate * values).sum(0)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        gate = self.draw_gate(sample_shape, hard=self.estimator != "relaxed")
        if self.stacked is not None:
            return self.given(gate).rsample()
        return self.sample_given(gate, sample_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            gate = self.draw_gate(sample_shape, hard=True)
            return self._blend(gate, [part.sample(torch.Size(sample_shape)).to(gate) for part in self.components])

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
