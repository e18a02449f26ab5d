"""A joint distribution offered to Pyro one site at a time, with no auxiliary sites."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.score_parts import ScoreParts
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints

from ..distributions.constrained import constrain
from ..distributions.joint import Joint
from .plates import Message, SiteHandler, Subsample, select
from .site import Site

__all__ = ["Member", "Offer"]


class Offer(SiteHandler):
    """Puts a `Member` of `joint` at each of its sites, for one run of a model. Each group is drawn once."""

    def __init__(self, joint: Joint, sites: Mapping[str, Site]) -> None:
        super().__init__()
        self.joint, self.sites = joint, sites
        self.groups = {name: group for group in joint.groups() for name in group.names}
        self.members: dict[str, Member] = {}
        self.values: dict[str, Tensor] = {}
        self.draws: dict[str, Tensor] = {}

    def latent(self, msg: Message) -> None:
        if msg["name"] in self.groups:
            site = self.sites[msg["name"]]
            prior = msg["fn"]
            member = Member(self, site, self.subsample(msg, site), prior.batch_shape, prior.event_shape)
            member.replaced = prior
            msg["fn"] = self.members[site.name] = member

    def _pyro_post_sample(self, msg: Message) -> None:
        super()._pyro_post_sample(msg)
        if not site_is_subsample(msg) and msg["name"] in self.members:
            self.values[msg["name"]] = msg["value"]

    def draw(self, name: str, count: int) -> Tensor:
        if name not in self.draws or len(self.draws[name]) != count:
            self.draws |= self.groups[name].sample(count)
        return self.draws[name]


class Member(dist.TorchDistribution):
    """A site given those sites of its group that the model visited before it.

    The log densities of a group's members therefore add up to the group's, and so every stock Pyro tool
    sees the right joint. Draws are true ones, never relaxed.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(
        self, offer: Offer, site: Site, subsample: Subsample, batch_shape: torch.Size, event_shape: torch.Size
    ) -> None:
        self.offer, self.site, self.subsample = offer, site, subsample
        self.group = offer.groups[site.name]
        self.replaced: Any = None
        self.drawn: tuple[Tensor, Tensor] | None = None
        super().__init__(batch_shape, event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self.site.support

    @property
    def marginal(self) -> torch.distributions.Distribution:
        (factor,) = self.group.over([self.site.name]).factors
        return constrain(factor.distribution, self.site.shape, self.site.support)

    @property
    def mean(self) -> Tensor:
        return self._moment(self.marginal.mean)

    @property
    def variance(self) -> Tensor:
        return self._moment(self.marginal.variance)

    def _moment(self, moment: Tensor) -> Tensor:
        if self.subsample and not self.site.is_real:
            raise NotImplementedError
        return select(moment, self.subsample).expand(self.shape())

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Member":
        member = Member(self.offer, self.site, self.subsample, torch.Size(batch_shape), self.event_shape)
        self.offer.members[self.site.name] = member
        return member

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = (*sample_shape, *self.shape())
        count = math.prod(shape[: len(shape) - self.event_dim - self.site.batch_dims])
        # Only the model's own draw is tied to its group's. Any further draw must be a new one.
        is_first = self.drawn is None and self.site.name not in self.offer.values
        name = self.site.name
        free = self.offer.draw(name, count) if is_first else self.group.sample(count)[name]
        value = self.site.transform(select(free, self.subsample)).reshape(shape)
        self.drawn = self.drawn or (value, free)
        return value

    def log_prob(self, value: Tensor) -> Tensor:
        site, visited = self.site, list(self.offer.values)
        if value.shape != self.shape():
            value = value.expand(torch.broadcast_shapes(value.shape, self.shape()))
        batch, free = value.shape[: value.dim() - self.event_dim], self._unconstrain(value)
        part = select(free, self.subsample)
        jacobian = site.transform.log_abs_det_jacobian(part, site.transform(part)).reshape(batch)
        if self.group.is_elementwise:
            density = select(self.group.factors[0].distribution.log_prob(free), self.subsample)
            return density.reshape(*batch, -1).sum(-1) - jacobian
        earlier = visited[: visited.index(site.name)] if site.name in visited else visited
        members = [self.offer.members[name] for name in earlier if self.offer.groups[name] is self.group]
        given = {member.site.name: member._unconstrain(self.offer.values[member.site.name]) for member in members}
        density = free.new_zeros(len(free)) + self._log_marginal(given | {site.name: free}) - self._log_marginal(given)
        # Pyro wants a term per plate element, and scales a subsample up. Equal shares add up either way.
        share = density / site.shape[: site.batch_dims].numel()
        return share.reshape(batch[: len(batch) - site.batch_dims] + (1,) * site.batch_dims) - jacobian

    def _log_marginal(self, values: Mapping[str, Tensor]) -> Tensor | float:
        if not values:
            return 0.0
        try:
            return self.group.over(values).log_prob(values)
        except NotImplementedError:
            return 0.0  # A flow has no marginals, so the last of its sites carries its whole density.

    def _unconstrain(self, value: Tensor) -> Tensor:
        """The whole site's unconstrained value, with one leading dimension."""
        if self.drawn is not None and value is self.drawn[0]:
            return self.drawn[1]
        free = self.site.transform.inv(value)
        free = free.reshape(-1, *free.shape[free.dim() - len(self.site.shape) :])
        if not self.subsample:
            return free
        if not self.group.is_elementwise:
            raise ValueError(
                f"Site {self.site.name!r} is subsampled, but its carried prior ties its elements together, "
                "so a part of it has no density here. Use cl.Guide with cl.BoundELBO."
            )
        positions = select(torch.arange(self.site.shape.numel()).view(self.site.shape), self.subsample)
        whole = free.new_zeros(len(free), self.site.shape.numel())
        return whole.index_copy(1, positions.flatten().to(free.device), free.flatten(1)).view(-1, *self.site.shape)

    def score_parts(self, value: Tensor) -> ScoreParts:
        log_prob = self.log_prob(value)
        if log_prob.requires_grad and self.group.gate and len(self.group.gate.components) > 1:
            log_prob.register_hook(self._refuse_gradient)
        return ScoreParts(log_prob=log_prob, score_function=0, entropy_term=log_prob)  # type: ignore[arg-type]

    def _refuse_gradient(self, _: Tensor) -> None:
        raise ValueError(
            f"Site {self.site.name!r} has a mixture guide. Pyro's own ELBOs give it the right loss, "
            "but no gradient for its weights. Train it with cl.BoundELBO()."
        )
