"""The parts of an ELBO."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

__all__ = ["Terms"]


@dataclass(frozen=True)
class Terms:
    """One evaluation of an ELBO.

    Attributes:
        log_likelihood: the expected log likelihood, scaled up to the whole data set.
        divergences: the KL, or its bound, by site. Sites that are tied together have one joined name.
        sampled: the sites whose KL is a Monte Carlo estimate.
        observed: the sites that the likelihood covers.
    """

    log_likelihood: Tensor
    divergences: dict[str, Tensor]
    sampled: tuple[str, ...] = ()
    kl_weight: float = 1.0
    observed: tuple[str, ...] = ()

    @property
    def kl(self) -> Tensor:
        return sum(self.divergences.values(), torch.zeros(()))

    @property
    def loss(self) -> Tensor:
        return self.kl_weight * self.kl - self.log_likelihood

    def detach(self) -> "Terms":
        divergences = {name: term.detach() for name, term in self.divergences.items()}
        return replace(self, log_likelihood=self.log_likelihood.detach(), divergences=divergences)

    def blame(self) -> str:
        """Which term is not finite."""
        broken = [name for name, term in self.divergences.items() if not term.isfinite()]
        return f"the KL of site {broken[0]!r}" if broken else f"the likelihood of site {', '.join(self.observed)!r}"
