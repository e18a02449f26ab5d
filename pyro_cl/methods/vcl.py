"""Variational continual learning (Nguyen et al. 2018), with any guide family."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from ..effects.posterior import Posterior
from ..guides.guide import Guide
from ..guides.kronecker import Kronecker
from ..guides.mean_field import MeanField
from ..guides.mixture import Mixture
from ..models.net import BayesianNet
from ..models.network import NOISE
from ..settings import check_choice, check_count, check_number
from . import own_model
from .adaptive import adaptive_update
from .curvature_schedule import CurvatureSchedule
from .episode import Episode
from .method import Predictor
from .own_fit import fit_own_model, own_model_defaults
from .state import State
from .variational import VariationalMethod
from .vcl_defaults import network_defaults

__all__ = ["VCL"]


@dataclass(frozen=True)
class VCL(VariationalMethod):
    """Fits a guide to each task, with the last task's posterior as the prior.

    A user's own model is fitted untempered, and by default to convergence with `optimizer="lbfgs"`,
    where `epochs` caps the steps.

    Args:
        variances: "learned" by gradient steps, or for a network "natural": prior precision + curvature.
        curvature_weight: a factor on that curvature, beyond the 1 / `kl_weight` that the ELBO implies.
            Above 1, it holds old tasks more firmly than any one ELBO would.
        smoothing: how much of a classifier's label distribution is made uniform when curvature is measured,
            and of each layer's curvature is spread evenly over its units.
        most_components: let a mixture's count adapt, up to this. See `pyro_cl.methods.adaptive`.
        warm_start: particles for an L-BFGS fit of your own model that Adam then starts from, or 0 for none.
    """

    _: KW_ONLY
    variances: str | None = None
    curvature_weight: float | None = None
    smoothing: float | None = None
    most_components: int | None = None
    warm_start: int | None = None

    optimizers: ClassVar[tuple[str, ...]] = ("adam", "sgd", "lbfgs")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("variances", self.variances, ["learned", "natural"])
        check_number("curvature_weight", self.curvature_weight)
        check_number("smoothing", self.smoothing, zero=True, below=1)
        check_count("warm_start", self.warm_start, least=0)
        if self.most_components is not None:
            if not (isinstance(self.family, Mixture) and self.family.is_ensemble):
                raise ValueError("most_components needs a Mixture with gate='network' and estimator='exact'.")
            check_count("most_components", self.most_components, least=self.family.components)
        if self.variances == "natural" and not self._takes_curvature:
            raise ValueError("variances='natural' needs Kronecker or MeanField, or a mixture of them.")
        if self.kl_weight == 0 and (self.variances == "natural" or isinstance(self.base, Kronecker)):
            raise ValueError("Variances from curvature need a kl_weight above 0.")

    @property
    def _takes_curvature(self) -> bool:
        return isinstance(self.base, Kronecker | MeanField)

    def check(self, model: Any, tasks: int | None) -> None:
        if isinstance(model, BayesianNet):
            super().check(model, tasks)
        elif not callable(model):
            raise ValueError(f"The model must be a Pyro model or a cl.BayesianNet, not {model!r}.")
        elif self.variance_share:
            raise ValueError("variance_share is for a BayesianNet.")
        elif self.variances == "natural":
            raise ValueError("variances='natural' is for a BayesianNet. Your own model's are fitted to convergence.")
        if self.most_components and not (
            isinstance(model, BayesianNet) and set(model.trainable()) <= {*model.bayesian(), NOISE}
        ):
            raise ValueError(
                "most_components needs a BayesianNet with no point parameters, which components would share."
            )
        if self.optimizer == "lbfgs" and (isinstance(model, BayesianNet) or self.draws_gates):
            raise ValueError("optimizer='lbfgs' is for your own small models, and for mixtures with estimator='exact'.")

    def init(self, model: Any) -> State:
        if isinstance(model, BayesianNet):
            return super().init(model)
        return {"posterior": Posterior(), "parameters": {}, "observations": []}

    def defaults(self, model: Any, episode: Episode) -> dict[str, Any]:
        if episode.call is not None:
            return own_model_defaults(self, model, episode, episode.call)
        variances = self.variances or ("natural" if self._takes_curvature and self.kl_weight != 0 else "learned")
        return super().defaults(model, episode) | network_defaults(self, model, episode, variances)

    def update(self, model: Any, state: State, episode: Episode) -> State:
        if episode.call is not None:
            return fit_own_model(self, model, state, episode, episode.call)
        if self.most_components is not None:
            return adaptive_update(replace(self, most_components=None), self.most_components, model, state, episode)
        return super().update(model, state, episode)

    def watchers(self, guide: Guide, episode: Episode) -> list[Any]:
        if self.variances != "natural" and not guide.needs_curvature:
            return []
        weight = (self.curvature_weight or 1.0) / (self.kl_weight or 1.0)
        return [CurvatureSchedule(guide, episode, weight, self.smoothing or 0.0, self.variances == "natural")]

    def predictor(self, model: Any, state: State, head: int, draws: int) -> Predictor:
        if isinstance(model, BayesianNet):
            return super().predictor(model, state, head, draws)

        def predict(*args: Any, site: str | None = None, **kwargs: Any) -> Any:
            return own_model.predict(model, state["posterior"], state, (args, kwargs), site, draws)

        return predict
