"""Uncertainty-guided continual learning (Ebrahimi et al. 2020)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..distributions.scale_mixture import ScaleMixture
from ..effects.prior import with_prior
from ..guides.mean_field import MeanField
from ..guides.natural import components_of
from ..settings import check_number
from .episode import Episode
from .state import State
from .variational import VariationalMethod

__all__ = ["UCB"]


@dataclass(frozen=True)
class UCB(VariationalMethod):
    """Keeps one prior for all tasks, and multiplies each mean's learning rate by its standard deviation.

    The factor is set once, at the start of each later task. The prior is pi N(0, wide^2) + (1 - pi) N(0, narrow^2),
    centred on any pretrained weights. Its KL has no closed form: `kl="bound"` takes the variational bound
    for each weight, and `kl="sampled"` an estimate.
    """

    _: KW_ONLY
    pi: float = 0.5
    wide: float = 1.0
    narrow: float = math.exp(-6)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("pi", self.pi, below=1)
        check_number("wide", self.wide)
        check_number("narrow", self.narrow, below=self.wide)
        if not isinstance(self.base, MeanField):
            raise ValueError(
                f"UCB needs a scale for each weight, and {type(self.base).__name__} has none. "
                "Use MeanField, or a Mixture of it."
            )

    def defaults(self, model: Any, episode: Episode) -> dict[str, Any]:
        return super().defaults(model, episode) | {"kl": "bound", "kl_weight": 0.02, "init_scale": 0.05}

    def update(self, model: Any, state: State, episode: Episode) -> State:
        bound = self.bind(model, state, episode)
        guide = self.guide(with_prior(bound, state["posterior"]), episode)
        rates: dict[Tensor, Tensor | float] = {
            component.loc: component().scale.detach()
            for fit in guide.fits
            if fit.sites[0].name in state["posterior"]
            for component in components_of(fit.module)
        }
        priors = {name: ScaleMixture(bound.prior(name).loc, self.pi, self.wide, self.narrow) for name in guide.sites}
        return self.fit_network(bound, with_prior(bound, priors), guide, episode, rates)
