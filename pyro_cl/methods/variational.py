"""What the methods that fit a guide to a network have in common."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
from torch import Tensor

from ..effects.calls import Call
from ..effects.posterior import Posterior
from ..effects.prior import Model, with_prior
from ..elbo.bound import BoundELBO
from ..elbo.terms import Terms
from ..guides.auto import as_family
from ..guides.guide import Guide
from ..guides.mean_field import MeanField
from ..guides.mixture import Gated, Mixture
from ..models.net import BayesianNet
from ..models.network import NOISE
from ..settings import check_choice, check_count, check_number
from .episode import Episode
from .held_out_noise import HeldOutNoise
from .method import Method, Predictor
from .predictive import posterior_predictor
from .state import State

__all__ = ["VariationalMethod"]


@dataclass(frozen=True)
class VariationalMethod(Method):
    """A method that fits a guide of `family`.

    Args:
        family: by default `Mixture()` for a network. For your own model it is `FullCovariance()` or, past
            100 latent numbers, `MeanField()`.
        particles, kl_weight, kl: as for `BoundELBO`.
        init_scale: as for `Guide`.
        variance_share: the share of a `MeanField` guide's variance that a network's draws have, in training and
            prediction. A relaxed gate cuts the noise in this way, so it is the control for a mixture.
    """

    family: Any = None
    _: KW_ONLY
    particles: int | None = None
    kl_weight: float | None = None
    kl: str | None = None
    init_scale: float | None = None
    variance_share: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.family is not None:
            object.__setattr__(self, "family", as_family(self.family))
        check_count("particles", self.particles)
        check_number("kl_weight", self.kl_weight, zero=True)
        check_choice("kl", self.kl, ["bound", "sampled"])
        check_number("init_scale", self.init_scale)
        check_number("variance_share", self.variance_share)
        if self.variance_share and not isinstance(self.family, MeanField):
            raise ValueError("variance_share needs the family MeanField.")

    @property
    def base(self) -> Any:
        """The family or, for a mixture, its components' family."""
        return self.family.base if isinstance(self.family, Mixture) else self.family or MeanField()

    @property
    def draws_gates(self) -> bool:
        """Whether training draws a mixture's gates, as opposed to summing over them."""
        return getattr(self.family, "estimator", "exact") != "exact"

    def check(self, model: Any, tasks: int | None) -> None:
        super().check(model, tasks)
        if not model.bayesian():
            raise ValueError(f"{type(self).__name__} needs at least one Bayesian parameter, and the model has none.")

    def init(self, model: Any) -> State:
        return super().init(model) | {"posterior": Posterior()}

    def defaults(self, model: Any, episode: Episode) -> dict[str, Any]:
        return super().defaults(model, episode) | {"family": Mixture(), "schedule": "cosine", "particles": 1}

    def posterior(self, model: Any, state: State) -> Posterior:
        return state["posterior"]

    def predictor(self, model: Any, state: State, head: int, draws: int) -> Predictor:
        return posterior_predictor(model, state["posterior"], state["weights"], head, draws, self.variance_share)

    def elbo(self) -> BoundELBO:
        assert self.particles is not None
        assert self.kl_weight is not None
        return BoundELBO(self.particles, self.kl_weight, str(self.kl), variance_share=self.variance_share)

    def objective(self, bound: BayesianNet, carried: Model, guide: Guide) -> Model:
        """The model whose ELBO is maximised. `carried` is `bound` with the last posterior as its prior."""
        return carried

    def rates(self, guide: Guide, state: State) -> dict[Tensor, Tensor]:
        """Factors on the learning rates of some of the guide's parameters."""
        return {}

    def watchers(self, guide: Guide, episode: Episode) -> list[Any]:
        """What sets parameters between steps, through `before_step(guide, step)` and `after_task(guide)`."""
        return []

    def update(self, model: Any, state: State, episode: Episode) -> State:
        weights = {name: weight.clone() for name, weight in state["weights"].items()}
        bound = model.bind(model.initial_values(weights | state["posterior"].joint.means()), not episode.number)
        noise = [HeldOutNoise(bound, state, episode)] if NOISE in model.trainable() else []
        episode = noise[0].episode if noise else episode

        carried = with_prior(bound, state["posterior"])
        first = episode.examples.batch(slice(2)), {"head": episode.head}
        guide = Guide(carried, self.family, *first, init_scale=self.init_scale, batches=lambda: self._calls(episode))
        watchers = noise + self.watchers(guide, episode)
        points = [value for name, value in bound.values.items() if name != NOISE]
        learned = [parameter for parameter in (*guide.parameters(), *points) if parameter.requires_grad]
        objective, elbo = self.objective(bound, carried, guide), self.elbo()

        def loss(x: Tensor, y: Tensor) -> Terms:
            return elbo.evaluate(objective, guide, (x, y), {"head": episode.head, "size": episode.size})

        batches, rates = self.watched_batches(guide, episode, watchers), self.rates(guide, state)
        with pyro.validation_enabled(False):  # The learner has checked the whole task.
            self.descend(learned, loss, batches, episode, rates=rates, foreign=self.foreign(bound, guide))
            for watcher in watchers:
                watcher.after_task(guide)

        posterior = guide.posterior()
        weights = {name: value.detach() for name, value in bound.values.items() if name not in posterior}
        return {"weights": weights, "posterior": posterior} | ({"residuals": noise[0].residuals} if noise else {})

    def _calls(self, episode: Episode) -> Iterator[Call]:
        return ((batch, {"head": episode.head, "size": episode.size}) for batch in self.batches(episode))

    def watched_batches(self, guide: Guide, episode: Episode, watchers: list[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """`batches`, with the guide made ready for each."""
        steps = self.steps(episode)
        for step, batch in enumerate(self.batches(episode)):
            guide.anneal(step / max(1, steps - 1))
            for watcher in watchers:
                watcher.before_step(guide, step)
            yield batch

    def foreign(self, model: Any, guide: Guide) -> Any:
        """What brings users' code into a step, or `None` if a module's own `anneal` may change that code's state."""
        anneals_itself = any(hasattr(block, "anneal") and type(block) is not Gated for block in guide.blocks)
        return None if anneals_itself else (self, model, guide.blocks)
