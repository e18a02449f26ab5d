"""Figure 1 of Phan et al. (2022): a Gaussian and a mixture, each fitted to a density with several modes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas
import pyro
import pyro.distributions as dist
import torch
from torch.distributions import Distribution

from ..guides.mixture import Mixture
from ..learner import Learner
from ..methods.vcl import VCL

__all__ = ["Fits", "fit_three_modes"]

_GRID = torch.linspace(-4, 4, 4001)


@dataclass(frozen=True)
class Fits:
    target: Distribution
    guides: Mapping[str, Any]

    def table(self) -> pandas.DataFrame:
        """Each component of each fit, with the fit's KL(q || target) by quadrature."""
        rows = []
        for name, guide in self.guides.items():
            log_q = guide.log_prob(_GRID)
            kl = torch.trapezoid(log_q.exp() * (log_q - self.target.log_prob(_GRID)), _GRID).item()
            rows += [(name, *part, kl) for part in torch.stack([guide.weights, guide.locs, guide.scales], 1).tolist()]
        return pandas.DataFrame(rows, columns=["guide", "weight", "mean", "sd", "kl"])

    def plot(self, ax: Any) -> Any:
        ax.fill_between(_GRID, self.target.log_prob(_GRID).exp(), color="lightgrey", label="target")
        for name, guide in self.guides.items():
            ax.plot(_GRID, guide.log_prob(_GRID).exp(), label=name)
        ax.set(xlim=(-2, 2), ylabel="density")
        ax.legend(frameon=False, fontsize="small")
        return ax


def fit_three_modes(
    weights: Sequence[float], means: Sequence[float], sd: float, starts: Mapping[str, Mapping[str, Any]]
) -> Fits:
    """Each guide is a mixture with a component for each of its starting `means`."""
    target = dist.MixtureSameFamily(dist.Categorical(torch.tensor(weights)), dist.Normal(torch.tensor(means), sd))

    def fit(start: Mapping[str, Any]) -> Distribution:
        family = Mixture(len(start["means"]), estimator="exact", init={"z": start["means"]})
        method = VCL(family, kl="sampled", init_scale=start["sd"])
        return Learner(lambda: pyro.sample("z", target), method).update().posterior["z"]

    return Fits(target, {name: fit(start) for name, start in starts.items()})
