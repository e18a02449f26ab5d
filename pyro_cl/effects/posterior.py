"""A fitted guide, frozen."""

import copy
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..distributions.constrained import constrain, quantiles
from ..distributions.gaussian import without_events
from ..distributions.joint import Factor, Joint
from .site import Site

if TYPE_CHECKING:
    import pandas

__all__ = ["Fit", "Posterior", "joint_of"]


@dataclass(frozen=True, eq=False)
class Fit:
    """The module that `family` built for some sites. Calling the module gives their distribution."""

    sites: tuple[Site, ...]
    family: Any
    module: nn.Module

    def factor(self) -> Factor:
        return Factor({site.name: site.shape for site in self.sites}, without_events(self.module()))

    def frozen(self) -> "Fit":
        module = copy.deepcopy(self.module).requires_grad_(False)
        module.zero_grad()
        return Fit(self.sites, self.family, module)


def joint_of(factors: Iterable[Factor]) -> Joint:
    """The product of `factors`, newest first. Older shared mixtures, such as unused heads, take the newest gate."""
    factors = list(factors)
    shared = [(i, f.mixture) for i, f in enumerate(factors) if f.mixture and f.mixture.shared]
    for i, mixture in shared[1:]:
        logits = shared[0][1].logits
        changes = {"logits": logits} if logits.shape == mixture.logits.shape else {"shared": False}
        factors[i] = Factor(factors[i].shapes, mixture.replace(**changes))
    return Joint(factors)


class Posterior(Mapping[str, Distribution]):
    """Frozen distributions by site. `posterior[name]` is a site's marginal, on the site's own support.

    Attributes:
        joint: the distribution of all sites together, in unconstrained space.
        local: the sites that belong to the last task alone, or `None` if the user has not said.
    """

    def __init__(self, fits: Iterable[Fit] = (), local: Iterable[str] | None = None) -> None:
        self.fits = tuple(fits)
        self.identity = uuid.uuid4()  # Unlike `id`, a copy keeps it.
        self.local = None if local is None else tuple(local)
        self.sites = {site.name: site for fit in self.fits for site in fit.sites}

    @cached_property
    def joint(self) -> Joint:
        return joint_of(fit.factor() for fit in self.fits)

    def __getitem__(self, name: str) -> Distribution:
        if name not in self.sites:
            raise KeyError(f"The posterior has no site {name!r}. It has: {', '.join(self.sites)}.")
        (factor,) = self.joint.over([name]).factors
        return constrain(factor.distribution, self.sites[name].shape, self.sites[name].support)

    def __iter__(self) -> Iterator[str]:
        return iter(self.sites)

    def __len__(self) -> int:
        return len(self.sites)

    def __contains__(self, name: object) -> bool:
        return name in self.sites

    def sample(self, sample_shape: Sequence[int] = ()) -> dict[str, Tensor]:
        """Joint draws of all sites."""
        draws = self.joint.sample(torch.Size(sample_shape).numel())
        return {n: s.transform(draws[n].reshape((*sample_shape, *s.shape))) for n, s in self.sites.items()}

    def log_prob(self, values: Mapping[str, Tensor]) -> Tensor:
        """The joint log density of the given sites, with the others integrated out."""
        free, jacobian = {}, torch.tensor(0.0)
        for name, value in values.items():
            self[name]
            site = self.sites[name]
            inverse = site.transform.inv(value)
            lead = inverse.shape[: inverse.dim() - len(site.shape)]
            free[name] = inverse.reshape(-1, *site.shape)
            jacobian = jacobian + site.transform.log_abs_det_jacobian(inverse, value).reshape(*lead, -1).sum(-1)
        return self.joint.over(free).log_prob(free).reshape(jacobian.shape) - jacobian

    def quantiles(self, probabilities: Sequence[float]) -> dict[str, Tensor]:
        """Each site's quantiles, stacked along a first dimension."""
        if not all(0 < level < 1 for level in probabilities):
            raise ValueError(f"Quantile levels must lie strictly between 0 and 1, not {list(probabilities)}.")
        return {name: quantiles(self[name], probabilities) for name in self}

    def summary(self, interval: float = 0.9, most_rows: int = 100) -> "pandas.DataFrame":
        """Mean, standard deviation, median and central interval of each coordinate.

        A site with more than `most_rows` coordinates gets one row, of the average mean and standard deviation.
        """
        import pandas

        levels = [(1 - interval) / 2, 0.5, (1 + interval) / 2]
        rows = {}
        for name, marginal in self.items():
            mean, stddev = marginal.mean.cpu(), marginal.stddev.cpu()
            if mean.numel() > most_rows:
                rows[f"{name} (average of {mean.numel():,})"] = [mean.mean().item(), stddev.mean().item()] + [None] * 3
                continue
            table = torch.cat([mean[None], stddev[None], quantiles(marginal, levels).cpu()])
            for index in np.ndindex(*mean.shape):
                rows[f"{name}{list(index) if index else ''}"] = table[(slice(None), *index)].tolist()
        columns = ["mean", "sd", *(f"{100 * level:g}%" for level in levels)]
        return pandas.DataFrame.from_dict(rows, orient="index", columns=columns, dtype=float)

    def __repr__(self) -> str:
        return f"Posterior({', '.join(self.sites)})"

    def _repr_html_(self) -> str:
        return self.summary(most_rows=20).to_html(float_format="{:.4g}".format, na_rep="")
