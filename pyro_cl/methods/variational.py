"""What the methods that fit a guide to a network have in common."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import pyro
from torch import Tensor

from ..effects.calls import Call
from ..effects.posterior import Posterior
from ..effects.prior import Model
from ..elbo.bound import BoundELBO
from ..elbo.terms import Terms
from ..guides.auto import as_family
from ..guides.guide import Guide
from ..guides.mean_field import Diagonal
from ..guides.mixture import Mixture
from ..models.net import BayesianNet
from ..settings import check_choice, check_count, check_number
from .curvature_schedule import CurvatureSchedule
from .episode import Episode
from .method import Method, Predictor
from .predictive import posterior_predictor
from .state import State

__all__ = ["VariationalMethod"]


@dataclass(frozen=True)
class VariationalMethod(Method):
    """A method that fits a guide of `family`.

    Args:
        particles, kl_weight, kl: as for `BoundELBO`.
        init_scale: as for `Guide`.
        scale_rate: a factor on the learning rate of a diagonal guide's scales, which have further to go than means.
    """

    family: Any = field(default_factory=Mixture)
    _: KW_ONLY
    particles: int | None = None
    kl_weight: float | None = None
    kl: str | None = None
    init_scale: float | None = None
    scale_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "family", as_family(self.family))
        check_count("particles", self.particles)
        check_number("kl_weight", self.kl_weight, zero=True)
        check_choice("kl", self.kl, ["bound", "sampled"])
        check_number("init_scale", self.init_scale)
        check_number("scale_rate", self.scale_rate)

    @property
    def base(self) -> Any:
        """The family or, for a mixture, its components' family."""
        return self.family.base if isinstance(self.family, Mixture) else self.family

    def check(self, model: Any, tasks: int | None) -> None:
        super().check(model, tasks)
        if not model.bayesian():
            raise ValueError(f"{type(self).__name__} needs at least one Bayesian parameter, and the model has none.")

    def init(self, model: Any) -> State:
        return super().init(model) | {"posterior": Posterior()}

    def defaults(self, model: Any, episode: Episode) -> dict[str, Any]:
        return super().defaults(model, episode) | {
            "schedule": "cosine",
            "particles": 1,
            "kl_weight": 1.0,
            "init_scale": 0.01,
            "scale_rate": 1.0,
        }

    def posterior(self, model: Any, state: State) -> Posterior:
        return state["posterior"]

    def predictor(self, model: Any, state: State, head: int, draws: int) -> Predictor:
        return posterior_predictor(model, state["posterior"], state["weights"], head, draws)

    def elbo(self, balanced: bool = False) -> BoundELBO:
        assert self.particles is not None
        assert self.kl_weight is not None
        return BoundELBO(self.particles, self.kl_weight, str(self.kl), balanced=balanced)

    def bind(self, model: BayesianNet, state: State, episode: Episode) -> BayesianNet:
        """The model with its own copy of the state's point estimates and statistics."""
        weights = {name: weight.clone() for name, weight in state["weights"].items()}
        values = model.initial_values(weights | state["posterior"].joint.means())
        return model.bind(values, learns_statistics=not episode.number)

    def calls(self, episode: Episode) -> Iterator[Call]:
        return ((batch, {"head": episode.head, "size": episode.size}) for batch in self.batches(episode))

    def guide(self, model: Model, episode: Episode) -> Guide:
        call = episode.examples.batch(slice(2)), {"head": episode.head}
        return Guide(model, self.family, *call, init_scale=self.init_scale, batches=lambda: self.calls(episode))

    def fit_network(
        self,
        bound: BayesianNet,
        model: Model,
        guide: Guide,
        episode: Episode,
        rates: Mapping[Tensor, Tensor | float] | None = None,
        variances: CurvatureSchedule | None = None,
    ) -> State:
        """Fit `guide` and the point estimates of `bound`, where `model` is `bound` under some prior."""
        elbo, steps = self.elbo(), self.steps(episode)

        def losses() -> Iterator[Terms]:
            for step, call in enumerate(self.calls(episode)):
                guide.anneal(step / max(1, steps - 1))
                if variances:
                    variances.before_step(step)
                yield elbo.evaluate(model, guide, *call)

        scales = [p for m in guide.modules() if isinstance(m, Diagonal) for p in m.scale.parameters()]
        rates = dict.fromkeys(scales, self.scale_rate or 1.0) | dict(rates or {})
        points = [value for value in bound.values.values() if value.requires_grad]
        with pyro.validation_enabled(False):  # The learner has checked the whole task.
            learned = [parameter for parameter in guide.parameters() if parameter.requires_grad]
            self.descend([*learned, *points], losses(), episode, rates)
            if variances:
                variances.after_task()
        posterior = guide.posterior()
        weights = {name: value.detach() for name, value in bound.values.items() if name not in posterior}
        return {"weights": weights, "posterior": posterior}
