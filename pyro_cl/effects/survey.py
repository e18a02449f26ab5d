"""Finding a model's latent sites, and where a guide should start each of them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, Unit
from torch import Tensor, nn
from torch.distributions import Distribution, biject_to, constraints

from ..distributions.unconstrained import scalar_support, support_of
from .member import Member
from .plates import Message, SiteHandler, select
from .prior import Carry, Model
from .site import HINT, Site

__all__ = ["Start", "Survey", "is_data", "survey"]

_PRIOR_DRAWS = 31
_PROBES = 2
_VAGUE = 10.0
_WEIGHT_JITTER = 0.1


@dataclass(frozen=True)
class Start:
    """A site's first unconstrained value, and how far from it other plausible values lie.

    Only a network's weight has a `prior_scale`.
    """

    loc: Tensor
    spread: Tensor
    prior_scale: Tensor | None = None
    is_random: bool = False

    @property
    def is_weight(self) -> bool:
        return self.prior_scale is not None

    @property
    def jitter(self) -> Tensor:
        return self.spread * (_WEIGHT_JITTER if self.is_weight else 1.0)

    def redraw(self) -> Tensor:
        """Another start, independent of this one unless it is pretrained or carried."""
        if self.is_random:  # A shuffle is a new draw from whatever initialiser the layer used.
            return self.loc.flatten()[torch.randperm(self.loc.numel())].view_as(self.loc)
        return self.loc + self.jitter * torch.randn_like(self.loc)


class Survey(SiteHandler):
    """What one run of a model shows. It keeps nothing of the model's data.

    Attributes:
        dependent: the sites whose prior depends on another latent.
        carry: the handler of the posterior that the model has as its prior, if it has one.
        subsamples: whether a plate draws a random subsample.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, Site] = {}
        self.starts: dict[str, Start] = {}
        self.observations: list[str] = []
        self.dependent: set[str] = set()
        self.carried: set[str] = set()
        self.carry: Carry | None = None
        self.subsamples = False

    def observed(self, msg: Message) -> None:
        if is_data(msg):
            self.observations.append(msg["name"])

    def latent(self, msg: Message) -> None:
        name, prior = msg["name"], msg["fn"]
        if name in self.sites:
            raise ValueError(f"The model samples {name!r} twice. Each site needs a name of its own.")
        hint = msg["infer"].get(HINT)
        support = _support(name, prior)
        shape = torch.Size(biject_to(support).inverse_shape(self.full_shape(msg)))
        plates = tuple(frame.name for frame in msg["cond_indep_stack"])
        site = self.sites[name] = Site(name, shape, support, len(prior.batch_shape), plates, hint and hint.layer)
        if isinstance(prior, Member) and isinstance(prior.offer, Carry):
            self.carry = prior.offer
            _check_same_support(site, prior.replaced)
            self.carried.add(name)
            self.starts[name] = _carried_start(prior, hint is not None)
        elif hint:
            self.starts[name] = Start(
                hint.start, hint.start.std(correction=0).expand(shape), prior.stddev, hint.is_random
            )
        else:
            self.starts[name] = _prior_start(prior, site)
        msg["value"] = site.transform(select(self.starts[name].loc, self.subsample(msg, site)))


