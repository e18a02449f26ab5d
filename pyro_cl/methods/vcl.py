"""Variational continual learning (Nguyen et al. 2018), with any guide family."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import pyro

from ..effects.calls import Call, select_rows
from ..effects.posterior import Posterior
from ..effects.prior import Model, local_sites, with_prior
from ..effects.survey import survey
from ..elbo.bound import BoundELBO
from ..elbo.terms import Terms
from ..guides.guide import Guide
from ..guides.kronecker import Kronecker
from ..guides.mean_field import MeanField
from ..models.net import BayesianNet
from ..settings import check_choice, check_number
from . import own_model
from .curvature_schedule import CurvatureSchedule
from .episode import Episode
from .method import Predictor
from .quasi_newton import converge
from .state import State
from .variational import VariationalMethod

__all__ = ["VCL"]

_MOST_QUASI_NEWTON_NUMBERS = 20_000
_MOST_SCORED_VALUES = 10_000_000


@dataclass(frozen=True)
class VCL(VariationalMethod):
    """Fits a guide to each task, with the last task's posterior as the prior.

    A user's own model is fitted untempered, and by default to convergence with `optimizer="lbfgs"`,
    where `epochs` caps the steps.

    Args:
        variances: "learned" by gradient steps, or for a network "natural": prior precision + curvature.
        curvature_weight: a factor on that curvature, beyond the 1 / `kl_weight` that the ELBO implies.
            Above 1, it holds old tasks more firmly than any one ELBO would.
        smoothing: how much of a classifier's label distribution is made uniform when curvature is measured.
    """

    _: KW_ONLY
    variances: str | None = None
    curvature_weight: float | None = None
    smoothing: float | None = None

    optimizers: ClassVar[tuple[str, ...]] = ("adam", "sgd", "lbfgs")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("variances", self.variances, ["learned", "natural"])
        check_number("curvature_weight", self.curvature_weight)
        check_number("smoothing", self.smoothing, zero=True, below=1)
        if self.variances == "natural" and not self._takes_curvature:
            raise ValueError("variances='natural' needs Kronecker, or MeanField with FullScale, or a mixture of them.")
        if self.kl_weight == 0 and (self.variances == "natural" or isinstance(self.base, Kronecker)):
            raise ValueError("Variances from curvature need a kl_weight above 0.")

    @property
    def _takes_curvature(self) -> bool:
        return isinstance(self.base, Kronecker) or self.base == MeanField()

    def check(self, model: Any, tasks: int | None) -> None:
        if isinstance(model, BayesianNet):
            super().check(model, tasks)
        elif not callable(model):
            raise ValueError(f"The model must be a Pyro model or a cl.BayesianNet, not {model!r}.")
        elif self.variances == "natural":
            raise ValueError("variances='natural' is for a BayesianNet. Your own model's are fitted to convergence.")
        is_drawn = getattr(self.family, "estimator", "exact") != "exact"
        if self.optimizer == "lbfgs" and (isinstance(model, BayesianNet) or is_drawn):
            raise ValueError("optimizer='lbfgs' is for your own small models, and for mixtures with estimator='exact'.")

    def init(self, model: Any) -> State:
        if isinstance(model, BayesianNet):
            return super().init(model)
        return {"posterior": Posterior(), "parameters": {}, "observations": []}

    def defaults(self, model: Any, episode: Episode) -> dict[str, Any]:
        if episode.call is not None:
            return self._own_defaults(model, episode, episode.call)
        defaults = super().defaults(model, episode) | {"kl": "bound", "variances": "learned"}
        defaults |= {"curvature_weight": 3.0, "smoothing": 0.0}
        if isinstance(self.base, Kronecker):
            defaults |= {"variances": "natural", "kl_weight": 0.1, "lr": 3e-3}
        return defaults

    def _own_defaults(self, model: Model, episode: Episode, call: Call) -> dict[str, Any]:
        guide = Guide(model, None, *call)
        numbers = sum(site.shape.numel() for site in guide.sites.values())
        trial = BoundELBO(particles=2)
        trial.evaluate(model, guide, *call)
        is_random = guide.subsamples or self.batch_size not in ("auto", None)
        is_random |= getattr(self.family, "estimator", "exact") != "exact"
        is_small = numbers <= _MOST_QUASI_NEWTON_NUMBERS
        optimizer = self.optimizer or ("lbfgs" if is_small and not is_random and self.lr is None else "adam")
        shared = {"batch_size": None, "optimizer": optimizer, "kl_weight": 1.0, "kl": "bound"}
        affordable = _MOST_SCORED_VALUES // (episode.size + numbers) if trial.particles.vectorise else 0
        if optimizer == "lbfgs":
            if is_random:
                raise ValueError("optimizer='lbfgs' needs all the data in every step: no batch_size or subsample.")
            # Noise can be whitened only with more than four particles for each latent number.
            particles = max(32, min(affordable, max(512, 4 * numbers + 32)))
            return shared | {"epochs": 2000, "particles": particles - particles % 2}
        epochs = self.epochs_for(episode, 1, 2000, episode.size)
        return shared | {"epochs": epochs, "lr": 0.05, "schedule": "cosine", "particles": max(2, min(affordable, 16))}

    def update(self, model: Any, state: State, episode: Episode) -> State:
        if episode.call is not None:
            return self._update_own(model, state, episode, episode.call)
        bound = self.bind(model, state, episode)
        prior = with_prior(bound, state["posterior"])
        guide, variances = self.guide(prior, episode), None
        if self.variances == "natural" or guide.needs_curvature:
            weight = float(self.curvature_weight or 1.0) / float(self.kl_weight or 1.0)
            variances = CurvatureSchedule(guide, episode, weight, self.smoothing or 0.0, self.variances == "natural")
        return self.fit_network(bound, prior, guide, episode, variances=variances)

    def _update_own(self, model: Model, state: State, episode: Episode, call: Call) -> State:
        prior = with_prior(model, state["posterior"])
        with own_model.point_parameters(model, state["parameters"], lambda: survey(prior, *call)) as points:
            guide = Guide(prior, self.family, *call, init_scale=self.init_scale)
            guide.local = local_sites(guide.sites.values(), episode.local)
            parameters = [*guide.parameters(), *points.values()]
            elbo = self.elbo(balanced=self.optimizer == "lbfgs")
            with pyro.validation_enabled(False):  # The guide's own first run has validated the data.
                if self.optimizer == "lbfgs":
                    converge(parameters, lambda: elbo.evaluate(prior, guide, *call), episode, self.steps(episode))
                else:
                    self.descend(parameters, self._own_losses(prior, guide, elbo, episode, call), episode)
            learned = {name: leaf.detach().clone() for name, leaf in points.items()}
        return {
            "posterior": guide.posterior(),
            "parameters": state["parameters"] | learned,
            "observations": guide.observations,
        }

    def _own_losses(self, model: Model, guide: Guide, elbo: BoundELBO, episode: Episode, call: Call) -> Iterator[Terms]:
        for step, (rows, _) in enumerate(self.batches(episode)):
            guide.anneal(step / max(1, self.steps(episode) - 1))
            if len(rows) == episode.size:
                yield elbo.evaluate(model, guide, *call)
            else:
                scaled = own_model.ScaledData(len(rows), episode.size)(model)
                yield elbo.evaluate(scaled, guide, *select_rows(call, rows))

    def predictor(self, model: Any, state: State, head: int, draws: int) -> Predictor:
        if isinstance(model, BayesianNet):
            return super().predictor(model, state, head, draws)

        def predict(*args: Any, site: str | None = None, **kwargs: Any) -> Any:
            return own_model.predict(model, state["posterior"], state, (args, kwargs), site, draws)

        return predict
