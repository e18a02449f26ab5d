"""The mixture family of Phan et al. (2022)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..distributions.gaussian import without_events
from ..distributions.mixture import MixtureDistribution
from ..effects.site import Site, matching
from ..settings import as_plain, check_choice, check_count, check_number, from_plain
from .auto import as_family
from .family import Block, Family
from .mean_field import Diagonal, MeanField, diagonal_of
from .scales import Scale

__all__ = ["Gated", "Mixture"]


@dataclass(frozen=True)
class Mixture(Family):
    """q = sum_k pi_k q_k, with the first logit of pi fixed at 0. The defaults are the paper's method.

    Args:
        components: K.
        scale: short for `base=MeanField(scale)`.
        base: the components' family.
        temperature: that of the relaxed gate, or a pair between which it is annealed over each task.
        gate: what one choice of component covers: a "weight", a "site" or the whole "network".
        estimator: "relaxed" (Algorithm 1), "straight-through", or "exact", a sum over components.
        init: how components start apart: "jitter", "fits" (separate maximum-likelihood fits), "laplace"
            (separate modes, with scales from the curvature there), or a mapping from sites to K values each.
        weights: how the gate of a whole `BayesianNet` weighs components: by their ELBO per example ("tempered"),
            or by their ELBO ("elbo"), which leaves only one alive. Other models' weights are never tempered.
    """

    components: int = 3
    scale: Scale | None = None
    base: Any = None
    temperature: float | tuple[float, float] = 0.5
    gate: str | None = None
    estimator: str | None = None
    init: Any = "jitter"
    weights: str = "tempered"

    def __post_init__(self) -> None:
        check_count("components", self.components)
        check_choice("gate", self.gate, ["weight", "site", "network"])
        check_choice("estimator", self.estimator, ["relaxed", "straight-through", "exact"])
        check_choice("weights", self.weights, ["tempered", "elbo"])
        temperature, init = (from_plain(as_plain(value)) for value in (self.temperature, self.init))
        for value in temperature if isinstance(temperature, tuple) and len(temperature) == 2 else [temperature]:
            check_number("temperature", value)
        if isinstance(init, str):
            check_choice("init", init, ["jitter", "fits", "laplace"])
        if self.scale is not None and self.base not in (None, MeanField(self.scale)):
            raise ValueError("Give scale or base, not both: scale is short for base=MeanField(scale).")
        base = as_family(self.base or (MeanField(self.scale) if self.scale else MeanField()))
        if isinstance(base, Mixture):
            raise ValueError("The base of a mixture cannot be a mixture. Raise components instead.")
        is_diagonal = isinstance(base, MeanField)
        estimator = self.estimator or ("relaxed" if is_diagonal else "exact")
        gate = self.gate or ("network" if estimator == "exact" else "weight")
        if not is_diagonal and (estimator != "exact" or gate == "weight"):
            raise ValueError(
                f"{type(base).__name__} components need estimator='exact' and a 'site' or 'network' gate: "
                "relaxed draws and gates per weight are for diagonal Gaussians."
            )
        resolved = {"temperature": temperature, "init": init, "base": base, "estimator": estimator, "gate": gate}
        for name, value in resolved.items():
            object.__setattr__(self, name, value)

    @property
    def is_ensemble(self) -> bool:
        """Whether components never meet in one draw, so that each is a fit of its own."""
        return self.gate == "network" and self.estimator == "exact"

    @property
    def is_tempered(self) -> bool:
        return self.gate == "network" and self.weights == "tempered"

    def __hash__(self) -> int:
        return hash(repr(self))

    def partition(self, sites: Sequence[Site]) -> list[tuple[Site, ...]]:
        if isinstance(self.init, Mapping):
            matching(self.init, [site.name for site in sites], "latent site")
        elif not isinstance(self.init, str) and len(sites) > 1:
            raise ValueError("The model has several sites, so init must map site names to their K values.")
        return self.base.partition(sites)

    def build(self, block: Block) -> nn.Module:
        previous = block.previous
        shape = (self.components, *(block.loc.shape if self.gate == "weight" else ()))
        logits = block.loc.new_zeros(shape)
        if isinstance(previous, MixtureDistribution) and len(previous.components) == self.components:
            blocks = [
                replace(block, loc=q.mean.view_as(block.loc), scale=q.stddev.view_as(block.loc), previous=q)
                for q in previous.components
            ]
            if previous.logits.shape == shape:
                logits = previous.logits
        elif self.init in ("fits", "laplace") and block.fits is not None:
            locs, *scales = block.fits(self.components, self.init == "laplace")
            blocks = [
                replace(block, loc=loc, scale=scales[0][k] if scales else block.scale) for k, loc in enumerate(locs)
            ]
        else:
            blocks = [replace(block, loc=loc) for loc in self._starts(block)]
        return Gated(self, [self.base.build(part) for part in blocks], logits)

    def tie(self, modules: Sequence[Any]) -> None:
        if self.gate == "network":
            # A carried module has the weights so far, and a new head has none.
            logits = max((module.logits for module in modules), key=lambda logits: float(logits.detach().abs().sum()))
            for module in modules:
                module.logits = logits

    def _starts(self, block: Block) -> Tensor:
        if self.init == "jitter" and block.redraw and self.is_ensemble and self.components > 1:
            return torch.stack([block.redraw() for _ in range(self.components)])
        noise = torch.randn(self.components, *block.loc.shape).to(block.loc)
        if self.components > 1:  # Centred and of unit size, so that no two start together by chance.
            noise = (noise - noise.mean(0)) / noise.std(0, correction=0)
        starts = block.loc + block.spread * noise * (self.components > 1)
        if not isinstance(self.init, str):
            parts = starts.view(self.components, -1).split([site.shape.numel() for site in block.sites], 1)
            for site, part in zip(block.sites, parts, strict=True):
                given = self.init.get(site.name) if isinstance(self.init, Mapping) else self.init
                if given is not None:
                    part.copy_(self._unconstrain(torch.tensor(given).to(part), site))
        return starts

    def _unconstrain(self, given: Tensor, site: Site) -> Tensor:
        shape = (self.components, *site.transform.forward_shape(site.shape))
        if given.shape != shape or not site.support.check(given).all():
            raise ValueError(f"init for site {site.name!r} must have shape {shape} and lie in the site's support.")
        return site.transform.inv(given).reshape(self.components, -1)


class Gated(nn.Module):
    def __init__(self, family: Mixture, components: Sequence[nn.Module], logits: Tensor) -> None:
        super().__init__()
        self.family = family
        self.components = nn.ModuleList(components)
        self.logits = nn.Parameter(logits[1:] - logits[:1])
        self.temperature: Tensor
        self.register_buffer("temperature", torch.ones((), device=logits.device))
        self.anneal(0.0)

    def anneal(self, fraction: float) -> None:
        setting = self.family.temperature
        first, last = setting if isinstance(setting, tuple) else (setting, setting)
        if first != last or not fraction:
            self.temperature.fill_(first * (last / first) ** fraction)

    def forward(self) -> MixtureDistribution:
        logits = torch.cat([self.logits.new_zeros(1, *self.logits.shape[1:]), self.logits])
        modules: list[Any] = list(self.components)
        is_stacked = len(modules) > 1 and type(modules[0]) is Diagonal
        components = diagonal_of(modules) if is_stacked else [without_events(module()) for module in modules]
        shared = self.family.gate == "network"
        return MixtureDistribution(logits, components, self.temperature, str(self.family.estimator), shared)