def survey(model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Survey:
    found = Survey()
    with torch.no_grad(), poutine.block():
        try:
            with found:
                model(*args, **kwargs)
        except _Discrete as error:
            raise ValueError(f"{error}{_missing_data(model, args, kwargs)}") from None
        if not found.observations and (advice := _missing_data(model, args, kwargs)):
            raise ValueError(f"The model observes nothing, so its data would be fitted as latents.{advice}")
        if not found.sites:
            raise ValueError("The model has no latent sites. A plain nn.Module needs cl.BayesianNet around it.")
        open_priors = {n for n, start in found.starts.items() if not start.is_weight and n not in found.carried}
        if open_priors and len(found.sites) > 1:
            found.dependent = _dependent(model, args, kwargs, found, open_priors)
    found.subsamples = any(index is not None for index in found.indices.values())
    found.indices = {}
    return found


def is_data(msg: Message) -> bool:
    """Whether an observed site is data, as opposed to `pyro.deterministic` or `pyro.factor`."""
    distribution = msg["fn"]
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return not isinstance(distribution, Delta | Unit)


class _Discrete(Exception):
    pass


def _support(name: str, prior: Distribution) -> constraints.Constraint:
    support = support_of(prior)
    if support.is_discrete:
        raise _Discrete(
            f"Site {name!r} is a discrete latent, and guides here are continuous. "
            "Sum it out in the model, for instance with MixtureSameFamily."
        )
    try:
        biject_to(support)
    except NotImplementedError:
        raise ValueError(f"Site {name!r} has the support {support}, which has no map to the real line.") from None
    return support


def _check_same_support(site: Site, declared: Distribution | None) -> None:
    if declared is None:  # A plate outside has expanded the site.
        return
    support = support_of(declared)
    ends = [
        (getattr(scalar_support(s), end, None) for s in (site.support, support))
        for end in ("lower_bound", "upper_bound")
    ]
    for old, new in ends:
        if (old is None) != (new is None) or (
            old is not None and not torch.isin(torch.as_tensor(new), torch.as_tensor(old)).all()
        ):
            raise ValueError(
                f"Site {site.name!r} now has the support {support}, but its carried posterior lies on {site.support}. "
                "Give it one support in all tasks, or name it in local=."
            )


def _missing_data(model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    inner = inspect.unwrap(model)
    arguments = inspect.signature(inner.forward if isinstance(inner, nn.Module) else inner).bind(*args, **kwargs)
    arguments.apply_defaults()
    unset = [name for name, value in arguments.arguments.items() if value is None]
    return f" Its argument {unset[0]!r} is None: if that is the data, pass it." if unset else ""


def _prior_start(prior: Distribution, site: Site) -> Start:
    """The prior's median and spread. A vague prior's median can be absurd, so there it is 0."""
    try:
        draws = site.transform.inv(prior.sample(torch.Size([_PRIOR_DRAWS])))
    except NotImplementedError:  # an improper prior
        return Start(torch.zeros(site.shape), torch.ones(site.shape))
    for dim, size in enumerate(site.shape, 1):
        if draws.shape[dim] != size:  # a subsampled plate
            draws = draws.narrow(dim, 0, 1)
    median = draws.median(0).values
    spread = 1.5 * (draws - median).abs().median(0).values
    usable = median.isfinite() & (spread < _VAGUE if not site.is_real else spread.isfinite())
    loc = torch.where(usable & (median.abs() > spread), median, 0.0)
    return Start(loc.expand(site.shape).clone(), torch.where(usable, spread.clamp(max=_VAGUE), 1.0).expand(site.shape))


def _carried_start(prior: Member, is_weight: bool) -> Start:
    (factor,) = prior.group.over([prior.site.name]).factors
    try:
        mean, stddev = factor.distribution.mean, factor.distribution.stddev
    except NotImplementedError:
        stddev, mean = torch.std_mean(factor.distribution.sample(torch.Size([1000])), 0)
    stddev = stddev.reshape(prior.site.shape)
    return Start(mean.reshape(prior.site.shape), stddev, stddev if is_weight else None)


class _Probe(SiteHandler):
    """Moves every latent off its start, and scores each prior at the unmoved value."""

    def __init__(self, found: Survey, shifts: Mapping[str, Tensor], names: set[str]) -> None:
        super().__init__()
        self.found, self.shifts, self.names = found, shifts, names
        self.scores: dict[str, Tensor] = {}

    def latent(self, msg: Message) -> None:
        name = msg["name"]
        if name not in self.found.sites:
            return
        site, loc = self.found.sites[name], self.found.starts[name].loc
        subsample = self.subsample(msg, site)
        if name in self.names:
            unmoved = site.transform(select(loc, subsample))
            if not torch.allclose(biject_to(support_of(msg["fn"]))(select(loc, subsample)), unmoved):
                raise ValueError(
                    f"The support of site {name!r} depends on another latent, so no fixed posterior describes it. "
                    "Sample it on a fixed range, such as Uniform(0, 1), and rescale the value in the model."
                )
            # Away from the centre too, where a change of sign in the prior's mean would not show.
            elsewhere = site.transform(select(loc + 0.7, subsample))
            self.scores[name] = torch.stack([msg["fn"].log_prob(unmoved), msg["fn"].log_prob(elsewhere)])
        msg["value"] = site.transform(select(loc + self.shifts.get(name, 0.0), subsample))


def _dependent(
    model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any], found: Survey, names: set[str]
) -> set[str]:
    def scores(shifts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        probe = _Probe(found, shifts, names)
        with torch.random.fork_rng(devices=[]), pyro.validation_enabled(False), probe:  # the same subsample each time
            model(*args, **kwargs)
        return probe.scores

    draws = [
        {name: 2 * start.spread.clamp(max=1.0) * torch.randn_like(start.loc) for name, start in found.starts.items()}
        for _ in range(_PROBES)
    ]
    unmoved = scores({})
    moved = [scores({name: sign * shift for name, shift in draw.items()}) for draw in draws for sign in (1, -1)]
    return {name for name in unmoved if any(name not in m or not torch.equal(m[name], unmoved[name]) for m in moved)}
