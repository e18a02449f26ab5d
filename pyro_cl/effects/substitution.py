"""Running a model at given values of its latents."""

from collections.abc import Mapping

import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import Distribution

from .plates import Message, SiteHandler, Subsample, select
from .site import Site

__all__ = ["Substitution", "log_density"]


class Substitution(SiteHandler):
    """Gives each site its value from `values`, which are unconstrained, and keeps the run's messages.

    Attributes:
        latents: the messages of the sites that got a value.
        parts: the unconstrained values behind them.
        others: the messages of latent sites that `values` lacks, which drew from their priors.
    """

    def __init__(self, sites: Mapping[str, Site], values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.sites, self.values = sites, values
        self.latents: dict[str, Message] = {}
        self.parts: dict[str, Tensor] = {}
        self.observations: dict[str, Message] = {}
        self.others: dict[str, Message] = {}
        self.subsamples: dict[str, Subsample] = {}

    def latent(self, msg: Message) -> None:
        name = msg["name"]
        msg["stop"] = True
        if name not in self.values:
            self.others[name] = msg
            return
        site = self.sites[name]
        subsample = self.subsample(msg, site)
        if subsample:
            self.subsamples[name] = subsample
        part = self.parts[name] = select(self.values[name], subsample)
        msg["value"] = part if site.is_real else site.transform(part)
        self.latents[name] = msg

    def observed(self, msg: Message) -> None:
        msg["stop"] = True
        self.observations[msg["name"]] = msg

    def log_likelihood(self, dtype: torch.dtype | None = None) -> Tensor:
        terms = [log_density(msg, dtype) for msg in self.observations.values()]
        return sum(terms[1:], terms[0]) if terms else torch.zeros(())

    def log_prior(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """The prior density of a site's unconstrained value."""
        msg = self.latents[name]
        jacobian = self.sites[name].transform.log_abs_det_jacobian(self.parts[name], msg["value"])
        return log_density(msg, dtype) + scale_and_mask(jacobian, msg["scale"], msg["mask"]).sum(dtype=dtype)

    def log_guide(self, name: str, guide: Distribution, dtype: torch.dtype | None = None) -> Tensor:
        """An elementwise guide's density of the part of a site that a subsample kept."""
        msg, site = self.latents[name], self.sites[name]
        density = select(guide.log_prob(self.values[name]), self.subsamples[name])
        density = density.reshape(*density.shape[: site.batch_dims], -1).sum(-1)
        return scale_and_mask(density, msg["scale"], msg["mask"]).sum(dtype=dtype)


def log_density(msg: Message, dtype: torch.dtype | None = None) -> Tensor:
    """A sample statement's term in the model's log density."""
    likelihood, value = msg["fn"], msg["value"]
    log_prob = likelihood.log_prob(value)
    given = value.shape[: value.dim() - len(likelihood.event_shape)]
    if log_prob.numel() > max(likelihood.batch_shape.numel(), given.numel()):
        raise ValueError(
            f"Site {msg['name']!r} has a value of shape {tuple(given)} and a distribution of shape "
            f"{tuple(likelihood.batch_shape)}, which would score every pair of them. Give them one shape."
        )
    return scale_and_mask(log_prob, msg["scale"], msg["mask"]).sum(dtype=dtype)
