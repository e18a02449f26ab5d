"""A distribution over named sites: a product of factors, some of which may share a gate."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution

from .diagonal import DiagonalNormal
from .gaussian import balanced_draws, is_elementwise, value_shape
from .marginal import marginal
from .mixture import MixtureDistribution

__all__ = ["MOST_BRANCHES", "Factor", "Joint"]

MOST_BRANCHES = 64
"""The most combinations of components that an exact sum over gates goes through."""


@dataclass(frozen=True, eq=False)
class Factor:
    """One distribution over the values of some sites, flattened and joined in the order of `shapes`."""

    shapes: Mapping[str, torch.Size]
    distribution: Distribution

    @property
    def mixture(self) -> MixtureDistribution | None:
        return self.distribution if isinstance(self.distribution, MixtureDistribution) else None

    def component(self, index: int) -> "Factor":
        """This factor once its gate has chosen `index`. A factor with no gate is its own component."""
        return Factor(self.shapes, self.mixture.components[index]) if self.mixture else self

    def split(self, value: Tensor) -> dict[str, Tensor]:
        """A draw of the distribution, by site."""
        lead = value.shape[: value.dim() - len(value_shape(self.distribution))]
        if len(self.shapes) == 1:
            return {name: value.reshape(lead + shape) for name, shape in self.shapes.items()}
        parts = value.reshape(*lead, -1).split([shape.numel() for shape in self.shapes.values()], -1)
        return {name: part.reshape(lead + self.shapes[name]) for name, part in zip(self.shapes, parts, strict=True)}

    def join(self, values: Mapping[str, Tensor]) -> Tensor:
        """Undo `split` for values with one leading dimension, which may be 1 for some of them."""
        parts = [values[name].reshape(len(values[name]), -1) for name in self.shapes]
        count = max(len(part) for part in parts)
        flat = torch.cat([part.expand(count, -1) for part in parts], -1) if len(parts) > 1 else parts[0]
        return flat.reshape(count, *value_shape(self.distribution))

    def over(self, names: Iterable[str]) -> "Factor":
        """The marginal of the named sites, in that order."""
        shapes = {name: self.shapes[name] for name in names}
        if list(shapes) == list(self.shapes):
            return self
        positions = self.split(torch.arange(value_shape(self.distribution).numel()))
        index = torch.cat([positions[name].flatten() for name in shapes])
        return Factor(shapes, marginal(self.distribution, index))


class Joint:
    """The product of `factors`, whose shared mixtures all follow the gate of the first of them."""

    def __init__(self, factors: Iterable[Factor]) -> None:
        self.factors = list(factors)

    @property
    def names(self) -> list[str]:
        return [name for factor in self.factors for name in factor.shapes]

    def groups(self) -> list["Joint"]:
        """The parts that are independent of each other."""
        shared = [factor for factor in self.factors if factor.mixture and factor.mixture.shared]
        alone = [Joint([factor]) for factor in self.factors if not (factor.mixture and factor.mixture.shared)]
        return [Joint(shared), *alone] if shared else alone

    @property
    def gate(self) -> MixtureDistribution | None:
        """The mixture that holds the gate of a group."""
        return next((factor.mixture for factor in self.factors if factor.mixture), None)

    @property
    def is_elementwise(self) -> bool:
        """Whether this is one site whose coordinates are all independent."""
        return len(self.names) == 1 and is_elementwise(self.factors[0].distribution)

    def component(self, index: int) -> "Joint":
        return Joint(factor.component(index) for factor in self.factors)

    def over(self, names: Collection[str]) -> "Joint":
        """The marginal of those sites that are among `names`."""
        kept = ((factor, [name for name in factor.shapes if name in names]) for factor in self.factors)
        return Joint(factor.over(own) for factor, own in kept if own)

    def means(self) -> dict[str, Tensor]:
        return {k: v for factor in self.factors for k, v in factor.split(factor.distribution.mean).items()}

    def sample(self, count: int, balanced: bool = False) -> dict[str, Tensor]:
        """`count` true draws by site. Gradients pass through everything but the gates."""
        values: dict[str, Tensor] = {}
        for group in self.groups():
            gate = group.gate.draw_gate([count], hard=True).detach() if group.gate else None
            for factor in group.factors:
                if factor.mixture and gate is not None:
                    draws = factor.mixture.sample_given(gate, [count])
                elif balanced:
                    draws = balanced_draws(factor.distribution, count)
                else:
                    draws = factor.distribution.rsample(torch.Size([count]))
                values |= factor.split(draws)
        return values

    def log_prob(self, values: Mapping[str, Tensor]) -> Tensor:
        """The true log density of values that have one leading dimension."""
        terms = []
        for group in self.groups():
            if group.gate:
                parts = [f.mixture.component_log_probs(f.join(values)) for f in group.factors if f.mixture]
                term = group.gate.mix(sum(parts[1:], parts[0]))
            else:
                term = group.factors[0].distribution.log_prob(group.factors[0].join(values))
            terms.append(term.reshape(len(term), -1).sum(1))
        return sum(terms[1:], terms[0])

    def count_branches(self) -> float:
        """In how many ways the gates can choose."""
        gates = [group.gate for group in self.groups() if group.gate]
        bits = sum(gate.batch_shape.numel() * math.log2(gate.count) for gate in gates)
        return round(2**bits) if bits < 64 else math.inf

    def branches(self) -> Iterator[tuple[Tensor | float, "Joint"]]:
        """Every way that the gates can choose: its probability, and the joint without gates that it leaves."""
        for choices in itertools.product(*(_choices(group) for group in self.groups())):
            weight = math.prod((weight for weight, _ in choices), start=1.0)
            yield weight, Joint(factor for _, part in choices for factor in part.factors)

    def collapse(self, hard: bool = False) -> "Joint":
        """The joint without gates that one draw of each gate leaves."""
        factors: list[Factor] = []
        for group in self.groups():
            if group.gate:
                gate = group.gate.draw_gate(hard=hard or group.gate.estimator != "relaxed")
                factors += [Factor(f.shapes, f.mixture.given(gate)) for f in group.factors if f.mixture]
            else:
                factors += group.factors
        return Joint(factors)

    def narrowed(self, share: float) -> "Joint":
        """This joint of diagonal Gaussians with only a share of each variance."""
        normals = [(f.shapes, f.distribution) for f in self.factors]
        return Joint(Factor(shapes, DiagonalNormal(q.mean, variance=share * q.variance)) for shapes, q in normals)

    @property
    def is_exact(self) -> bool:
        """Whether expectations sum over the gates, as opposed to drawing them."""
        return all(factor.mixture.estimator == "exact" for factor in self.factors if factor.mixture)


def _choices(group: Joint) -> list[tuple[Tensor | float, Joint]]:
    mixture = group.gate
    if mixture is None:
        return [(1.0, group)]
    if not mixture.batch_shape:
        return [(weight, group.component(k)) for k, weight in enumerate(mixture.weights)]
    one_hot = torch.eye(mixture.count).to(mixture.logits)
    picks = itertools.product(range(len(one_hot)), repeat=mixture.batch_shape.numel())
    gates = [one_hot[:, list(pick)].view(mixture.logits.shape) for pick in picks]
    shapes = group.factors[0].shapes
    return [((g * mixture.log_weights).sum().exp(), Joint([Factor(shapes, mixture.given(g))])) for g in gates]
