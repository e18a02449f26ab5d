"""A guide for any Pyro model."""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from ..distributions.gaussian import value_shape
from ..distributions.joint import MOST_BRANCHES, Joint
from ..effects.calls import count_rows, rows_per_chunk, select_rows
from ..effects.member import Offer
from ..effects.plates import Message
from ..effects.posterior import Posterior, joint_of
from ..effects.prior import Model, local_sites
from ..effects.site import Patterns, Site
from ..effects.survey import survey
from ..settings import check_number
from .auto import as_family
from .builder import Builder
from .kronecker import Rotated
from .mean_field import MeanField
from .mixture import Mixture
from .natural import NaturalVariances
from .starts import Batches, separate_fits

__all__ = ["Guide"]

_FIT_STEPS = 200


class Guide(nn.Module):
    """Finds the latent sites of `model` and applies `family` to them. Its parameters exist at once.

    Where the model's prior comes from `with_prior`, the guide starts from that posterior.

    Args:
        args, kwargs: arguments for one run of the model, observations included. They are not kept.
        local: sites that belong to this task alone, which `with_prior` will not carry.
        init_scale: the first standard deviation of new sites, in unconstrained space.
        batches: the steps of each fit for `Mixture(init="fits")`. The default is 200 steps on `args`.

    >>> import pyro_cl as cl
    >>> def model(y):
    ...     mean = pyro.sample("mean", pyro.distributions.Normal(0.0, 1.0))
    ...     pyro.sample("y", pyro.distributions.Normal(mean, 1.0), obs=y)
    >>> Guide(model, cl.MeanField(), args=(torch.tensor(2.0),)).posterior()
    Posterior(mean)
    """

    def __init__(
        self,
        model: Model,
        family: Any = None,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        local: Patterns | None = None,
        init_scale: float | None = None,
        batches: Batches | None = None,
    ) -> None:
        super().__init__()
        check_number("init_scale", init_scale)
        if isinstance(args, Tensor):
            raise ValueError("args must be a tuple of the model's arguments: write args=(x,).")
        call = tuple(args), kwargs or {}
        found = survey(model, *call)
        self.family = as_family(MeanField() if family is None else family)
        self.run_model = functools.partial(model)  # hidden, so that a model that is a module stays no part of us
        self.observations, self.dependent = found.observations, found.dependent
        self.carried, self.subsamples = found.carried, found.subsamples
        self.prefix = f"guide-{uuid.uuid4().hex[:12]}"

        previous = found.carry.posterior if found.carry else Posterior()
        carried = found.carry.groups.keys() if found.carry else set[str]()
        if local is None and previous.local is not None:
            local = [name for name in found.sites if name in previous and name not in carried]
        self.local = None if local is None else local_sites(found.sites.values(), local)
        unused = [fit for fit in previous.fits if all(site.name not in found.sites for site in fit.sites)]
        self.kept = [fit for fit in unused if all(site.name in carried for site in fit.sites)]

        # A carried site that this task skips must still follow the sites that it is correlated with.
        touched = [site for fit in previous.fits if fit not in self.kept for site in fit.sites]
        self.sites = {site.name: site for site in touched if site.name in carried} | found.sites
        steps = batches or (lambda: itertools.repeat(call, _FIT_STEPS))
        fits = functools.cache(functools.partial(separate_fits, model, found, steps))
        self.builder = Builder(self.family, found.starts, previous, carried, init_scale)
        blocks = self.family.partition(list(self.sites.values()))
        self.fits = [self.builder.fit(sites, None if carried else fits) for sites in blocks]
        self.blocks = nn.ModuleList(fit.module for fit in self.fits)
        self.family.tie(list(self.blocks))
        self.needs_curvature = self.has_bases = any(isinstance(module, Rotated) for module in self.modules())
        self._check()
        is_network = all(start.is_weight for start in found.starts.values())
        is_tempered = is_network and isinstance(self.family, Mixture) and self.family.is_tempered
        gate = self.joint().gate if is_tempered else None
        self.prior_log_weights = None if gate is None else gate.log_weights.detach()

    def _check(self) -> None:
        with torch.no_grad():
            joint = self.joint()
        for factor in joint.factors:
            wanted, given = (sum(shape.numel() for shape in factor.shapes.values()), value_shape(factor.distribution))
            if given.numel() != wanted or not factor.distribution.has_rsample:
                raise ValueError(
                    f"{type(self.family).__name__} must give {', '.join(factor.shapes)} a distribution with rsample "
                    f"over {wanted} numbers. It gave {type(factor.distribution).__name__} of shape {tuple(given)}."
                )
        if joint.is_exact and joint.count_branches() > MOST_BRANCHES:
            raise ValueError(
                f"estimator='exact' sums over every combination of components, and these gates have more than "
                f"{MOST_BRANCHES}. Use gate='network', or another estimator."
            )

    def check_prior(self, prior: Posterior) -> None:
        """`consolidate` adds to the prior that the guide was built on, so under any other it would lose tasks."""
        if self.has_bases and prior.identity != self.builder.previous.identity:
            raise ValueError("A Kronecker guide belongs to one prior. Build a new one: cl.Guide(next_model, ...).")

    def joint(self) -> Joint:
        """The current distribution of the guide's sites, in unconstrained space, with gradients."""
        return Joint(fit.factor() for fit in self.fits)

    def posterior(self) -> Posterior:
        """A frozen copy, which also holds the carried sites that this task did not use."""
        if self.needs_curvature:
            raise ValueError(
                "A Kronecker guide is no posterior until it has seen the task: call guide.consolidate(x, y)."
            )
        return Posterior([fit.frozen() for fit in self.fits] + self.kept, self.local)

    def consolidate(self, *args: Any, curvature_weight: float = 1.0, smoothing: float = 0.0, **kwargs: Any) -> None:
        """Give Kronecker layers the precision prior + `curvature_weight` x Fisher, from all of a task's data.

        The other arguments are the model's. Other families need no such pass, and ignore it.
        """
        check_number("curvature_weight", curvature_weight)
        if not self.has_bases:
            return
        call = args, kwargs
        step = min(rows_per_chunk(arg[0]) for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor) and arg.dim())
        chunks = torch.arange(count_rows(call)).split(step)
        variances = self.natural_variances(lambda module: isinstance(module, Rotated))
        variances.consolidate(lambda: (select_rows(call, rows) for rows in chunks), curvature_weight, smoothing)
        self.needs_curvature = False

    def natural_variances(self, chosen: Callable[[nn.Module], bool]) -> NaturalVariances:
        return NaturalVariances(self.run_model, self.fits, self.builder.prior_precisions, chosen)

    def anneal(self, fraction: float) -> None:
        """Set annealed temperatures to where they are after this fraction of the task's steps."""
        for module in self.blocks:
            if hasattr(module, "anneal"):
                module.anneal(fraction)  # type: ignore[operator]

    def register(self) -> None:
        """Show the parameters to `SVI`, under names that no other guide has."""
        for name, parameter in self.named_parameters():
            pyro.param(f"{self.prefix}.{name}", parameter)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Draw every latent site. This runs the model, so plates and subsamples are always the model's own."""
        joint = joint_of(fit.factor() for fit in self.fits + self.kept)
        self.register()
        sites = {site.name: site for fit in self.fits + self.kept for site in fit.sites}
        proposal = _Proposal(joint, sites, self.observations)
        with contextlib.suppress(_AllDrawn), proposal:
            self.run_model(*args, **kwargs)
        return proposal.values

    def __getstate__(self) -> dict[str, Any]:
        for parameter in self.parameters():
            vars(parameter).pop("unconstrained", None)  # `pyro.param` leaves this weak reference, and sets it anew.
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"prefix": f"guide-{uuid.uuid4().hex[:12]}"})


def missing_site(name: str) -> ValueError:
    return ValueError(
        f"The model has a latent site {name!r} that this guide was built without. Build a guide with these "
        "arguments: cl.Guide(cl.with_prior(model, guide.posterior()), family, args=...)."
    )


class _Proposal(Offer):
    def __init__(self, joint: Joint, sites: Mapping[str, Site], observations: Sequence[str]) -> None:
        super().__init__(joint, sites)
        self.observations = observations

    def latent(self, msg: Message) -> None:
        if msg["name"] in self.observations:  # data left out for a prediction
            msg["stop"] = True
        elif msg["name"] not in self.groups:
            raise missing_site(msg["name"])
        super().latent(msg)

    def observed(self, msg: Message) -> None:
        msg["stop"] = True

    def _pyro_post_sample(self, msg: Message) -> None:
        super()._pyro_post_sample(msg)
        # Pyro counts a guide's plates from its latents alone, so its particles may lie on the data's dimension.
        is_vectorised = any(len(member.batch_shape) > member.site.batch_dims for member in self.members.values())
        if is_vectorised and self.values.keys() == self.sites.keys():
            raise _AllDrawn


class _AllDrawn(Exception):
    pass
