"""The ELBO of a guide that is any Pyro callable."""

from collections.abc import Mapping
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor
from torch.distributions import kl_divergence

from ..effects.prior import Model
from ..effects.substitution import log_density
from .terms import Terms

__all__ = ["foreign_terms"]


def foreign_terms(model: Model, guide: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any], closed: bool) -> Terms:
    """One particle. With `closed`, the guide's sites must be independent, as for `TraceMeanField_ELBO`."""
    guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
    model_trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(*args, **kwargs)
    proposed, priors = (
        {name: site for name, site in prune_subsample_sites(trace).nodes.items() if site["type"] == "sample"}
        for trace in (guide_trace, model_trace)
    )
    observed = {name: priors.pop(name) for name, site in list(priors.items()) if site["is_observed"]}
    if missing := priors.keys() - proposed.keys():
        raise ValueError(f"The guide has no site {min(missing)!r}, which the model has.")
    divergences = {}
    for name, site in proposed.items():
        if not getattr(site["fn"], "has_rsample", False):
            raise ValueError(f"The guide's site {name!r} has no rsample, which BoundELBO needs.")
        if closed:
            divergences[name] = _closed(name, site, priors.get(name))
        else:
            divergences[name] = log_density(site) - (log_density(priors[name]) if name in priors else 0.0)
    log_likelihood = sum(map(log_density, observed.values()), torch.zeros(()))
    return Terms(log_likelihood, divergences, () if closed else tuple(divergences), observed=tuple(observed))


def _closed(name: str, site: Any, prior: Any) -> Tensor:
    try:
        if prior is None or isinstance(site["fn"], Delta):
            raise NotImplementedError
        return scale_and_mask(kl_divergence(site["fn"], prior["fn"]), prior["scale"], prior["mask"]).sum()
    except NotImplementedError:
        raise ValueError(
            f"This guide has no closed-form KL at site {name!r}. Ask for an estimate with BoundELBO(kl='sampled'), "
            "or use cl.Guide, which also takes an autoguide class as its family."
        ) from None
