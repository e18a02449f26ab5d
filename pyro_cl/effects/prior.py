"""A posterior as the next prior."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch.distributions import Distribution

from ..distributions.joint import Joint
from .member import Offer
from .plates import Message, SiteHandler
from .posterior import Posterior
from .site import Patterns, Site, matching

__all__ = ["Carry", "Model", "local_sites", "with_prior"]

Model = Callable[..., Any]


def with_prior(model: Model, posterior: Mapping[str, Distribution], local: Patterns | None = None) -> Model:
    """`model` with `posterior` in place of its priors. Sites that the posterior lacks keep their own.

    Args:
        posterior: from `Guide.posterior()`, whose joint distribution is carried, or distributions by site.
        local: sites that belong to one task, and so keep the model's prior. The default is the guide's choice.
    """
    if not isinstance(posterior, Posterior):
        return _WithPrior(model, partial(_Replace, posterior))
    named = local_sites(posterior.sites.values(), posterior.local if local is None else local)
    carried = [name for name in posterior if name not in named]
    joint = posterior.joint.over(carried)
    return _WithPrior(model, partial(Carry, posterior, joint))


def local_sites(sites: Iterable[Site], local: Patterns | None) -> list[str]:
    """The sites that `local` names. If it is `None`, no site may be in a plate."""
    by_name = {site.name: site for site in sites}
    if local is not None:
        return matching(local, by_name, "latent site", later=True)
    if unclear := [name for name, site in by_name.items() if site.plates]:
        raise ValueError(
            f"Site {unclear[0]!r} is inside plate {by_name[unclear[0]].plates[0]!r}, which does not say whether the "
            f"next task has the same members. If they are new, pass local={unclear}. If they are the same, pass "
            "local=[] and their posterior is carried."
        )
    return []


class Carry(Offer):
    """Offers a posterior's carried sites, and lets a guide find the posterior through them."""

    def __init__(self, posterior: Posterior, joint: Joint) -> None:
        super().__init__(joint, posterior.sites)
        self.posterior = posterior
        self.seen: set[str] = set()

    def latent(self, msg: Message) -> None:
        self.seen.add(msg["name"])
        super().latent(msg)

    def observed(self, msg: Message) -> None:
        self.seen.add(msg["name"])

    def check(self) -> None:
        if self.groups and not self.seen & self.sites.keys():
            raise ValueError(
                f"The model has none of the posterior's sites ({', '.join(self.sites)}). Is it the same model?"
            )


class _Replace(SiteHandler):
    def __init__(self, priors: Mapping[str, Distribution]) -> None:
        super().__init__()
        self.priors = priors
        self.seen: list[str] = []

    def latent(self, msg: Message) -> None:
        self.seen.append(msg["name"])
        old, new = msg["fn"], self.priors.get(msg["name"])
        if new is None:
            return
        if len(new.event_shape) < old.event_dim:
            new = new.expand(old.shape()[: len(old.shape()) - len(new.event_shape)])
            new = new.to_event(old.event_dim - len(new.event_shape))
        if new.event_shape != old.event_shape:
            raise ValueError(f"Site {msg['name']!r} has event shape {old.event_shape}, not {new.event_shape}.")
        msg["fn"] = new.expand(old.batch_shape)

    def check(self) -> None:
        matching(self.priors, self.seen, "latent site")


class _WithPrior:
    def __init__(self, model: Model, handler: Callable[[], Carry | _Replace]) -> None:
        self.__wrapped__, self.handler = model, handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = self.handler()
        with handler:
            result = self.__wrapped__(*args, **kwargs)
        handler.check()
        return result
