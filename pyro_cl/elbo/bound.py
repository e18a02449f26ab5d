"""The ELBO with Theorem 1 of Phan et al. (2022) in place of a mixture's KL."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from pyro.infer import ELBO
from torch import Tensor
from torch.distributions import Distribution, Normal

from ..distributions.joint import Joint
from ..effects.member import Member
from ..effects.particles import Particles
from ..effects.plates import Message
from ..effects.prior import Carry, Model
from ..effects.site import HINT
from ..effects.substitution import Substitution
from ..guides.guide import Guide, missing_site
from ..settings import check_choice, check_count, check_number
from .divergence import divergences
from .foreign import foreign_terms
from .terms import Terms

__all__ = ["BoundELBO"]


class BoundELBO(ELBO):
    """Expected log likelihood minus the KL: exact for Gaussians, and Theorem 1's bound for mixtures.

    A prior that has no closed form against the guide, such as a Beta or one that depends on another latent,
    gets an unbiased sampled term, and `terms.sampled` names its site. No other site is sampled unasked.

    Args:
        particles: draws for each expectation.
        kl_weight: below 1, it tempers the posterior.
        kl: "bound", or "sampled" for an estimate of the true KL at every site.
        fast: whether to vectorise the particles and draw layers' outputs in place of their weights.
        balanced: use stratified, moment-matched Gaussian noise and sum in float64, for fits on fixed noise.
            Each component then stands alone, whatever the estimator.
        variance_share: for a mean-field guide, the share of its variance that the likelihood's draws have.

    Attributes:
        terms: the parts of the last evaluation.
    """

    def __init__(
        self,
        particles: int = 1,
        kl_weight: float = 1.0,
        kl: str = "bound",
        *,
        fast: bool = True,
        balanced: bool = False,
        variance_share: float | None = None,
    ) -> None:
        check_count("particles", particles)
        check_number("kl_weight", kl_weight, zero=True)
        check_number("variance_share", variance_share)
        check_choice("kl", kl, ["bound", "sampled"])
        super().__init__(num_particles=particles)
        self.kl_weight, self.closed, self.balanced = kl_weight, kl == "bound", balanced
        self.particles, self.variance_share = Particles(fast), variance_share
        self.terms: Terms | None = None

    def evaluate(self, model: Model, guide: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Terms:
        """The ELBO's parts, with gradients. Unlike the methods that `SVI` calls, it registers no parameters."""
        if isinstance(guide, Guide):
            return self._own(model, guide, args, kwargs)
        draws = [foreign_terms(model, guide, args, kwargs, self.closed) for _ in range(self.num_particles)]
        names = {name: None for draw in draws for name in draw.divergences}
        kls = {
            n: torch.stack([d.divergences[n] for d in draws if n in d.divergences]).sum() / len(draws) for n in names
        }
        log_likelihood = torch.stack([draw.log_likelihood for draw in draws]).mean()
        return replace(draws[0], log_likelihood=log_likelihood, divergences=kls, kl_weight=self.kl_weight)

    def _own(self, model: Model, guide: Guide, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Terms:
        q = guide.joint()
        particle = _Particle(lambda: model(*args, **kwargs), guide, q, torch.float64 if self.balanced else None)
        branches = []
        for weight, branch, count in self._branches(q, hard=bool(guide.dependent) or guide.subsamples):
            columns = self.particles.map(particle, branch, guide.sites, count, self.balanced)
            branches.append([weight * column.mean() for column in columns])
        log_likelihood, *scores = (sum(column[1:], column[0]) for column in zip(*branches, strict=True))
        in_run = dict(zip(particle.scored, scores, strict=True))

        kls = {name: in_run.pop(name) for name in particle.complete}
        sampled = list(kls)
        rest = q.over(set(q.names) - kls.keys()) if kls else q
        options: dict[str, Any] = {"closed": self.closed, "particles": self.num_particles, "balanced": self.balanced}
        for names, term, is_sampled in divergences(rest, particle.run, set(particle.scored), **options):
            kls[" + ".join(names)] = sum((in_run[name] for name in names if name in in_run), term)
            sampled += names if is_sampled else []
        if guide.prior_log_weights is not None:
            log_likelihood = log_likelihood - _tempering(q, guide.prior_log_weights, particle.run)
        return Terms(log_likelihood, kls, tuple(sampled), self.kl_weight, tuple(particle.run.observations))

    def _branches(self, q: Joint, hard: bool) -> Iterator[tuple[Tensor | float, Joint, int]]:
        """Joints without gates, with their weights and particles. A prior that particles score needs `hard` gates."""
        if self.variance_share:
            if not all(isinstance(factor.distribution, Normal) for factor in q.factors):
                raise ValueError("variance_share needs a MeanField guide.")
            q = q.narrowed(self.variance_share)
        if q.is_exact:
            return ((weight, branch, self.num_particles) for weight, branch in q.branches())
        if self.balanced and q.gate:  # One fixed draw of the gates would leave most components unfitted.
            shares = q.gate.weights.detach().reshape(q.gate.count, -1).mean(1)
            return ((share, q.component(k), self.num_particles) for k, share in enumerate(shares))
        # Particles that share one draw of the gates are still unbiased, and can share their layers' moments.
        draws = 1 if self.particles.fast else self.num_particles
        return ((1 / draws, q.collapse(hard), self.num_particles // draws) for _ in range(draws))

    def differentiable_loss(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> Tensor:
        terms = self.evaluate(model, guide, args, kwargs)
        if isinstance(guide, Guide):
            guide.register()
        self.terms = terms.detach()
        loss = terms.loss
        if not loss.isfinite():
            raise FloatingPointError(
                f"The loss is {loss.item()}, because of {terms.blame()}. Look for NaN in the data."
            )
        return loss

    def loss(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> float:
        with torch.no_grad():
            return self.differentiable_loss(model, guide, *args, **kwargs).item()

    def loss_and_grads(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> float:
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        loss.backward()
        return loss.item()

    def _get_trace(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("BoundELBO makes no traces.")


def _tempering(q: Joint, prior_log_weights: Tensor, run: Substitution) -> Tensor:
    """0, with the gradient of N KL(pi || pi_prior). It moves the optimum to pi_k ~ pi_prior,k exp(ELBO_k / N)."""
    assert q.gate is not None
    size = sum(msg["scale"] * msg["value"].shape[:1].numel() for msg in run.observations.values())
    divergence = size * (q.gate.weights * (q.gate.log_weights - prior_log_weights)).sum()
    return divergence - divergence.detach()


def _is_fixed(msg: Message) -> bool:
    return isinstance(msg["fn"], Member) or HINT in msg["infer"]


class _Particle:
    """One run of the model: its log likelihood, then the part of each KL that only a run can score.

    Attributes:
        scored: the sites whose prior can differ between particles. Each gives -log p.
        complete: those of them that a subsample cuts. They give log q - log p, which is their whole KL.
    """

    run: Substitution

    def __init__(self, call: Callable[[], Any], guide: Guide, q: Joint, dtype: torch.dtype | None) -> None:
        self.call, self.guide, self.q, self.dtype = call, guide, q, dtype
        self.scored: list[str] = []
        self.complete: dict[str, Distribution] = {}

    def __call__(self, values: dict[str, Tensor]) -> tuple[Tensor, ...]:
        with Substitution(self.guide.sites, values) as run:
            self.call()
        self._check(run)
        self.run = run
        # The guide saw its carried sites under a fixed prior. Under any other, assume nothing.
        varying = self.guide.dependent | self.guide.carried | run.subsamples.keys()
        self.scored = [n for n, msg in run.latents.items() if n in varying and not _is_fixed(msg)]
        scores = {name: -run.log_prior(name, self.dtype) for name in self.scored}
        for group in self.q.groups() if run.subsamples else []:
            if group.is_elementwise and (name := group.names[0]) in scores.keys() & run.subsamples.keys():
                self.complete[name] = group.factors[0].distribution
                scores[name] = scores[name] + run.log_guide(name, self.complete[name], self.dtype)
        return run.log_likelihood(self.dtype), *scores.values()

    def _check(self, run: Substitution) -> None:
        for name in run.others:
            if name in self.guide.observations:
                raise ValueError(f"Site {name!r} has no data in this call. An ELBO needs the observations.")
            raise missing_site(name)
        for msg in run.latents.values():
            if isinstance(offer := getattr(msg["fn"], "offer", None), Carry):
                self.guide.check_prior(offer.posterior)
        if changed := run.latents.keys() ^ getattr(self, "run", run).latents.keys():
            raise ValueError(f"Whether the model samples {min(changed)!r} is random. Sample it in every run.")
