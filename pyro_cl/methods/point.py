"""What the methods that train point estimates have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..effects.calls import rows_per_chunk
from ..models.net import BayesianNet
from ..models.network import Weights
from ..models.prediction import average
from ..models.targets import aligned
from .episode import Episode
from .method import Method, Predictor
from .state import State
from .training_layers import TrainingLayers

__all__ = ["Penalty", "PointMethod", "ensemble_predictor", "likelihood_at", "trainable_copy"]

Penalty = Callable[[Weights, Tensor], Tensor]
"""From the weights in training and a batch of inputs to a term that is added to the mean loss."""


@dataclass(frozen=True, kw_only=True)
class PointMethod(Method):
    """A subclass defines `update`, with the help of `train`. It predicts with `state["weights"]`."""

    def train(
        self,
        model: BayesianNet,
        weights: Mapping[str, Tensor],
        episode: Episode,
        penalty: Penalty | None = None,
        *,
        names: Sequence[str] | None = None,
        drop: float = 0.0,
        drop_to: Mapping[str, Tensor] | None = None,
    ) -> Weights:
        """New weights, from minimising the mean negative log likelihood plus `penalty`.

        Args:
            names: the parameters to train. By default, all that the task's head uses.
            drop, drop_to: the rate of dropout, and the weights that a dropped node falls back to instead of 0.
        """
        names = model.trainable(episode.head) if names is None else names
        weights = trainable_copy(model, weights, names)
        layers = TrainingLayers(model, weights, drop, drop_to or {})

        def loss(x: Tensor, y: Tensor) -> Tensor:
            fit = self.loss(model, layers.weights(), x, y, episode)
            return fit + penalty(weights, x) if penalty else fit

        learned = [weights[name] for name in names]
        self.descend(learned, loss, self.batches(episode), episode, foreign=(self, model, penalty))
        return {name: weight.detach() for name, weight in weights.items()}

    def loss(self, model: BayesianNet, weights: Weights, x: Tensor, y: Tensor, episode: Episode) -> Tensor:
        """The mean negative log likelihood of a batch."""
        network, statistics = (model.network, model.learns_statistics and (episode.is_fresh or not episode.number))
        outputs = network.outputs(weights, x, episode.head, training=True, statistics=statistics)
        likelihood = network.distribution(weights, outputs)
        return likelihood.log_prob(aligned(y, likelihood, outputs)).sum() / -len(x)

    def weights(self, model: BayesianNet, state: State) -> Weights:
        """The weights that predict."""
        return state["weights"]

    def predictor(self, model: Any, state: State, head: int, draws: int) -> Predictor:
        return ensemble_predictor(model, [self.weights(model, state)], head)


def trainable_copy(model: BayesianNet, weights: Mapping[str, Tensor], names: Sequence[str]) -> Weights:
    chosen = set(names)
    return {name: w.clone().requires_grad_(name in chosen) for name, w in model.initial_values(weights).items()}


def likelihood_at(model: BayesianNet, weights: Mapping[str, Tensor], x: Tensor, head: int) -> Distribution:
    """The likelihood of any number of rows, with the network as it predicts."""
    outputs = [model.network.outputs(weights, chunk, head) for chunk in x.split(rows_per_chunk(x[0]))]
    return model.network.distribution(weights, torch.cat(outputs) if len(outputs) > 1 else outputs[0])


def ensemble_predictor(model: BayesianNet, members: Sequence[Mapping[str, Tensor]], head: int) -> Predictor:
    complete = [model.initial_values(weights) for weights in members]

    def predict(x: Tensor) -> Any:
        x = model.network.inputs(x, complete[0][model.trainable()[0]])
        return average((1 / len(complete), likelihood_at(model, weights, x, head)) for weights in complete)

    return predict
