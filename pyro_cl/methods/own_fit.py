"""Fitting a guide to one task of a user's own Pyro model."""

from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..effects.calls import Call, select_rows
from ..effects.plates import Message
from ..effects.prior import Model, local_sites, with_prior
from ..effects.substitution import Substitution, log_density
from ..effects.survey import survey
from ..elbo.bound import BoundELBO
from ..elbo.terms import Terms
from ..guides.covariance import FullCovariance
from ..guides.guide import Guide
from ..guides.mean_field import MeanField
from .episode import Episode
from .own_model import point_parameters
from .quasi_newton import converge
from .state import State

__all__ = ["fit_own_model", "own_model_defaults"]

_MOST_CORRELATED, _MOST_QUASI_NEWTON = 100, 20_000
"""Limits on the number of latent numbers."""
_MOST_SCORED_VALUES = 10_000_000
_QUASI_NEWTON_STEPS = 2000


def own_model_defaults(method: Any, model: Model, episode: Episode, call: Call) -> dict[str, Any]:
    """Untempered, and long enough to converge."""
    guide = Guide(model, None, *call)
    numbers = sum(site.shape.numel() for site in guide.sites.values())
    trial = BoundELBO(particles=2)
    trial.evaluate(model, guide, *call)
    is_random = guide.subsamples or method.batch_size not in ("auto", None)
    is_random |= method.draws_gates
    can_converge = numbers <= _MOST_QUASI_NEWTON and method.lr is None
    optimizer = method.optimizer or ("lbfgs" if can_converge and not is_random else "adam")
    family = FullCovariance() if numbers <= _MOST_CORRELATED else MeanField()
    shared = {"family": family, "batch_size": None, "optimizer": optimizer, "kl_weight": 1.0, "kl": "bound"}
    affordable = _MOST_SCORED_VALUES // (episode.size + numbers) if trial.particles.vectorise else 0
    # Noise can be whitened only with more than four particles for each latent number.
    fixed = max(32, min(affordable, max(512, 4 * numbers + 32))) // 2 * 2
    if optimizer == "lbfgs":
        if is_random:
            raise ValueError("optimizer='lbfgs' needs all the data in every step: no batch_size or subsample.")
        return shared | {"epochs": _QUASI_NEWTON_STEPS, "particles": fixed}
    # Adam moves a mean by about `lr` a step, so on its own it cannot reach data that are far from unit scale.
    warm_start = method.warm_start if method.warm_start is not None else fixed if can_converge else 0
    return shared | {
        "warm_start": warm_start,
        "epochs": method.epochs_for(episode, 1, 600 if warm_start else 3000, episode.size),
        "lr": 0.03 if warm_start else 0.05,
        "schedule": "cosine",
        "particles": max(2, min(affordable, 16)),
    }


def fit_own_model(method: Any, model: Model, state: State, episode: Episode, call: Call) -> State:
    """`method` is a resolved `VCL`."""
    prior = with_prior(model, state["posterior"])
    with point_parameters(model, state["parameters"], lambda: survey(prior, *call)) as points:
        guide = Guide(prior, method.family, *call, init_scale=method.init_scale)
        guide.local = local_sites(guide.sites.values(), episode.local)
        fit = _Fit(method, prior, guide, episode, call, method.foreign((model, call), guide))
        with pyro.validation_enabled(False):  # The guide's own first run has validated the data.
            if method.optimizer == "lbfgs":
                fit.converge(list(points.values()), method.particles, method.steps(episode))
            else:
                fit.descend(list(points.values()))
        learned = {name: leaf.detach().clone() for name, leaf in points.items()}
    return {
        "posterior": guide.posterior(),
        "parameters": state["parameters"] | learned,
        "observations": list(dict.fromkeys([*state["observations"], *guide.observations])),
    }


@dataclass
class _Fit:
    method: Any
    model: Model
    guide: Guide
    episode: Episode
    call: Call
    foreign: Any

    def converge(self, points: list[Tensor], particles: int, steps: int) -> None:
        elbo = BoundELBO(particles, self.method.kl_weight, self.method.kl, balanced=True)
        is_exact = self.guide.joint().is_exact
        own = [p for name, p in self.guide.named_parameters() if is_exact or not name.endswith("logits")]
        converge(
            own + points, lambda: elbo.evaluate(self.model, self.guide, *self.call), self.episode, steps, self.foreign
        )

    def descend(self, points: list[Tensor]) -> None:
        rates: dict[Tensor, Tensor] = {}
        cut = self._cut_sites()
        if self.method.warm_start:
            self.converge(points, self.method.warm_start, _QUASI_NEWTON_STEPS)
            # From here on, a step is measured in posterior standard deviations.
            located = [module for module in self.guide.modules() if isinstance(getattr(module, "loc", None), Tensor)]
            rates = {module.get_parameter("loc"): module().stddev.detach().view_as(module.loc) for module in located}
        elbo, size = self.method.elbo(), self.episode.size

        def loss(*rows: Tensor) -> Terms:
            if not rows:
                return elbo.evaluate(self.model, self.guide, *self.call)
            scaled = _Scaled(cut, size / len(rows[0]))(self.model)
            return elbo.evaluate(scaled, self.guide, *select_rows(self.call, rows[0]))

        batches = self.method.watched_batches(self.guide, self.episode, [])
        inputs = (() if len(rows) == size else (rows,) for rows, _ in batches)
        self.method.descend(
            [*self.guide.parameters(), *points], loss, inputs, self.episode, rates=rates, foreign=self.foreign
        )

    @torch.no_grad()
    def _cut_sites(self) -> set[str]:
        """The observed sites that shrink with a minibatch. Any other way of depending on the rows is refused."""
        if self.episode.steps_per_epoch(self.method.batch_size) == 1:
            return set()
        advice = "Leave batch_size unset, and subsample in the model with pyro.plate(..., subsample_size=)."
        values, runs = {name: draw[0] for name, draw in self.guide.joint().sample(1).items()}, []
        for call in (self.call, select_rows(self.call, torch.arange(self.method.batch_size))):
            try:
                with Substitution(self.guide.sites, values) as run:
                    self.model(*call[0], **call[1])
            except ValueError as error:
                raise ValueError(f"The model's latents or plates depend on its number of rows. {advice}") from error
            runs.append(run.observations)
        whole, part = runs
        cut = {n for n in whole.keys() & part.keys() if whole[n]["value"].numel() != part[n]["value"].numel()}
        cut |= {n for n in whole.keys() & part.keys() if whole[n]["fn"].batch_shape != part[n]["fn"].batch_shape}
        for name in (whole.keys() | part.keys()) - cut:
            if (
                name not in whole
                or name not in part
                or not torch.equal(log_density(whole[name]), log_density(part[name]))
            ):
                raise ValueError(f"Site {name!r} depends on the rows, but has no entry for each of them. {advice}")
        # A model that scales its own minibatches has done the job already.
        return {name for name in cut if torch.equal(*(torch.as_tensor(r[name]["scale"]) for r in runs))}


class _Scaled(Messenger):
    def __init__(self, names: set[str], scale: float) -> None:
        super().__init__()
        self.names, self.scale = names, scale

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.names:
            msg["scale"] = msg["scale"] * self.scale
