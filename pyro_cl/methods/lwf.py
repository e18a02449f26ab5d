"""Learning without forgetting (Li and Hoiem 2016), as in equation 20 of Lee et al. (2017)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from ..models.likelihoods import Bernoulli, Categorical
from ..models.net import BayesianNet
from ..models.network import Weights
from ..settings import check_number
from .episode import Episode
from .point import Penalty, PointMethod
from .state import State

__all__ = ["LwF", "distillation"]


@dataclass(frozen=True, kw_only=True)
class LwF(PointMethod):
    """Keeps each old task's predictions on the new inputs close to those of the network that learned it.

    Args:
        strength: lambda, the weight of each old task against the new one.
        temperature: divides a classifier's logits in those predictions.
    """

    strength: float = 1.0
    temperature: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("strength", self.strength, zero=True)
        check_number("temperature", self.temperature)

    def init(self, model: Any) -> State:
        return super().init(model) | {"networks": []}

    def update(self, model: Any, state: State, episode: Episode) -> State:
        penalty = distillation(model, state["networks"], self.strength, self.temperature)
        weights = self.train(model, state["weights"], episode, penalty)
        return {"weights": weights, "networks": [*state["networks"], {"weights": weights, "head": episode.head}]}


def distillation(
    model: BayesianNet, teachers: Sequence[Mapping[str, Any]], strength: float, temperature: float
) -> Penalty | None:
    """strength sum_k KL(teacher k || student), each on its teacher's head. It is equation 20 less a constant."""
    network = model.network
    temperature = temperature if isinstance(network.likelihood, Categorical | Bernoulli) else 1.0

    def predict(weights: Mapping[str, Tensor], x: Tensor, head: int) -> Distribution:
        return network.distribution(weights, network.outputs(weights, x, head) / temperature)

    def penalty(weights: Weights, x: Tensor) -> Tensor:
        students = {head: predict(weights, x, head) for head in {teacher["head"] for teacher in teachers}}
        terms = [_divergence(predict(t["weights"], x, t["head"]), students[t["head"]]) for t in teachers]
        # The square keeps the gradient's size the same at any temperature.
        return strength * temperature**2 * torch.stack(terms).sum() / len(x)

    return penalty if teachers else None


def _divergence(teacher: Distribution, student: Distribution) -> Tensor:
    # torch's rules for these two are infinite once one of the student's probabilities underflows.
    if isinstance(teacher, torch.distributions.Categorical):
        return (teacher.probs * (teacher.logits - student.logits)).sum()  # type: ignore[attr-defined]
    if isinstance(teacher, torch.distributions.Bernoulli):
        return (teacher.log_prob(teacher.probs) - student.log_prob(teacher.probs)).sum()
    try:
        return kl_divergence(teacher, student).sum()
    except NotImplementedError:
        return -student.log_prob(teacher.sample()).sum()
