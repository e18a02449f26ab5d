"""Uncertainty-guided continual learning (Ebrahimi et al. 2020)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..distributions.scale_mixture import ScaleMixture
from ..effects.prior import Model, with_prior
from ..guides.guide import Guide
from ..guides.mean_field import MeanField
from ..guides.natural import components_of
from ..models.likelihoods import Categorical
from ..models.net import BayesianNet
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
        defaults = super().defaults(model, episode) | {"kl": "bound", "kl_weight": 0.02, "init_scale": 0.03}
        is_sgd = self.optimizer == "sgd" or (
            self.optimizer is None and isinstance(model.network.likelihood, Categorical)
        )
        # No sigma slows the first task's steps, and the later tasks' rate would switch off its units for good.
        return defaults | ({"optimizer": "sgd", "lr": 0.5 if episode.number else 0.1} if is_sgd else {"lr": 3e-3})

    def objective(self, bound: BayesianNet, carried: Model, guide: Guide) -> Model:
        priors = {name: ScaleMixture(bound.prior(name).loc, self.pi, self.wide, self.narrow) for name in guide.sites}
        return with_prior(bound, priors)

    def rates(self, guide: Guide, state: State) -> dict[Tensor, Tensor]:
        trained = [fit.module for fit in guide.fits if fit.sites[0].name in state["posterior"]]
        return {part.loc: part().scale.detach() for module in trained for part in components_of(module)}
