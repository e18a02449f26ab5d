"""Variances from curvature: precision = prior precision + weight x Fisher.

That is the fixed point of natural-gradient variational inference, which Adam needs hundreds of epochs to reach.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..distributions.joint import Joint
from ..distributions.precision import Precision
from ..effects.calls import Call
from ..effects.curvature import Curvature, model_chunk
from ..effects.posterior import Fit
from ..effects.prior import Model
from .kronecker import Rotated
from .mean_field import Diagonal

__all__ = ["NaturalVariances", "components_of", "takes_curvature"]

Calls = Callable[[], Iterable[Call]]

_MEMORY = 0.7
"""How much of the running estimate each new measurement keeps."""


def components_of(module: nn.Module) -> Sequence[Any]:
    return list(getattr(module, "components", [module]))


def takes_curvature(module: nn.Module) -> bool:
    return isinstance(module, Rotated | Diagonal)


@dataclass
class _Part:
    module: Any
    prior: Precision
    fisher: Tensor | None = None


class NaturalVariances:
    """Sets the scales of those modules of a guide that `chosen` accepts.

    Args:
        priors: for each fit, the prior precision of each of its components.
    """

    def __init__(
        self,
        model: Model,
        fits: Sequence[Fit],
        priors: Callable[[Fit], Sequence[Precision]],
        chosen: Callable[[nn.Module], bool],
    ) -> None:
        self.model, self.fits = model, fits
        self.sites = {site.name: site for fit in fits for site in fit.sites}
        pairs = [
            zip(components_of(fit.module), priors(fit), strict=True)
            for fit in fits
            if chosen(components_of(fit.module)[0])
        ]
        self.components = [[_Part(*pair) for pair in column] for column in zip(*pairs, strict=True)]

    def scales(self) -> list[nn.Parameter]:
        return [p for parts in self.components for part in parts for p in part.module.scale.parameters()]

    def follow(self, calls: Calls, weight: float, smoothing: float) -> None:
        """Move a running estimate towards the curvature of `calls`, and keep the bases as they are."""
        for group, curvature in self._curvatures(calls, smoothing):
            fishers = curvature.in_bases([part.prior for part in group[0]])
            for part, fisher in (pair for parts in group for pair in zip(parts, fishers, strict=True)):
                part.fisher = weight * fisher if part.fisher is None else (weight * fisher).lerp(part.fisher, _MEMORY)
                part.module.set_precision(part.prior.with_values(part.prior.values + part.fisher), steps=5)

    def consolidate(self, calls: Calls, weight: float, smoothing: float) -> None:
        """Add the curvature of `calls` to the prior's, in a basis that takes it in."""
        for group, curvature in self._curvatures(calls, smoothing):
            widest = [getattr(part.module, "widest", 0) for part in group[0]]
            rebased = curvature.rebased([part.prior for part in group[0]], weight, widest)
            fishers = curvature.in_bases(rebased)
            for parts in group:
                for part, first, fisher in zip(parts, rebased, fishers, strict=True):
                    prior = first if parts is group[0] else part.prior
                    part.module.set_precision(prior.with_values(prior.values + weight * fisher))

    def _curvatures(self, calls: Calls, smoothing: float) -> Iterator[tuple[list[list[_Part]], Curvature]]:
        """Each point at which curvature counts, with the components that take it."""
        joint = Joint(fit.factor() for fit in self.fits)
        # Under a relaxed gate the network runs on blends, so all components take the curvature at their mean.
        separate = [(joint.component(k), [parts]) for k, parts in enumerate(self.components)]
        for at, group in separate if joint.is_exact or not separate else [(joint, self.components)]:
            yield (
                group,
                Curvature(
                    at.means(), lambda: (model_chunk(self.model, self.sites, call) for call in calls()), smoothing
                ),
            )
