"""Where each block of a new guide starts."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from ..distributions.precision import Precision, as_matrix
from ..effects.posterior import Fit, Posterior
from ..effects.site import Site
from ..effects.survey import Start
from .family import Block, Family
from .natural import components_of
from .starts import Fits

__all__ = ["Builder"]

WEIGHT_SCALE = 0.01
_LATENT_SCALE = 0.1


class Builder:
    """Starts a block from the last task's module where it can, and otherwise from moments."""

    def __init__(
        self,
        family: Family,
        starts: Mapping[str, Start],
        previous: Posterior,
        carried: Collection[str],
        init_scale: float | None,
    ) -> None:
        self.family, self.starts, self.previous = family, dict(starts), previous
        self.carried, self.init_scale = set(carried), init_scale

    def fit(self, sites: tuple[Site, ...], fits: Callable[[int, bool], Fits] | None) -> Fit:
        names = [site.name for site in sites]
        if origin := self._origin(sites):
            return Fit(sites, self.family, copy.deepcopy(origin.module).requires_grad_(True))

        def join(parts: Sequence[Tensor], lead: int = 0) -> Tensor:
            flat = [part.reshape(*part.shape[:lead], -1) for part in parts]
            return parts[0].detach() if len(parts) == 1 else torch.cat(flat, -1).detach()

        earlier = self.previous.joint.over(names).factors if self.carried.issuperset(names) else []
        loc, scale, spread = (join(parts) for parts in zip(*map(self._moments, names), strict=True))
        previous = earlier[0].distribution if len(earlier) == 1 and list(earlier[0].shapes) == names else None

        def separate(count: int, laplace: bool) -> list[Tensor]:
            assert fits is not None
            return [join([moment[name] for name in names], 1) for moment in fits(count, laplace)]

        def redraw() -> Tensor:
            return join([self._start(name).redraw() for name in names])

        is_weight = all(self._start(name).is_weight for name in names)
        block = Block(sites, loc, scale, spread, previous, separate if fits else None, redraw if is_weight else None)
        return Fit(sites, self.family, self.family.build(block))

    def prior_precisions(self, fit: Fit) -> list[Precision]:
        """For each component of `fit`, the precision of its prior."""
        names = tuple(site.name for site in fit.sites)
        if origin := self._origin(fit.sites):
            return [component.precision(names) for component in components_of(origin.module)]
        scales = [self._start(name).prior_scale for name in names]
        known = [
            self._start(name).spread if scale is None else scale for name, scale in zip(names, scales, strict=True)
        ]
        return [Precision(names, as_matrix(known).square().reciprocal())] * len(components_of(fit.module))

    def _origin(self, sites: tuple[Site, ...]) -> Fit | None:
        """The last task's fit of the same sites with the same family."""
        names = [site.name for site in sites]
        for fit in self.previous.fits if self.carried.issuperset(names) else []:
            if [site.name for site in fit.sites] == names and fit.family.describe() == self.family.describe():
                return fit
        return None

    def _start(self, name: str) -> Start:
        if name not in self.starts:  # a carried site that this task's model skips
            (factor,) = self.previous.joint.over([name]).factors
            q = factor.distribution
            self.starts[name] = Start(factor.split(q.mean)[name], factor.split(q.stddev)[name])
        return self.starts[name]

    def _moments(self, name: str) -> tuple[Tensor, Tensor, Tensor]:
        """A block's `loc`, `scale` and `spread` for one site."""
        start = self._start(name)
        spread = start.jitter
        if name in self.carried:
            return start.loc, start.spread, spread
        if self.init_scale or start.is_weight:
            return start.loc, torch.full_like(start.loc, self.init_scale or WEIGHT_SCALE), spread
        return start.loc, start.spread.clamp(max=_LATENT_SCALE), spread
